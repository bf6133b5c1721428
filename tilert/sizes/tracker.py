"""Makes the Sizes of one trace, does their arithmetic, and collects their guards."""

import operator
from collections.abc import Callable, Sequence
from copy import copy
from math import gcd
from typing import Any

from tilert.sizes import formulas
from tilert.sizes.formulas import Atom, Formula, as_atom, as_number, of_atom, of_number
from tilert.sizes.guards import Guard, record
from tilert.sizes.size import Binary, Size, as_size, current

NOMINAL_LENGTH = 224
"""The size that tuning takes a free axis to have: the side of a classifier's image."""

_POLYNOMIAL = {
    operator.add: formulas.add,
    operator.sub: formulas.subtract,
    operator.mul: formulas.multiply,
}


class SizeTracker:
    """The symbols of a trace with their values, and all that has been assumed of them.

    What it returns is an int wherever the formula has no symbol left.
    """

    def __init__(self) -> None:
        self.values: list[int] = []
        """The value of each symbol."""
        self.names: list[str] = []
        self.guards: dict[Formula, Guard] = {}
        self._family = object()
        """Forks share it. A symbol means nothing outside them, so no cache may keep a Size."""
        self._nominal: list[int] = []
        self._solved: dict[int, Formula] = {}
        """The symbols that a guard has tied to a number or to other symbols."""
        self._atoms: dict[Atom, Atom] = {}
        """One object for each atom, so that comparing two formulas never goes deep."""
        self._typical: SizeTracker | None = None
        """A fork at the nominal sizes."""
        self._forget()

    @property
    def is_fixed(self) -> bool:
        """Whether the guards leave no symbol free."""
        return len(self._solved) == len(self.values)

    def symbol(self, value: int, name: str, typical: int | None = None) -> int:
        """A new free size. One below 2 is pinned at once, since operators treat 0 and 1 apart."""
        atom = Atom(None, symbol=len(self.values))
        self.values.append(value)
        self.names.append(name)
        self._nominal.append(typical or NOMINAL_LENGTH)
        size: Any = Size(self, of_atom(atom), value)
        return size if size >= 2 else int(size)

    def fork(self, values: Sequence[int] | None = None) -> "SizeTracker":
        """A tracker that starts from this one's guards, and adds its own apart from them.

        Given other `values`, which pass those guards, it starts with none.
        """
        other = copy(self)
        other.values = list(self.values if values is None else values)
        other.guards = dict(self.guards) if values is None else {}
        other.names, other._nominal = list(self.names), list(self._nominal)
        other._solved, other._atoms = dict(self._solved), dict(self._atoms)
        other._forget()
        return other

    def pin_all(self) -> None:
        for number, value in enumerate(self.values):
            int(Size(self, of_atom(Atom(None, symbol=number)), value))

    def adopt(self, size: Any) -> Any:
        """A Size of this tracker or of a related one, in terms of the symbols that are left."""
        if type(size) is not Size:
            return size
        assert size.tracker._family is self._family, "sizes of two traces have met"
        return self._formula_value(size.formula)

    def knows(self, size: Size) -> bool:
        """False for a Size with a symbol that was made after this tracker was forked."""
        return all(x.symbol < len(self.values) for x in formulas.atoms_in([size.formula], set()))

    def nominal(self, size: Any) -> int:
        if type(size := self.adopt(size)) is not Size:
            return int(size)
        self._typical = self._typical or self.fork(self._nominal)
        try:
            return max(current(self._typical.adopt(size)), 1)
        except (ArithmeticError, ValueError):  # The model does not take the typical input.
            return NOMINAL_LENGTH

    def combine(self, function: Binary, a: Any, b: Any) -> Any:
        """The result of +, -, *, // or % on two Sizes, or on a Size and an int."""
        key = function, self._key(a), self._key(b)
        if (result := self._results.get(key)) is None:
            result = self._results[key] = self._combined(function, self.adopt(a), self.adopt(b))
        return result

    def compare(self, relation: Binary, a: Any, b: Any) -> bool:
        """Answers from the values, and records the guard under which the answer holds."""
        key = relation, self._key(a), self._key(b)
        if (answer := self._results.get(key)) is None:
            difference = self.combine(operator.sub, a, b)
            answer = self._results[key] = relation(current(difference), 0)
            if type(difference) is Size:
                core = record(self.guards, relation, difference.formula, difference.value)
                self._solve(core)
        return bool(answer)

    def apply(self, function: Callable[..., int], sizes: Sequence[Any]) -> Any:
        """The Size that an Atom of `function` stands for."""
        sizes = [self.adopt(as_size(size)) for size in sizes]
        if Size not in map(type, sizes):
            return function(*sizes)
        atom = Atom(function, tuple(map(_formula, sizes)))
        if (result := self._results.get(atom)) is None:
            formula = of_atom(self._atoms.setdefault(atom, atom))
            result = self._results[atom] = Size(self, formula, function(*map(current, sizes)))
        return result

    def _forget(self) -> None:
        self._results: dict[Any, Any] = {}
        """What has been worked out since a symbol was last solved. Layers repeat each other."""
        self._typical = None

    def _key(self, size: Any) -> Any:
        if type(size) is not Size:
            return size
        assert size.tracker is self, "a size was not adopted"
        return size.formula

    def _formula_value(self, formula: Formula) -> Any:
        if (result := self._results.get(formula)) is None:
            result = 0
            for monomial, term in formula:
                for atom in monomial:
                    term = self._combined(operator.mul, term, self._atom_value(atom))
                result = self._combined(operator.add, result, term)
            self._results[formula] = result
        return result

    def _atom_value(self, atom: Atom) -> Any:
        if atom.function is operator.floordiv:
            return self._combined(operator.floordiv, *map(self._formula_value, atom.operands))
        if atom.function is not None:
            return self.apply(atom.function, list(map(self._formula_value, atom.operands)))
        if atom.symbol in self._solved:
            return self._formula_value(self._solved[atom.symbol])
        return Size(self, of_atom(atom), self.values[atom.symbol])

    def _combined(self, function: Binary, a: Any, b: Any) -> Any:
        value = function(current(a), current(b))
        if type(a) is not Size and type(b) is not Size:
            return value
        if function is operator.mod:
            return a - b * (a // b)
        if function is operator.floordiv:
            return self._quotient(a, b, value)
        return self._size(_POLYNOMIAL[function](_formula(a), _formula(b)), value)

    def _quotient(self, a: Any, b: Any, value: int) -> Any:
        if type(b) is Size:
            self.compare(operator.ne, b, 0)
        if (exact := formulas.exact_quotient(_formula(a), _formula(b))) is not None:
            return self._size(exact, value)
        if type(b) is Size:
            return self.apply(operator.floordiv, (a, b))
        if b < 0:
            return -a // -b
        if all(n < 0 for monomial, n in a.formula if monomial):
            return -((b - 1 - a) // b)
        # Whole multiples of the divisor stay outside: (9n + 5) // 4 is 2n + 1 + (n + 1) // 4.
        whole = formulas.summed((monomial, n // b) for monomial, n in a.formula)
        rest = formulas.summed((monomial, n % b) for monomial, n in a.formula)
        if as_number(rest) is not None:
            return self._size(whole, value)
        atom = _floor_division(rest, b)
        return self._size(formulas.add(whole, of_atom(self._atoms.setdefault(atom, atom))), value)

    def _size(self, formula: Formula, value: int) -> Any:
        if as_number(formula) is not None:
            return value
        return self._results.setdefault(formula, Size(self, formula, value))

    def _solve(self, core: Formula) -> None:
        """If a guard has fixed `core`, puts the last symbol that it can in terms of the rest."""
        low, high, _ = self.guards.get(core, Guard())
        if low[0] != high[0]:
            return
        singles = [(atoms[0], n) for atoms, n in core if len(atoms) == 1 and abs(n) == 1]
        for atom, sign in sorted(singles, key=lambda term: -term[0].symbol):
            rest = core - {((atom,), sign)}
            if atom.function is None and atom not in formulas.atoms_in([rest], set()):
                difference = formulas.subtract(of_number(int(low[0])), rest)
                self._solved[atom.symbol] = formulas.multiply(difference, of_number(sign))
                self._forget()
                return


def _formula(size: Any) -> Formula:
    return size.formula if type(size) is Size else of_number(size)


def _floor_division(dividend: Formula, divisor: int) -> Atom:
    """One spelling for a size that strides have cut down: (n // 2 + 1) // 2 is (n + 2) // 4."""
    factor, core, offset = formulas.primitive(dividend)
    common = gcd(factor, divisor)
    factor, offset, divisor = factor // common, offset // common, divisor // common
    inner = as_atom(core) if factor == 1 else None
    if inner and inner.function is operator.floordiv and (first := as_number(inner.operands[1])):
        core, offset, divisor = inner.operands[0], offset * first, divisor * first
    dividend = formulas.add(formulas.multiply(core, of_number(factor)), of_number(offset))
    return Atom(operator.floordiv, (dividend, of_number(divisor)))
