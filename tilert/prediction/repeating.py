"""Runs a model once for each plane of a stack, or on overlapping patches that it then blends."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from math import ceil

from tilert.errors import InputError, ModelError, TilertError, UnsupportedError
from tilert.graph.core import Graph, NeedsData, Value
from tilert.graph.draws import add_key_input, draws_of
from tilert.graph.subgraphs import refuse_stand_ins, stand_ins
from tilert.kernels.patches import Blend, Patches
from tilert.lowering import compose, padding
from tilert.model.base import Model, Port, show_sizes
from tilert.model.wrappers import Padded, Wrapper
from tilert.ops.base import TensorSpec, replace_at
from tilert.ops.patchwise import Body, PatchAxis, Patchwise
from tilert.ops.random import Random
from tilert.ops.resampling import Resample
from tilert.prediction import geometry
from tilert.prediction.axes import lengths_of, output_layout
from tilert.region import Shape, round_up
from tilert.scheduler.demand import input_demands
from tilert.scheduler.problem import SchedulingProblem, Target
from tilert.session.string_lowering import holds_text
from tilert.sizes import current

PROBE_PLANES = 3
"""A model is traced with a batch of so many, to see whether it keeps them apart."""


class Plane(Wrapper):
    """A model whose inputs and outputs all have a first axis of 1, for a stack to lie along."""

    def __init__(self, model: Model, has_batch: Sequence[bool]) -> None:
        """`has_batch` tells which inputs have such an axis already."""
        self._has_batch = has_batch
        super().__init__(model)

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        pairs = zip(inputs, self._has_batch, strict=True)
        own = [x if has_batch else compose.squeeze(x, [0]) for x, has_batch in pairs]
        return [
            y if any(self._has_batch) and y.shape[:1] == (1,) else compose.unsqueeze(y, [0])
            for y in self.inner.build(graph, own, names)
        ]

    def on_each(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        """The outputs for a stack. As a batch, a plane can be cut, and so may have any size."""
        count = int(inputs[0].shape[0])
        specs = [TensorSpec((1, *map(current, x.shape[1:])), x.dtype) for x in inputs]
        if all(self._has_batch) and _keeps_planes_apart(
            batched := _with_any_batch(self.inner), specs, names
        ):
            return batched.build(graph, inputs, names)
        with suppress(NeedsData):
            axes = (PatchAxis(0, 0, Patches(count, 1, 1)),)
            return [_patchwise(_traced(self, specs, [name]), axes, inputs) for name in names]
        planes = zip(*(compose.split_evenly(x, count, 0) for x in inputs), strict=True)
        results = [self.build(graph, plane, names) for plane in planes]
        return [compose.concat(planes, 0) for planes in zip(*results, strict=True)]

    def _ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        return [Port(x.name, None, x.dtype) for x in self.inner.inputs], self.inner.outputs


def in_patches(
    model: Model, x: Value, axes: str, name: str, sizes: Shape, overlap: float, *, planes: bool
) -> Value:
    """One output of a model, blended from patches of `sizes` along the lengths among x's `axes`.

    With `planes`, the first axis is a stack. An axis that is shorter than a patch is mirrored.

    Take 101 cells, patches of 64 that overlap by a quarter, and a model that halves its input.
    Patches must start on whole cells of the result, so the unit is 2 and the input is mirrored to
    102. The stride is 48, and the last patch ends at the edge: they start at 0 and 38. Their
    results of 32 cells start at 0 and 19, and are blended into 51.
    """
    patch = dict(zip(lengths_of(axes), sizes, strict=True))
    extents = dict(zip(axes, map(int, x.shape), strict=True))

    def traced(extra: int) -> tuple[Graph, dict[str, int]]:
        own = extents | {"b": 1} if planes else extents
        shape = tuple(patch[axis] + extra if axis in patch else own[axis] for axis in axes)
        body = _traced(model, [TensorSpec(shape, x.dtype)], [name])
        made = body.outputs[name].shape
        return body, dict(zip(output_layout(axes, shape, made), made, strict=False))

    try:
        body, made = traced(0)
    except NeedsData as error:
        raise UnsupportedError(f"--patch needs all shapes ahead, but {error}") from None
    except ModelError as error:
        advice = "Choose another --patch, or pass --pad."
        raise InputError(f"the model cannot take a patch of {sizes}: {error}\n{advice}") from None
    if not made.keys() >= patch.keys():
        raise InputError(
            f'--patch blends results along {lengths_of(axes)}, but "{name}" is '
            f"{show_sizes(body.outputs[name].shape)}, and does not follow those axes"
        )
    grids = geometry.measure(patch, {axis: made[axis] for axis in patch}, lambda n: traced(n)[1])
    cuts, blends = [PatchAxis(0, 0, Patches(extents["b"], 1, 1))] if planes else [], []
    widths = dict.fromkeys(axes, (0, 0))
    for axis, size in patch.items():
        step = (grids[axis] or geometry.spanning(size, made[axis])).step
        unit, target = step.numerator, list(made).index(axis)
        covered = min(made[axis] * step, Fraction(size))  # A model may drop a patch's border.
        stride = max(int(covered * Fraction(1 - overlap)) // unit, 1) * unit
        extent = size + round_up(max(extents[axis] - size, 0), unit)
        widths[axis] = 0, extent - extents[axis]
        cuts.append(PatchAxis(axes.index(axis), target, Patches(extent, size, stride)))
        results = Patches(int((extent - size) / step) + made[axis], made[axis], int(stride / step))
        blends.append((target, results, made[axis] + ceil((extents[axis] - size) / step)))
    y = _patchwise(body, tuple(cuts), [padding.pad(x, list(widths.values()), "reflect")])
    with x.graph.node(f"blend {name}", "Blend", [y]) as node:
        if y.dtype.kind in "iub":
            raise InputError(
                f'--patch blends real values, and "{name}" is {y.dtype}: pass --dequantize if it '
                "is quantised, or else name the tensor of its scores with -o NAME=FILE"
            )
        for target, results, kept in blends:
            if results.count > 1:
                blend = Blend(y.shape[target], results.extent, results)
                y = y.graph.add(Resample(target, blend), y)
            y = compose.sliced(y, {target: slice(max(kept, 0))})
        node.outputs = (y,)
    return y


def _traced(model: Model, specs: Sequence[TensorSpec], names: Sequence[str]) -> Graph:
    graph = Graph()
    inputs = [graph.input(port.name, x) for port, x in zip(model.inputs, specs, strict=True)]
    if model.is_random:
        add_key_input(graph)
    graph.outputs = dict(zip(names, model.build(graph, inputs, names), strict=True))
    if graph.draws and not _random_values(graph):  # These outputs do not need the key.
        del graph.inputs[graph.draws.key.name]
    if holds_text(graph):
        raise NeedsData("the lengths of its strings depend on the data")
    return graph


def _random_values(graph: Graph) -> list[Value]:
    return [x for x in graph.computed() if isinstance(x.op, Random)]


def _patchwise(body: Graph, axes: tuple[PatchAxis, ...], inputs: Sequence[Value]) -> Value:
    ((name, y),), graph = body.outputs.items(), inputs[0].graph
    for size in (size for x in inputs for size in x.shape):
        int(size)  # The body serves this shape alone.
    refuse_stand_ins(stand_ins(body.computed()))
    is_untrusted = any(x.op and x.op.untrusted for x in body.computed())
    with graph.node(f"each patch of {name}", "Patchwise", inputs) as node:
        stream = None
        if _random_values(body):
            draws = draws_of(graph)
            inputs, stream = [*inputs, draws.key], draws.next_stream()
        op = Patchwise(Body(y.spec, body), axes, len(inputs), is_untrusted, stream)
        node.outputs = (result := graph.add(op, *inputs),)
    return result


def _keeps_planes_apart(model: Model, specs: Sequence[TensorSpec], names: Sequence[str]) -> bool:
    """Whether each row of a batch's outputs depends on the same row of its inputs alone."""
    batches = [x._replace(shape=replace_at(x.shape, 0, PROBE_PLANES)) for x in specs]
    try:
        single, graph = _traced(model, specs, names), _traced(model, batches, names)
    except TilertError:
        return False
    outputs = dict(graph.outputs)
    for one, y in zip(single.outputs.values(), outputs.values(), strict=True):
        if one.shape[:1] != (1,) or y.shape != (PROBE_PLANES, *one.shape[1:]):
            return False
    if any(x.shape[0] != PROBE_PLANES for x in _random_values(graph)):
        return False  # The planes would share their random numbers.
    graph.outputs = {name: compose.sliced(y, {0: slice(1, 2)}) for name, y in outputs.items()}
    demands = input_demands(SchedulingProblem(graph, Target(0)))
    key = graph.draws and graph.draws.key
    return all(box[0] == (1, 2) for x, box in demands.items() if x is not key)


def _with_any_batch(model: Model) -> Model:
    """Padding checks the sizes that a model declares, of which its batch of 1 no longer counts."""
    return Padded(_AnyBatch(model.inner)) if isinstance(model, Padded) else model


class _AnyBatch(Wrapper):
    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        return self.inner.build(graph, inputs, names)

    def _ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        def freed(port: Port) -> Port:
            if not port.shape:
                return port
            return replace(
                port, shape=(None, *port.shape[1:]), stored_shape=(1, *port.sizes(0)[1:])
            )

        return list(map(freed, self.inner.inputs)), self.inner.outputs
