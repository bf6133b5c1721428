"""Copies a run's inputs to where kernels read them, and its outputs back to the caller."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tilert.errors import MemoryLimitError
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.ports import Input, Output
from tilert.scheduler.plan import Place, show_bytes
from tilert.storage.piecewise import Sink, Source

BYTES_WORTH_A_THREAD = 2 << 20
"""Starting a thread and waiting for it takes as long as copying a fifth of this."""
MAX_THREADS = 8
"""So many cores fill a memory's bandwidth."""


def copy_in(value: Input, target: Array) -> None:
    """Fills `target` from an input, converting the type if need be."""
    if isinstance(value, Source) and target.flags.c_contiguous:
        value.read_into(target)
    elif isinstance(value, Source):
        target[...] = np.asarray(value, target.dtype)
    elif value.dtype == target.dtype:
        target[...] = value
    else:
        with np.errstate(all="ignore"):
            np.copyto(target, value, casting="unsafe")


def copy_out(source: Array, output: Output) -> None:
    if isinstance(output, Sink):
        output.write_from(source)
    else:
        np.copyto(output, source.reshape(output.shape), casting="unsafe")


def new_output(name: str, spec: TensorSpec) -> Array:
    try:
        return np.empty(*spec)
    except MemoryError:
        raise MemoryLimitError(
            f'cannot get {show_bytes(spec.nbytes)} for output "{name}"'
        ) from None


def nested_view(place: Place, output: Array) -> Array:
    """The part of a dense output in which an input is nested."""
    (offset, strides), (shape, dtype) = place.layout, place.spec
    size = dtype.itemsize
    return np.ndarray(shape, dtype, output, offset * size, [n * size for n in strides])


def copy_all(pairs: Sequence[tuple[Any, Array]], cores: int) -> None:
    """Does `copy_in` for each source and target. Many bytes are shared among up to `cores` threads.

    Workers wait meanwhile, so the cores would be idle.
    """
    plain = []
    for source, target in pairs:
        if type(source) is np.ndarray and source.dtype == target.dtype:
            plain.append((source, target))
        else:
            copy_in(source, target)
    nbytes = sum([target.nbytes for _, target in plain])
    if (threads := min(cores, nbytes // BYTES_WORTH_A_THREAD, MAX_THREADS)) < 2:
        _copy(iter(plain))
        return
    pieces = iter([piece for pair in plain for piece in _pieces(*pair)])
    with ThreadPoolExecutor(threads - 1) as helpers:
        shares = [helpers.submit(_copy, pieces) for _ in range(threads - 1)]
        _copy(pieces)
    for share in shares:
        share.result()


def _copy(pairs: Iterator[tuple[Array, Array]]) -> None:
    for source, target in pairs:
        target[...] = source


def _pieces(source: Array, target: Array) -> list[tuple[Array, Array]]:
    """Cuts a large copy along its first axis that is long enough, so that threads can share it."""
    if (count := target.nbytes // BYTES_WORTH_A_THREAD) < 2:
        return [(source, target)]
    axis = max(range(target.ndim), key=lambda axis: min(target.shape[axis], count))
    return list(zip(*(np.array_split(x, count, axis) for x in (source, target)), strict=True))
