"""Copies a run's inputs to where kernels read them, and its outputs back to the caller."""

import numpy as np

from tilert.errors import MemoryLimitError
from tilert.ops.base import TensorSpec
from tilert.region import Array
from tilert.runtime.ports import Input, Output
from tilert.scheduler.plan import Place, show_bytes
from tilert.storage.piecewise import Sink, Source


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
