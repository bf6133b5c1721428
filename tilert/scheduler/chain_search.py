"""Decides where chains end: which tensors are stored whole, and which only pass through scratch.

With the nodes in depth-first order, a chain is a stretch of them of which only the last is read
from outside. The partition into such stretches that saves the most time is found by dynamic
programming. A tensor's *stake* is the time that storing it costs, which is all that a chain
through it can save; that bounds the search.

Take the nodes a, b, c and d, where the chain a-b saves 3 ms, b-c-d 4 ms, and c-d 2 ms. The best
gains for the first one to four nodes are 0, 3, 3 and 5 ms, so a-b and c-d are chosen.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from tilert.graph.core import Value
from tilert.scheduler import cost
from tilert.scheduler.aliases import is_likely_free, is_likely_view, is_made_of_inputs, likely_view
from tilert.scheduler.chain_estimate import ChainCut, ChainEstimate
from tilert.scheduler.problem import SchedulingProblem

MAX_LINKS = 128
"""The most nodes in a chain. The search takes time in proportion to it."""
MIN_TOTAL_STAKE = 0.08
"""Where storing tensors takes less than this share of a run, chains are not worth looking for."""
MIN_GAIN = 0.02
"""A chain must save this share of its time, since estimates are rough and lone nodes are simple."""

_Known: TypeAlias = dict[Hashable, tuple[ChainCut | None, "_Known"]]
"""The chains weighed so far, as a tree: each branch is one more node, with the best cut then."""


class ChosenChain(NamedTuple):
    """The values of a chain in the order that they are computed, and how it is cut."""

    values: Sequence[Value]
    cut: ChainCut


def choose_chains(
    problem: SchedulingProblem, budget: cost.Budget, stored: Container[Value]
) -> list[ChosenChain]:
    """The chains of more than one node. There are none if every tensor fits in a core's cache.

    No chain passes through a value in `stored`.
    """
    return _ChainSearch(problem, budget, stored).chains() if may_gain(problem, budget) else []


def may_gain(problem: SchedulingProblem, budget: cost.Budget) -> bool:
    threshold = min(budget.own_cache, budget.tensor)
    return any(value.spec.nbytes > threshold for value in problem.computed)


class _ChainSearch:
    """The search under one budget. It numbers nodes by their position in the depth-first order."""

    def __init__(
        self, problem: SchedulingProblem, budget: cost.Budget, stored: Container[Value]
    ) -> None:
        order, outputs = problem.depth_first, problem.outputs
        self._problem, self._order, self._budget = problem, order, budget
        self._workers = problem.parallelism(problem.workers)
        self._last_read = {x: number for number, value in enumerate(order) for x in value.inputs}
        self._last_read |= dict.fromkeys([*outputs, *(x for x in order if x in stored)], len(order))
        self._outputs = set(outputs)
        """The outputs, and the values that are computed straight into them."""
        for value in reversed(order):
            if value in self._outputs and is_made_of_inputs(value) and is_likely_free(value):
                self._outputs.update(value.inputs)
        self._known: _Known = problem.estimates.setdefault(budget, {})
        self._alone: dict[Value, float] = {}
        """The seconds that each node takes outside any chain."""

    def chains(self) -> list[ChosenChain]:
        order = self._order
        stakes = sum(self._stake(value, len(order) - 1) for value in order)
        arithmetic = sum(map(self._arithmetic_seconds, order))
        if stakes < MIN_TOTAL_STAKE * arithmetic and not any(map(self._spills, order)):
            return []
        gains: list[float] = [0.0]
        """For the first n nodes, the most seconds that chains save over running each alone."""
        lasts: list[tuple[int, ChainCut] | None] = []
        """For each node, the start and the cut of the chain that it then ends, if any."""
        for end in range(len(order)):
            gain, last = self._best_ending_at(end, gains)
            gains.append(gain)
            lasts.append(last)
        chains, end = [], len(lasts) - 1
        while end >= 0:
            if last := lasts[end]:
                values = _without_leading_views(order[last[0] : end + 1])
                chains += [ChosenChain(values, last[1])] if len(values) > 1 else []
                end = last[0]
            end -= 1
        return chains

    def _best_ending_at(
        self, end: int, gains: list[float]
    ) -> tuple[float, tuple[int, ChainCut] | None]:
        """The entries of `gains` and `lasts` for one more node. Its chain grows backward."""
        root = self._order[end]
        best: tuple[float, tuple[int, ChainCut] | None] = gains[end], None
        at_stake = {x: self._stake(x, end) for x in root.inputs}
        if not (root.rank and may_chain(root) and any(at_stake.values())):
            return best
        grow = self._chain_ending_at(root)
        if (cut := grow(root)) is None:
            return best
        alone = self._alone[root] = 0.0 if self._is_free(root) else cut.seconds
        for first in range(end - 1, max(end - MAX_LINKS, -1), -1):
            value = self._order[first]
            if self._last_read[value] > end or not may_chain(value) or (cut := grow(value)) is None:
                break
            alone += self._seconds_alone(value)
            margin = 0 if self._spills(value) else MIN_GAIN
            if (gain := gains[first] + alone - cut.seconds * (1 + margin)) > best[0]:
                best = gain, (first, cut)
            # Going further can save no more than what the chain's inputs cost to store.
            at_stake.pop(value, None)
            at_stake |= {x: self._stake(x, end) for x in value.inputs}
            if gain + sum(at_stake.values()) <= best[0]:
                break
        return best

    def _chain_ending_at(self, root: Value) -> Callable[[Value], ChainCut | None]:
        """A function that adds a node to a new chain, `root` first, and gives the best cut then.

        Layers repeat. So the answer is looked up by the kinds of nodes and their wiring, and a
        ChainEstimate is made and brought up to date only for a chain of a new kind.
        """
        info, limits = self._problem.info, (self._budget, self._problem.target.max_tile_elements)
        known, unweighed = self._known, list[Value]()
        estimate: ChainEstimate | None = None
        numbers: dict[Value, int] = {}

        def grow(value: Value) -> ChainCut | None:
            nonlocal known, estimate
            tensors = (value, *value.inputs)
            wiring = [(numbers.setdefault(x, len(numbers)), self._price(x)) for x in tensors]
            unweighed.append(value)
            if (key := (info(value), likely_view(value) is None, *wiring)) not in known:
                estimate = estimate or ChainEstimate(
                    root, info, self._price, self._workers, *limits
                )
                while unweighed:
                    estimate.add(unweighed.pop(0))
                known[key] = estimate.best(), {}
            cut, known = known[key]
            return cut

        return grow

    def _seconds_alone(self, value: Value) -> float:
        if value not in self._alone:
            is_free = self._is_free(value) or not value.rank
            cut = None if is_free else self._chain_ending_at(value)(value)
            self._alone[value] = cut.seconds if cut else 0.0
        return self._alone[value]

    def _is_free(self, value: Value) -> bool:
        """Whether it takes no work outside a chain. An output cannot be a view of another value."""
        return is_likely_free(value) and (value not in self._outputs or is_made_of_inputs(value))

    def _price(self, value: Value) -> float:
        """The seconds for a byte of it. Inputs, outputs and constants cost no more than RAM."""
        price = self._budget.stored_price(value.spec.nbytes)
        is_given = not value.is_computed or value in self._outputs
        return min(price, cost.MEMORY) if is_given else price

    def _spills(self, value: Value) -> bool:
        return value.spec.nbytes > self._budget.tensor and value not in self._outputs

    def _arithmetic_seconds(self, value: Value) -> float:
        return value.spec.size * self._problem.info(value).element_seconds / self._workers

    def _stake(self, value: Value, end: int) -> float:
        """The seconds that storing `value` costs, if a chain that ends at `end` could save them."""
        if not value.is_computed or self._last_read[value] > end:
            return 0
        seconds = 2 * value.spec.nbytes * self._price(value) / self._workers
        if self._spills(value):
            return 2 * seconds  # A view of it may be charged for the same bytes once more.
        is_cached = value.spec.nbytes <= self._budget.own_cache
        return 0 if is_cached or seconds <= MIN_GAIN * self._arithmetic_seconds(value) else seconds


def may_chain(value: Value) -> bool:
    return value.spec.size > 0 and value.op is not None and not value.op.sequential


def _without_leading_views(values: Sequence[Value]) -> list[Value]:
    """Leaves out the views of stored tensors, which a chain would copy into scratch for nothing."""
    kept: dict[Value, None] = {}
    for value in values:
        if not is_likely_view(value) or value.inputs[0] in kept:
            kept[value] = None
    return list(kept)
