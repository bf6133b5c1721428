"""Checks guards and works out formulas for a new shape, quickly enough to do so at every run."""

import operator
from collections.abc import Sequence
from math import isfinite
from typing import Any

from tilert.sizes.formulas import Atom, Formula, atoms_in, of_number, spelled
from tilert.sizes.size import Size
from tilert.sizes.tracker import SizeTracker


class Evaluator:
    """The guards that a tracker has so far, and some of its sizes, as one generated function.

    The function's source holds only numbers, operators and names that are made here.
    """

    def __init__(self, tracker: SizeTracker, sizes: Sequence[Any] = ()) -> None:
        self._tracker = tracker.fork()
        self._names: dict[Atom, str] = {}
        self._functions: dict[Any, str] = {}
        self._seen: set[Atom] = set()
        self._lines = ["def evaluate(values):"]
        for formula, ((low, _), (high, _), excluded) in tracker.guards.items():
            self._add(f"x = {self._expression(formula)}")
            breaches = [f"x < {low}"] * isfinite(low) + [f"x > {high}"] * isfinite(high)
            breaches += [f"x == {n}" for n, _ in excluded if low <= n <= high]
            self._add(f"if {' or '.join(breaches)}: return None")
        formulas = (
            x.formula if type(x) is Size else of_number(x) for x in map(tracker.adopt, sizes)
        )
        self._add(f"return [{', '.join(map(self._expression, formulas))}]")
        namespace = {name: function for function, name in self._functions.items()}
        exec("\n".join(self._lines), namespace)
        self._evaluate = namespace["evaluate"]
        del self._names, self._functions, self._seen, self._lines

    def __call__(self, values: Sequence[int]) -> list[int] | None:
        """The sizes for these values of the symbols, or None if a guard fails."""
        try:
            found: list[int] | None = self._evaluate(values)
        except ArithmeticError:
            return None
        return found

    def objection(self, values: Sequence[int]) -> str:
        """Names the first guard that fails for `values`, and the line of code that made it."""
        names, plain = self._tracker.names, SizeTracker()
        plain.values = list(values)

        def name(atom: Atom) -> str:
            if atom.function is None:
                return names[atom.symbol]
            operands = ", ".join(spelled(x, name) for x in atom.operands)
            return f"{getattr(atom.function, '__name__', 'function')}({operands})"

        for formula, guard in self._tracker.guards.items():
            try:
                value = int(plain.fork().adopt(Size(plain, formula, 0)))
            except ArithmeticError as error:
                return f"{spelled(formula, name)} has no value: {error}"
            if breach := guard.breach(value):
                return (
                    f"{spelled(formula, name)} is {value}, but {breach[1]} took it as {breach[0]}"
                )
        return "no guard fails"

    def _add(self, statement: str) -> None:
        self._lines.append(f" {statement}")

    def _expression(self, formula: Formula) -> str:
        """Spells a formula, after adding a statement for each of its atoms that has none yet."""
        for atom in atoms_in([formula], self._seen):
            operands = [spelled(x, self._names.__getitem__) for x in atom.operands]
            if atom.function is None:
                value = f"values[{atom.symbol}]"
            elif atom.function is operator.floordiv:
                value = f"({operands[0]}) // ({operands[1]})"
            elif atom.function in (min, max):  # Calling these would take several times as long.
                relation = "<" if atom.function is min else ">"
                value = f"x if (x := {operands[0]}) {relation} (y := {operands[1]}) else y"
            else:
                function = self._functions.setdefault(atom.function, f"f{len(self._functions)}")
                value = f"{function}({', '.join(operands)})"
            self._names[atom] = f"a{len(self._names)}"
            self._add(f"{self._names[atom]} = {value}")
        return spelled(formula, self._names.__getitem__)
