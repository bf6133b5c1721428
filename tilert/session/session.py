"""`tilert.Session`, the public class that loads a model and runs, plans or profiles it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from html import escape
from itertools import count, starmap
from os import PathLike
from typing import Any, Self

import numpy as np

from tilert.errors import InputError
from tilert.formats import checked_options, open_model
from tilert.graph.draws import run_key
from tilert.graph.subgraphs import refuse_stand_ins
from tilert.model.arguments import (
    Outputs,
    by_port,
    fed_options,
    input_values,
    output_names,
    planned_inputs,
    spelled_like,
)
from tilert.model.base import Model, Port
from tilert.model.wrappers import wrapped
from tilert.ops.base import TensorSpec
from tilert.pickling import reduced
from tilert.profile import Profile, measure
from tilert.region import Array
from tilert.runtime.context import RunContext
from tilert.runtime.copies import copy_out
from tilert.runtime.ports import Destination, Input, PortValue, with_copies
from tilert.scheduler.plan import Plan
from tilert.session.destinations import Destinations
from tilert.session.engine import Engine
from tilert.session.files import FilePlans
from tilert.session.loops import run_loop
from tilert.session.plans import GraphPlans, Placement
from tilert.session.progress import ProgressTotal, Report, reporting
from tilert.session.segments import LoopSegment, RunSignature, Segment, SegmentCache
from tilert.session.settings import Settings, check_choice, check_timeout, folder_setting
from tilert.session.shortcut import SegmentRun, Shortcut
from tilert.session.strings import StringSegment, plan_segment
from tilert.storage.chunked import Chunks
from tilert.storage.guard import guarding
from tilert.storage.piecewise import Source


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
        seed: Seeds the random operators: the n-th run then has the same bits however it is cut.
            With None, each run draws other numbers.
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
        seed: int | None = None,
    ) -> None:
        self._settings = Settings(
            workers,
            memory_limit,
            kernels,
            winograd,
            max_tile_elements,
            folder_setting("spill_dir", spill_dir),
            seed,
        )
        check_choice("unsupported", unsupported, "error", "dummy")
        options = checked_options(any_size, custom_ops, stand_in=unsupported == "dummy")
        self._model = open_model(model, options)
        self._engine = Engine(*self._settings.resolve(), winograd=bool(winograd))
        self._variants: dict[tuple[bool, bool, tuple[str, ...]], SegmentCache[Model]] = {}
        """A cache for each choice of `pad` and `dequantize`, which wrap the model in further
        nodes, and of the optional inputs that are fed."""
        self._run_numbers = count()
        self._closed = False

    @property
    def inputs(self) -> tuple[Port, ...]:
        """What the model declares: `name`, `shape`, `dtype`, `scale` and `zero_point`."""
        return self._model.inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """What the model declares of each output, in the same form as `inputs`."""
        return self._model.outputs

    def run(
        self,
        inputs: Any,
        *,
        outputs: Sequence[str] | None = None,
        into: Any = None,
        pad: bool = False,
        dequantize: bool = False,
        timeout: float | None = None,
        progress: bool | Report | None = None,
    ) -> Outputs:
        """Returns the arrays by name, in the model's order; positions work too.

        Args:
            inputs: A dict, a tuple in the model's order, or one value for a model with one input.
                A value is an array, a list, the `Path` of a file, or any object with a `shape`, a
                `dtype` and slicing, such as a Zarr array. A dict may also name inputs that have a
                default.
            outputs: The names to compute, intermediate tensors too.
            into: Where results go, in the forms of `inputs`. A file appears only when the run has
                succeeded, and is returned opened: a .npy file as a memmap, Zarr as a Zarr array.
            pad: Mirrors the inputs' edges up to sizes that the model takes, and crops the results.
            dequantize: Gives real values for quantised outputs.
            timeout: Seconds, including any wait for another thread's run.
            progress: True for a bar on a terminal, or a function of (done, total).
        """
        check_timeout(timeout)
        context = RunContext.of_caller(timeout)
        segments = self._segments(pad, dequantize, fed_options(self._model, inputs))
        names, values = output_names(self._model, outputs), input_values(segments.model, inputs)
        if into is None and progress is None:
            return Outputs(self._run_segments(values, names, context, {}, segments), self.outputs)
        destinations = self._destinations(segments.model, into, names, inputs, values)
        with reporting(progress) as context.progress:
            with destinations.opened(lambda _: context.remaining()) as targets:
                results = self._run_segments(
                    values, names, context, targets, segments, destinations.has_files
                )
                # The mappings are dropped, since Windows cannot rename a file that is mapped.
                results |= dict.fromkeys(targets)
        return Outputs(results | destinations.results(), self.outputs)

    def plan(self, inputs: Any = None, *, into: Any = None, pad: bool = False) -> Plan:
        """The plan for inputs or their shapes, or for the declared shapes. It runs nothing.

        Its figures count the copies that these very inputs and destinations need.
        """
        segments = self._segments(pad, fed=fed_options(self._model, inputs))
        names = output_names(self._model, None)
        given = planned_inputs(self._model if inputs is None else segments.model, inputs)
        values = [value for _, value in given]
        destinations = self._destinations(segments.model, into, names, tuple(values), values)
        specs = tuple(spec for spec, _ in given)
        has_files = destinations.has_files or _has_chunks(values)
        signature = RunSignature(specs, names, Placement.USUAL, has_files)
        segment, sizes = segments.first(signature, segments.model.declared_shapes)
        values += [run_key(0, 0)] * self._model.is_random

        def ports(outputs: Mapping[str, TensorSpec]) -> list[PortValue]:
            written = outputs.items() if segment.final else ()
            return [*(values[n] for n in segment.inputs), *starmap(destinations.expected, written)]

        if isinstance(compiled := segment.compiled, FilePlans):
            plan = compiled.plan(sizes, ports(compiled.outputs(sizes)))
        else:  # With strings, the plan's ports are not the caller's arrays.
            plan = compiled.plan(sizes)
            plan = with_copies(
                plan, [] if isinstance(compiled, StringSegment) else ports(plan.outputs)
            )
        return plan if segment.final else replace(plan, complete=False)

    def profile(self, inputs: Any, *, runs: int = 10) -> Profile:
        """Warms up, then times every kernel call of `runs` runs of the plan that `run` uses."""
        segments = self._segments(fed=fed_options(self._model, inputs))
        values, names = input_values(segments.model, inputs), output_names(self._model, None)
        key = run_key(self._settings.seed, 0)  # These runs do not count.
        return measure(partial(self._run_segments, values, names, segments=segments, key=key), runs)

    def close(self) -> None:
        """Frees the model's memory, and stops the workers if no other Session uses them."""
        self._closed = True
        for segments in list(self._variants.values()):
            segments.clear()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        settings = asdict(self._settings)
        if settings["seed"] is None:  # Earlier releases can then read the pickle too.
            del settings["seed"]
        return reduced("session", self._model, **settings)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in asdict(self._settings).items())
        inputs = (f"  input   {port}" for port in self.inputs)
        outputs = (f"  output  {port}" for port in self.outputs)
        return "\n".join([f"Session({settings}){', closed' * self._closed}", *inputs, *outputs])

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"

    def _segments(
        self, pad: bool = False, dequantize: bool = False, fed: tuple[str, ...] = ()
    ) -> SegmentCache[Model]:
        """The cache for the model with these wrappers. Raises InputError once it is closed."""
        if self._closed:
            raise InputError("this Session is closed; make a new one")
        if (key := (bool(pad), bool(dequantize), fed)) not in self._variants:
            model = wrapped(self._model, pad=pad, dequantize=dequantize, fed=fed)
            self._variants[key] = SegmentCache(model, self._engine, plan_segment)
        return self._variants[key]

    def _destinations(
        self,
        model: Model,
        into: Any,
        names: Sequence[str],
        inputs: Any,
        opened: Sequence[Input | None],
    ) -> Destinations:
        """Checks `into`, also against the inputs, so that a run cannot write over one of them.

        `inputs` are as the caller gave them. `opened` are the same after opening, which alone shows
        whether an input is spread over several files.
        """
        ports = zip(model.inputs, by_port(model.inputs, inputs), opened, strict=True)
        return Destinations(
            into,
            names,
            {
                port.name: value if isinstance(value, Source) and value.other_files else given
                for port, given, value in ports
            },
            self.outputs,
        )

    def _run_segments(
        self,
        values: list[Input],
        names: tuple[str, ...],
        context: RunContext,
        into: Mapping[str, Destination] | None = None,
        segments: SegmentCache[Model] | None = None,
        has_files: bool = False,
        key: Array | None = None,
    ) -> dict[str, Any]:
        """Runs the model on checked input values, and returns the outputs in `names`, by name.

        A random model takes the next run's key, unless it is given one.
        """
        context.spill_dir = self._settings.spill_dir
        segments = segments or self._segments()
        given, is_plain = values, not into and context.is_plain()
        if self._model.is_random:
            values = [*values, next_key(self) if key is None else key]
        shortcut = segments.shortcut if is_plain else None
        if shortcut and (inputs := shortcut.inputs(names, values)) is not None:
            with guarding(values):
                arrays = self._engine.execute(shortcut.program, inputs, context, ())
            return dict(zip(names, arrays, strict=True))
        ports = zip(given, segments.model.inputs, strict=True)
        specs = tuple([TensorSpec(value.shape, port.dtype) for value, port in ports])
        if context.timeout is not None:
            values = [_interruptible(value, context) for value in values]
        placement = Placement.USUAL if context.timeout is None else Placement.ISOLATED
        signature = RunSignature(specs, names, placement, has_files or _has_chunks(values))
        pending = dict(into or {})
        record: list[SegmentRun] | None = [] if is_plain and signature == segments.latest else None
        segments.latest, execute = signature, partial(self._execute, context, pending, record)
        with guarding(values):
            arrays = segments.run(signature, values, execute, segments.model.declared_shapes)
        if record and not self._closed:
            segments.shortcut = Shortcut.of(names, values, record) or shortcut
        results = dict(zip(names, spelled_like(values, arrays), strict=True))
        # The outputs of a segment with strings are held whole, and are written only now.
        for name, destination in pending.items():
            copy_out(result := results[name], destination(TensorSpec(result.shape, result.dtype)))
        return results

    def _execute(
        self,
        context: RunContext,
        pending: dict[str, Destination],
        record: list[SegmentRun] | None,
        segment: Segment,
        sizes: list[int],
        inputs: list[Input],
    ) -> list[Any]:
        """Runs one segment. The destinations that it writes to are removed from `pending`.

        The segment is appended to `record`, if there is one, from which a Shortcut is made.
        """
        compiled = segment.compiled
        if record is not None:
            settled = compiled.settled(sizes) if isinstance(compiled, GraphPlans) else None
            record.append(SegmentRun(segment.inputs, inputs, segment.results, settled))
        if context.timed_plans is None:
            refuse_stand_ins(segment.stand_ins)
        if isinstance(compiled, StringSegment):
            return compiled.run(inputs, partial(self._execute, context, {}, None))
        if isinstance(compiled, LoopSegment):
            return run_loop(compiled, inputs, partial(self._execute, context, {}, None), context)
        run: Callable[[list[Any]], list[Any]]
        if isinstance(compiled, FilePlans):
            outputs = compiled.outputs(sizes)
            run = partial(compiled.run, sizes, inputs, context)
        else:
            assert isinstance(compiled, GraphPlans)
            outputs = (program := compiled.program(sizes, context)).plan.outputs
            run = partial(self._engine.execute, program, inputs, context)
        if not outputs:  # The trace has only read an input, for a branch or a shape.
            return []
        written = outputs.items() if pending and segment.final else ()
        targets = [pending.pop(name)(spec) if name in pending else None for name, spec in written]
        if isinstance(context.progress, ProgressTotal):
            context.progress.start_plan()
        with guarding(targets):
            return run(targets)


def model_and_settings(session: Session) -> tuple[Model, Settings]:
    """What another machine needs in order to give the same results as this Session.

    In the settings, `kernels` is never "auto", and there is no `spill_dir`.
    """
    kernels = "native" if session._engine.target.isa else "numpy"
    return session._segments().model, replace(session._settings, kernels=kernels, spill_dir=None)


def next_key(session: Session) -> Array:
    """Counts one more run of a Session, and gives the key of its random numbers."""
    return run_key(session._settings.seed, next(session._run_numbers))


def restart_count(session: Session) -> None:
    """Makes a Session's next run count as its first. With a seed, that draws the same numbers."""
    session._run_numbers = count()


def arithmetic(session: Session) -> str:
    """A text for all that the bits of a Session's results depend on, beside the model."""
    isa = session._engine.target.isa
    return f"{isa.name if isa else 'numpy'} winograd={session._engine.winograd}"


def _interruptible(value: Input, context: RunContext) -> Input:
    """Makes an input that is read piece by piece check the run's timeout at each piece."""
    return value.watched(lambda _: context.remaining()) if isinstance(value, Source) else value


def _has_chunks(values: Sequence[object]) -> bool:
    return any(type(x) is not np.ndarray and isinstance(x, Chunks) for x in values)
