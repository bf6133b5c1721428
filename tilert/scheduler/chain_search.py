"""Decides where chains end: which tensors are stored whole, and which only pass through scratch.

With the nodes in depth-first order, a chain is a run of them of which only the last is read from
outside. The cheapest partition into such runs is found by dynamic programming.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

from tilert.graph.core import Value
from tilert.scheduler import cost
from tilert.scheduler.aliases import is_likely_free, is_likely_view, is_made_of_inputs
from tilert.scheduler.chain import NodeInfo
from tilert.scheduler.chain_estimate import ChainCut, ChainEstimate
from tilert.scheduler.problem import SchedulingProblem

MAX_LINKS = 128
MIN_TOTAL_STAKE = 0.08
"""Where storing tensors takes less than this share of a run, chains are not worth looking for."""
MIN_GAIN = 0.02
"""A chain must promise this share of its time: estimates are rough, and lone nodes are simple."""


class ChosenChain(NamedTuple):
    values: Sequence[Value]
    choice: ChainCut


def choose_chains(problem: SchedulingProblem, budget: cost.Budget) -> list[ChosenChain]:
    """Those of more than one node."""
    threshold = min(budget.own_cache, budget.tensor)
    worthwhile = any(value.spec.nbytes > threshold for value in problem.computed)
    return _ChainSearch(problem, budget).chains() if worthwhile else []


class _ChainSearch:
    def __init__(self, problem: SchedulingProblem, budget: cost.Budget) -> None:
        order, outputs = problem.depth_first, problem.outputs
        self._order, self._info_of, self._budget = order, problem.info, budget
        self._workers, self._max_elements = (
            max(problem.workers, 1),
            problem.target.max_tile_elements,
        )
        self._last_read = {x: number for number, value in enumerate(order) for x in value.inputs}
        self._last_read |= dict.fromkeys(outputs, len(order))
        self._outputs = set(outputs)
        """With what is computed straight into them."""
        for value in reversed(order):
            if value in self._outputs and is_made_of_inputs(value) and is_likely_free(value):
                self._outputs.update(value.inputs)
        self._known: _Known = {}
        self._alone: dict[Value, float] = {}

    def chains(self) -> list[ChosenChain]:
        stakes = sum(self._stake(value, len(self._order) - 1) for value in self._order)
        arithmetic = sum(x.spec.size * self._info_of(x).element_seconds for x in self._order)
        if stakes < MIN_TOTAL_STAKE * arithmetic / self._workers and not any(
            map(self._spills, self._order)
        ):
            return []
        gains: list[float] = [0.0]
        """For the first n nodes, the most that chains save over running each alone."""
        lasts: list[tuple[int, ChainCut] | None] = []
        for end in range(len(self._order)):
            gain, last = self._best_ending_at(end, gains)
            gains.append(gain)
            lasts.append(last)
        runs, end = [], len(lasts) - 1
        while end >= 0:
            if last := lasts[end]:
                values = _without_leading_views(self._order[last[0] : end + 1])
                runs += [ChosenChain(values, last[1])] if len(values) > 1 else []
                end = last[0]
            end -= 1
        return runs

    def _best_ending_at(
        self, end: int, gains: list[float]
    ) -> tuple[float, tuple[int, ChainCut] | None]:
        root = self._order[end]
        best: tuple[float, tuple[int, ChainCut] | None] = gains[end], None
        at_stake = {x: self._stake(x, end) for x in root.inputs}
        if not (root.rank and root.spec.size and any(at_stake.values())):
            return best
        growing = self._start(root)
        choice = growing.add(root)
        if choice is None:
            return best
        alone = self._alone[root] = 0.0 if self._is_free(root) else choice.seconds
        for first in range(end - 1, max(end - MAX_LINKS, -1), -1):
            value = self._order[first]
            if self._last_read[value] > end or not value.spec.size:
                break
            if (choice := growing.add(value)) is None:
                break
            alone += self._seconds_alone(value)
            gain = (
                gains[first] + alone - choice.seconds * (1 + MIN_GAIN * (not self._spills(value)))
            )
            if gain > best[0]:
                best = gain, (first, choice)
            # Going further can save no more than what the chain's inputs cost to store.
            at_stake.pop(value, None)
            at_stake |= {x: self._stake(x, end) for x in value.inputs}
            if gain + sum(at_stake.values()) <= best[0]:
                break
        return best

    def _start(self, root: Value) -> "_CachedEstimate":
        settings = self._info_of(root), self._workers, self._budget, self._max_elements
        return _CachedEstimate(
            partial(ChainEstimate, *settings), self._info_of, self._price, self._known
        )

    def _seconds_alone(self, value: Value) -> float:
        if value not in self._alone:
            is_free = self._is_free(value) or not value.rank
            choice = None if is_free else self._start(value).add(value)
            self._alone[value] = choice.seconds if choice else 0.0
        return self._alone[value]

    def _is_free(self, value: Value) -> bool:
        """An output cannot be a view of something else."""
        return is_likely_free(value) and (value not in self._outputs or is_made_of_inputs(value))

    def _price(self, value: Value) -> float:
        """Inputs, outputs and constants lie where they lie, whatever the chains."""
        price = self._budget.stored_price(value.spec.nbytes)
        is_given = value.op is None or value.constant is not None or value in self._outputs
        return min(price, cost.MEMORY) if is_given else price

    def _spills(self, value: Value) -> bool:
        return value.spec.nbytes > self._budget.tensor and value not in self._outputs

    def _stake(self, value: Value, end: int) -> float:
        """The seconds that storing `value` costs, if a chain that ends at `end` could save them."""
        if value.op is None or value.constant is not None or self._last_read[value] > end:
            return 0
        nbytes = value.spec.nbytes
        seconds = 2 * nbytes * self._price(value) / self._workers
        if self._spills(value):
            return 2 * seconds  # with room for a view of it, which hides who pays
        arithmetic = value.spec.size * self._info_of(value).element_seconds / self._workers
        return seconds if nbytes > self._budget.own_cache and seconds > MIN_GAIN * arithmetic else 0


def _without_leading_views(values: Sequence[Value]) -> list[Value]:
    """A view of a stored tensor is better left one than copied into scratch."""
    kept: dict[Value, None] = {}
    for value in values:
        if not is_likely_view(value) or value.inputs[0] in kept:
            kept[value] = None
    return list(kept)


_Known = dict[Hashable, tuple[ChainCut | None, "_Known"]]
"""A tree of the chains weighed so far, by what was added to them. Layers repeat."""


class _CachedEstimate:
    """An ChainEstimate that is only made, and brought up to date, for a chain of a new kind."""

    def __init__(
        self,
        start: Callable[[], ChainEstimate],
        info_of: Callable[[Value], NodeInfo],
        price: Callable[[Value], float],
        known: _Known,
    ) -> None:
        self._start, self._info_of, self._price, self._known = start, info_of, price, known
        self._estimate: ChainEstimate | None = None
        self._pending: list[Value] = []
        self._numbers: dict[Value, int] = {}

    def add(self, value: Value) -> ChainCut | None:
        tensors, numbers = (value, *value.inputs), self._numbers
        wiring = [(numbers.setdefault(x, len(numbers)), self._price(x)) for x in tensors]
        key = self._info_of(value), *wiring
        self._pending.append(value)
        if key not in self._known:
            estimate = self._estimate = self._estimate or self._start()
            for link in self._pending:
                estimate.add(link, self._info_of(link), link.inputs, self._price(link))
                for source in link.inputs:
                    estimate.price(source, source.spec, self._price(source))
            self._pending.clear()
            self._known[key] = estimate.best(), {}
        choice, self._known = self._known[key]
        return choice
