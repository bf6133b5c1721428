"""Einstein summation, as transposes, matrix products and sums."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from math import prod
from typing import NamedTuple, TypeAlias

from tilert.graph.core import Value
from tilert.lowering import compose
from tilert.lowering.functions import widened
from tilert.ops.base import common_type, require

Label: TypeAlias = str | int
"""An axis is labelled by its letter. Those under an ellipsis are numbered: -1 is the last."""

_TERM = re.compile(r"[A-Za-z]*(\.\.\.[A-Za-z]*)?")


class _Term(NamedTuple):
    """An operand, with a label for each axis. No label repeats, and no axis has size 1."""

    value: Value
    labels: list[Label]

    def arranged(self, labels: Sequence[Label]) -> Value:
        return compose.transpose(self.value, [self.labels.index(label) for label in labels])

    def summed_except(self, kept: set[Label]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = compose.reduce(self.value, "sum", axes, keep=False)
        return _Term(total, [label for label in self.labels if label in kept])


def einsum(equation: str, *operands: Value) -> Value:
    """Sums as NumPy's does. Operands are multiplied in pairs, the smallest product first."""
    dtype = common_type("fiu", *(x.spec for x in operands))
    inputs, output = _parse(equation.replace(" ", ""), [x.rank for x in operands])
    sizes: dict[Label, int] = {}
    for x, labels in zip(operands, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            require(1 in (known, size) or known == size, f"one axis has sizes {known} and {size}")
            sizes[label] = size if known == 1 else known
    terms = [_term(widened(x), labels) for x, labels in zip(operands, inputs, strict=True)]

    def needed_after(pair: tuple[int, int]) -> set[Label]:
        others = (term.labels for index, term in enumerate(terms) if index not in pair)
        return set(output).union(*others)

    def product_size(pair: tuple[int, int]) -> int:
        present = {label for index in pair for label in terms[index].labels}
        return prod(sizes[label] for label in present & needed_after(pair))

    while len(terms) > 1:
        first, second = pair = min(combinations(range(len(terms)), 2), key=product_size)
        terms[first] = _product(terms[first], terms[second], needed_after(pair), sizes)
        del terms[second]
    last = terms[0].summed_except(set(output))
    result = last.arranged([label for label in output if label in last.labels])
    return compose.cast(compose.reshape(result, [sizes[label] for label in output]), dtype)


def _parse(equation: str, ranks: list[int]) -> tuple[list[list[Label]], list[Label]]:
    """Returns the labels of each operand, and of the result."""
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    require(len(texts) == len(ranks), f'"{equation}" does not have {len(ranks)} operands')
    for text in (*texts, right):
        require(_TERM.fullmatch(text), f'"{text}" is not letters and at most one ellipsis')

    def labels(text: str, count: int) -> list[Label]:
        before, ellipsis, after = text.partition("...")
        return [*before, *range(-count if ellipsis else 0, 0), *after]

    unnamed = [rank - len(text.replace("...", "")) for text, rank in zip(texts, ranks, strict=True)]
    inputs = list(map(labels, texts, unnamed))
    require(list(map(len, inputs)) == ranks, f'"{equation}" does not fit inputs of ranks {ranks}')
    counts = Counter(filter(str.isalpha, left))
    if not arrow:
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    letters = right.replace("...", "")
    valid = len(set(letters)) == len(letters) and set(letters) <= counts.keys()
    require(valid, f'the result of "{equation}" repeats a letter, or has one that no input has')
    return inputs, labels(right, max(unnamed))


def _term(x: Value, labels: list[Label]) -> _Term:
    """Drops the axes that broadcast, and takes the diagonal where a label repeats."""
    named = list(zip(labels, x.shape, strict=True))
    sizes = dict(named)
    require(
        all(sizes[label] == size for label, size in named), "it takes the diagonal of unequal axes"
    )
    labels = [label for label, size in named if size != 1]
    x = compose.reshape(x, [size for size in x.shape if size != 1])
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        others = [axis for axis in range(x.rank) if axis not in pair]
        size, square = x.shape[pair[0]], compose.transpose(x, others + pair)
        flat = compose.reshape(square, (*square.shape[:-2], size * size))
        x = compose.sliced(flat, {-1: slice(None, None, size + 1)})
        labels = [*(labels[axis] for axis in others), repeated[0]]
    return _Term(x, labels)


def _product(a: _Term, b: _Term, kept: set[Label], sizes: dict[Label, int]) -> _Term:
    """Multiplies two terms as batches of matrices, summing over the labels not in `kept`."""
    a, b = a.summed_except(kept | set(b.labels)), b.summed_except(kept | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def shape(labels: Iterable[Label]) -> list[int]:
        return [sizes[label] for label in labels]

    def matrices(term: _Term, down: list[Label], across: list[Label]) -> Value:
        merged = (*shape(batch), prod(shape(down)), prod(shape(across)))
        return compose.reshape(term.arranged(batch + down + across), merged)

    left, right = matrices(a, rows, depth), matrices(b, depth, columns)
    labels = batch + rows + columns
    product = compose.matmul(left, right) if depth else left * right
    return _Term(compose.reshape(product, shape(labels)), labels)
