"""Formulas over the free sizes, as polynomials with whole coefficients.

Most sizes are sums and products of others, and as polynomials they have one spelling. Every layer
of a model then arrives at the same few formulas, and most comparisons need no guard. What is not a
polynomial, such as a division that leaves a remainder, becomes an Atom: a variable of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from math import gcd
from typing import NamedTuple, TypeAlias


class Atom(NamedTuple):
    """The result of a function of whole numbers, or else a symbol: one of the given sizes."""

    function: Callable[..., int] | None
    operands: tuple["Formula", ...] = ()
    symbol: int = 0
    """The position of that size among them all."""


Monomial: TypeAlias = tuple[Atom, ...]
"""A product of atoms, sorted by their hashes."""
Formula: TypeAlias = frozenset[tuple[Monomial, int]]
"""A sum of monomials, each with a coefficient other than 0."""


def summed(terms: Iterable[tuple[Monomial, int]]) -> Formula:
    totals: dict[Monomial, int] = defaultdict(int)
    for monomial, coefficient in terms:
        totals[monomial] += coefficient
    return frozenset(term for term in totals.items() if term[1])


def of_number(number: int) -> Formula:
    return summed([((), int(number))])


def of_atom(atom: Atom) -> Formula:
    return frozenset([((atom,), 1)])


def as_number(formula: Formula) -> int | None:
    """The value of a formula that has no atoms, and None for any other."""
    return None if any(monomial for monomial, _ in formula) else sum(n for _, n in formula)


def as_atom(formula: Formula) -> Atom | None:
    """The atom that is all of a formula, if there is one."""
    match list(formula):
        case [((atom,), 1)]:
            return atom
    return None


def add(a: Formula, b: Formula) -> Formula:
    return summed([*a, *b])


def subtract(a: Formula, b: Formula) -> Formula:
    return summed([*a, *((monomial, -coefficient) for monomial, coefficient in b)])


def multiply(a: Formula, b: Formula) -> Formula:
    return summed((tuple(sorted(x + y, key=hash)), m * n) for x, m in a for y, n in b)


def exact_quotient(a: Formula, b: Formula) -> Formula | None:
    """The formula that gives `a` when multiplied by `b`, if long division finds one."""
    (divisor, factor), quotient = max(b, key=_rank), list[tuple[Monomial, int]]()
    while a:
        monomial, coefficient = max(a, key=_rank)
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if coefficient % factor or any(tuple(rest) == known for known, _ in quotient):
            return None
        quotient.append((tuple(rest), coefficient // factor))
        a = subtract(a, multiply(frozenset(quotient[-1:]), b))
    return frozenset(quotient)


def primitive(formula: Formula) -> tuple[int, Formula, int]:
    """A formula as factor * core + offset. All formulas that differ only so share their core.

    Both 6n + 2m + 1 and 5 - 3n - m have the core 3n + m.
    """
    terms = [term for term in formula if term[0]]
    factor = gcd(*(n for _, n in terms)) * (1 if max(terms, key=_rank)[1] > 0 else -1)
    core = frozenset((monomial, n // factor) for monomial, n in terms)
    return factor, core, sum(n for monomial, n in formula if not monomial)


def atoms_in(formulas: Iterable[Formula], seen: set[Atom]) -> Iterator[Atom]:
    """Each atom that is not yet `seen`, after those in its operands."""
    for atom in (atom for formula in formulas for monomial, _ in formula for atom in monomial):
        if atom not in seen:
            seen.add(atom)
            yield from atoms_in(atom.operands, seen)
            yield atom


def spelled(formula: Formula, name: Callable[[Atom], str]) -> str:
    """A formula as an expression of Python."""
    terms = ([str(n)] * (n != 1 or not atoms) + [*map(name, atoms)] for atoms, n in formula)
    return " + ".join(sorted(map(" * ".join, terms), reverse=True)) or "0"


def _rank(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    """An order of terms that multiplying them all by one monomial keeps, as long division needs."""
    return len(term[0]), list(map(hash, term[0]))
