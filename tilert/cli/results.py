"""Prints a model's results: a summary of each array, or the classes with the best scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilert.cli.console import show
from tilert.dtypes import kind, type_name, working_type
from tilert.errors import InputError
from tilert.model.base import Port
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.storage.piecewise import without_ones

MAX_LISTED = 8
"""An array of at most this many elements is printed whole."""


def summary(name: str, array: Array) -> str:
    """One line with an array's type and shape, and its values or their range."""
    head = f"{name}: {type_name(array.dtype)} {array.shape}"
    if kind(array.dtype) == "t" or array.size <= MAX_LISTED:
        cells = ", ".join(map(_cell, array.flat[:MAX_LISTED].tolist()))
        return f"{head} [{cells}{', ...' * (array.size > MAX_LISTED)}]"
    numbers = array.astype(working_type(array.dtype), copy=False)
    low, high = (pick.reduce(numbers, None).item() for pick in (np.fmin, np.fmax))
    missing = np.count_nonzero(numbers != numbers)
    return f"{head} from {_cell(low)} to {_cell(high)}" + f", with {missing:,} NaN" * bool(missing)


def _cell(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def read_labels(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8 text")
        raise InputError(f"cannot read the labels {path}: {cause}") from None
    return [line.strip() for line in text.rstrip().split("\n")]


def scored_output(
    ports: Sequence[Port], results: Mapping[str, Array | TensorSpec], labels: Sequence[str]
) -> Port:
    """The first output that has a score for each label."""
    for port in ports:
        scores = results[port.name]
        sizes = without_ones(scores.shape) or (1,)
        if kind(scores.dtype) != "t" and len(sizes) <= 2 and sizes[-1] == len(labels):
            return port
    shapes = ", ".join(f'"{port.name}" is {results[port.name].shape}' for port in ports)
    raise InputError(f"no output has a score for each of the {len(labels):,} labels: {shapes}")


def show_classes(
    ports: Sequence[Port], results: Mapping[str, Array], labels: Sequence[str], top: int
) -> None:
    """Prints the `top` classes of each row of scores. Quantised scores are dequantised."""
    port = scored_output(ports, results, labels)
    scores = results[port.name]
    values = scores.astype(np.float64)
    if port.scale is not None and kind(scores.dtype) != "f":
        values = (values - port.zero_point) * port.scale
    for number, row in enumerate(values.reshape(-1, len(labels))):
        if number:
            show()
        best = np.argsort(-row, kind="stable")[:top].tolist()
        width = max(len(labels[index]) for index in best)
        for index in best:
            show(f"{labels[index]:{width}}  {row[index]:9.6f}  (class {index})")
