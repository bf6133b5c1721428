"""`IOBinding`: inputs and outputs that stay attached to a session from one run to the next."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import prod
from operator import index
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tilert.errors import InputError, TilertError
from tilert.ort.devices import require_cpu
from tilert.ort.element_types import dtype_of
from tilert.ort.exceptions import also, runtime_error
from tilert.ort.options import RunOptions
from tilert.ort.values import OrtValue, require_array
from tilert.region import Array, byte_bounds

if TYPE_CHECKING:
    from tilert.ort.inference_session import InferenceSession


class _Buffer(NamedTuple):
    """An array of the caller's, with the addresses of its first byte and of the one after it."""

    array: Array
    start: int
    stop: int


class IOBinding:
    """The caller's memory is read and written at each run, and must live as long as it is bound."""

    def __init__(self, session: "InferenceSession") -> None:
        self._runner = session._runner
        model = self._runner.model
        self._input_names = dict.fromkeys(x.name for x in (*model.inputs, *model.optional_inputs))
        self._inputs: dict[str, _Buffer] = {}
        self._outputs: dict[str, _Buffer | None] = {}
        """In the order in which they were first bound. None gets a new array at each run."""
        self._results: dict[str, Array] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._bind_input(name, _buffer_of(arr_on_cpu))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_input(name, _buffer_of(ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        """Binds the dense tensor at the address `buffer_ptr`."""
        require_cpu(device_type)
        self._bind_input(name, _buffer_at(name, buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Has an output written to the address `buffer_ptr`, or else to a new array at each run."""
        require_cpu(device_type)
        if buffer_ptr is None:
            self._bind_output(name, None)
        elif element_type is None or shape is None:
            raise InputError(f'the buffer for output "{name}" needs an element_type and a shape')
        else:
            self._bind_output(name, _buffer_at(name, buffer_ptr, element_type, shape))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_output(name, _buffer_of(ortvalue))

    def get_outputs(self) -> list[OrtValue]:
        """The bound outputs, which are not copied."""
        return [
            OrtValue(buffer.array if buffer else self._results.get(name))
            for name, buffer in self._outputs.items()
        ]

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """There is nothing to wait for, since no other device holds a tensor."""

    synchronize_outputs = synchronize_inputs

    @property
    def _iobinding(self) -> Self:
        """ONNX Runtime's class wraps a native one, which programs reach for to get the outputs."""
        return self

    def _bind_input(self, name: str, buffer: _Buffer) -> None:
        if name not in self._input_names:
            raise runtime_error(
                f'the model has no input "{name}"; it has {list(self._input_names)}'
            )
        self._inputs[name] = buffer

    def _bind_output(self, name: str, buffer: _Buffer | None) -> None:
        self._outputs[name] = buffer
        self._results.pop(name, None)

    def _run(self, session: "InferenceSession", run_options: RunOptions | None) -> None:
        """Writes outputs in place, but for those that share memory with an input.

        Tiles run in any order, and again after a crash, so an input must stay as it is until the
        run ends. An output that would overwrite one, such as a cache of keys that is bound as both
        past and present, is computed elsewhere and then copied.
        """
        if session._runner is not self._runner:
            raise InputError("this IOBinding belongs to another session: call io_binding() here")
        if not self._outputs:
            raise runtime_error("no output is bound: call bind_output first")
        bound = {name: buffer for name, buffer in self._outputs.items() if buffer}
        shared = _overlapping(bound, self._inputs.values())
        into = {name: buffer.array for name, buffer in bound.items() if name not in shared}
        feed = {name: buffer.array for name, buffer in self._inputs.items()}
        names = list(self._outputs)
        try:
            arrays = self._runner.run(names, feed, run_options, into or None)
        except TilertError as error:
            raise also(RuntimeError, error) from error.__cause__
        results = dict(zip(names, arrays, strict=True))
        for name in shared:
            _require_fit(name, results[name], bound[name].array)
        for name in shared:
            bound[name].array[...] = results[name]
        self._results = {name: array for name, array in results.items() if name not in bound}


SessionIOBinding = IOBinding


def _buffer_of(value: Array | OrtValue) -> _Buffer:
    array = require_array(value)
    return _Buffer(array, *byte_bounds(array))


def _buffer_at(name: str, address: int, element_type: Any, shape: Sequence[int]) -> _Buffer:
    dtype, sizes, address = dtype_of(element_type), tuple(map(index, shape)), index(address)
    if min(sizes, default=0) < 0:
        raise runtime_error(f'the buffer for "{name}" cannot have the shape {sizes}')
    if not (nbytes := prod(sizes) * dtype.itemsize):
        return _Buffer(np.empty(sizes, dtype), 0, 0)
    if address <= 0:
        raise runtime_error(
            f'the buffer for "{name}" has {nbytes} bytes, but the address {address}'
        )
    interface = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (address, False)}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface))
    return _Buffer(memory.view(dtype).reshape(sizes), address, address + nbytes)


def _overlapping(outputs: Mapping[str, _Buffer], inputs: Iterable[_Buffer]) -> list[str]:
    """The outputs whose range of addresses meets that of an input.

    Take inputs at 0-8 and 2-4, and an output at 6-10. Both inputs start before 10, and the furthest
    that they reach is 8, which is beyond 6.
    """
    ranges = sorted((x.start, x.stop) for x in inputs)
    starts = [start for start, _ in ranges]
    reach = list(accumulate((stop for _, stop in ranges), max, initial=0))
    return [name for name, x in outputs.items() if reach[bisect_left(starts, x.stop)] > x.start]


def _require_fit(name: str, result: Array, buffer: Array) -> None:
    if (result.dtype, result.shape) != (buffer.dtype, buffer.shape):
        raise runtime_error(
            f'output "{name}" is {result.dtype} {result.shape}, '
            f"but its buffer has {buffer.dtype} {buffer.shape}"
        )
    if not buffer.flags.writeable:
        raise runtime_error(f'the buffer for output "{name}" is read-only')
