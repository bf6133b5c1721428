"""`tilert.Session`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from html import escape
from os import PathLike
from typing import Any, Self

import numpy as np

from tilert.dtypes import FLOAT32
from tilert.errors import InputError
from tilert.formats import open_model
from tilert.graph.arguments import Outputs, input_arrays, input_specs, output_names, spelled_like
from tilert.graph.model import Options, Port
from tilert.graph.segments import refuse_stand_ins
from tilert.ops.base import TensorSpec
from tilert.pool.ports import Destination, Kind, with_copies
from tilert.pool.watch import Watch
from tilert.profile import Profile, measure
from tilert.region import Array
from tilert.scheduler.plan import Plan
from tilert.session.engine import Engine
from tilert.session.segments import Nested, Request, Segment, Segments
from tilert.session.settings import Settings, check_choice, check_timeout, folder_setting


class Session:
    """A model, ready to run. It can be pickled, used after `fork`, and called from threads.

    Args:
        model: The path or the bytes of an ONNX or TFLite file, an `onnx.ModelProto`, a
            `tilert.Graph`, or what `tilert.load` returns.
        workers: Worker processes. 0 computes in the calling thread. None takes the usable cores,
            and fewer or none where the work is too small to gain.
        memory_limit: Bytes, or text such as "512MiB". It bounds what a run adds, over all
            processes. None is half of the memory that is available now.
        kernels: "native", "numpy", or "auto": native where it can run, else NumPy with a warning.
        winograd: False keeps to direct convolution: a little more exact, and a NaN spreads no
            further than the definition says.
        max_tile_elements: Caps a tile's output, as far as the operator can be cut.
        any_size: Drops the sizes that the model declares, keeping ranks.
        custom_ops: Operators from `tilert.custom_op`, by "domain::OpType" (ONNX) or name (TFLite).
        unsupported: "dummy" stands dummy nodes in for unknown operators, so that the rest can be
            planned and profiled.
        spill_dir: Where tensors go that exceed the limit; by default a temporary folder on disk.
    """

    def __init__(
        self,
        model: Any,
        *,
        workers: int | None = None,
        memory_limit: int | str | None = None,
        kernels: str = "auto",
        winograd: bool = True,
        max_tile_elements: int | None = None,
        any_size: bool = False,
        custom_ops: Mapping[str, Any] | None = None,
        unsupported: str = "error",
        spill_dir: str | PathLike[str] | None = None,
    ) -> None:
        self._settings = Settings(
            workers,
            memory_limit,
            kernels,
            winograd,
            max_tile_elements,
            folder_setting("spill_dir", spill_dir),
        )
        check_choice("unsupported", unsupported, "error", "dummy")
        options = Options(bool(any_size), dict(custom_ops or {}), unsupported == "dummy")
        self._model = open_model(model, options)
        self._engine = Engine(*self._settings.resolve(), winograd=bool(winograd))
        self._segments = Segments(self._model, self._engine)
        self._closed = False

    @property
    def inputs(self) -> tuple[Port, ...]:
        """What the model declares: `name`, `shape`, `dtype`, `scale` and `zero_point`."""
        return self._model.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._model.outputs

    def run(
        self,
        inputs: Any,
        *,
        outputs: Sequence[str] | None = None,
        dequantize: bool = False,
        timeout: float | None = None,
    ) -> Outputs:
        """Returns the arrays by name, in the model's order; positions work too.

        Args:
            inputs: A dict, a tuple in the model's order, or one value for a model with one input.
            outputs: The names to compute, intermediate tensors too.
            dequantize: Gives real values for quantised outputs.
            timeout: Seconds, including any wait for another thread's run.
        """
        check_timeout(timeout)
        watch = Watch(timeout)
        names = output_names(self._model, outputs)
        arrays = self._walk(input_arrays(self._model, inputs), names, watch)
        results = dict(zip(names, arrays, strict=True))
        for port in self.outputs if dequantize else ():
            if port.scale is not None and port.name in results:
                steps = results[port.name].astype(FLOAT32) - np.float32(port.zero_point or 0)
                results[port.name] = np.asarray(steps * np.float32(port.scale))
        return Outputs(results)

    def plan(self, inputs: Any = None) -> Plan:
        """The plan for arrays or shapes, or for the declared shapes. It runs nothing."""
        self._check_open()
        specs = tuple(input_specs(self._model, inputs))
        request = Request(specs, output_names(self._model, None), isolated=False)
        segment = self._segments.first(request)
        plan = segment.compiled.plan
        kind = Kind.EITHER if plan.workers else Kind.DIRECT
        plan = with_copies(plan, [kind] * (len(plan.inputs) + len(plan.outputs)))
        return plan if segment.final else replace(plan, complete=False)

    def profile(self, inputs: Any, *, runs: int = 10) -> Profile:
        """Warms up, then times every kernel call of `runs` runs of the plan that `run` uses."""
        arrays, names = input_arrays(self._model, inputs), output_names(self._model, None)
        return measure(partial(self._walk, arrays, names), runs)

    def close(self) -> None:
        """Frees the model's memory, and stops the workers if no other Session uses them."""
        self._closed = True
        self._segments.clear()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Session, **asdict(self._settings)), (self._model,)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in asdict(self._settings).items())
        inputs = (f"  input   {port}" for port in self.inputs)
        outputs = (f"  output  {port}" for port in self.outputs)
        return "\n".join([f"Session({settings}){', closed' * self._closed}", *inputs, *outputs])

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"

    def _walk(
        self,
        arrays: list[Array],
        names: tuple[str, ...],
        watch: Watch,
        into: Mapping[str, Destination] | None = None,
    ) -> list[Array]:
        self._check_open()
        watch.spill_dir = self._settings.spill_dir
        execute = partial(self._execute, watch, into or {})
        specs = tuple([TensorSpec(array.shape, array.dtype) for array in arrays])
        request = Request(specs, names, watch.timeout is not None)
        return spelled_like(arrays, self._segments.run(request, arrays, execute))

    def _execute(
        self, watch: Watch, into: Mapping[str, Destination], segment: Segment, inputs: list[Array]
    ) -> list[Array]:
        if watch.observations is None:
            refuse_stand_ins(segment.stand_ins)
        if isinstance(segment.compiled, Nested):
            return segment.compiled.run(inputs, partial(self._execute, watch, {}))
        with self._engine.lock:
            program = segment.compiled.program()
        outputs = program.plan.outputs.items() if into and segment.final else ()
        targets = [into[name](spec) if name in into else None for name, spec in outputs]
        return self._engine.execute(program, inputs, watch, targets)

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("this Session is closed; make a new one")
