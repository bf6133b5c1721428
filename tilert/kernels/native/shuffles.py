"""Emits the shuffles that move cells across the lanes of a square of vectors."""

from collections.abc import Sequence

from tilert.jit.values import Number


def transposed(rows: Sequence[Number]) -> list[Number]:
    """The columns. Each round transposes the quarters of every block, and halves the blocks."""
    vectors, half = list(rows), len(rows)
    while half := half // 2:
        for top in (n for n in range(len(rows)) if not n & half):
            vectors[top], vectors[top + half] = _exchange(vectors[top], vectors[top + half], half)
    return vectors


def lane_sums(rows: Sequence[Number]) -> Number:
    """The vector whose lane n is the sum of `rows[n]`. Each round halves the number of vectors."""
    vectors = list(rows)
    while half := len(vectors) // 2:
        pairs = (_exchange(vectors[n], vectors[n + half], half) for n in range(half))
        vectors = [upper + lower for upper, lower in pairs]
    return vectors[0]


def _exchange(a: Number, b: Number, run: int) -> tuple[Number, Number]:
    """Swaps the odd runs of lanes in `a` for the even ones in `b`: ABCD, abcd to AaCc, BbDd."""
    lanes = range(a.lanes)
    upper = [a.lanes + n - run if n & run else n for n in lanes]
    lower = [a.lanes + n if n & run else n + run for n in lanes]
    return a.shuffled(upper, b), a.shuffled(lower, b)
