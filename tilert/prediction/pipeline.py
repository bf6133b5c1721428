"""A model with its preprocessing and postprocessing, as nodes that are tiled with the rest."""

from collections.abc import Sequence
from dataclasses import replace

from tilert.dtypes import UINT8
from tilert.errors import InputError
from tilert.graph.core import Graph, Value
from tilert.model.base import Model, Port, by_any_name
from tilert.model.wrappers import Wrapper
from tilert.ops.base import TensorSpec
from tilert.prediction import geometry
from tilert.prediction.axes import lengths_of, output_layout
from tilert.prediction.inputs import Feed, extra_name
from tilert.prediction.options import Options
from tilert.prediction.repeating import Plane, in_patches
from tilert.prediction.results import Layout, Origin, Request, Result, Window
from tilert.region import Shape
from tilert.sizes import current


class Pipeline(Wrapper):
    """Takes arrays like those of `feed`, and gives `requests`; by default, the model's outputs."""

    def __init__(
        self,
        model: Model,
        feed: Feed,
        options: Options,
        requests: Sequence[Request] = (),
        window: Window = (),
    ) -> None:
        self._steps, self._options, self._window = feed.preprocessing, options, window
        self._lead, self._traits = feed.lead, feed.traits
        self._declared = by_any_name(model.outputs)
        requests = requests or [Request(port.name) for port in model.outputs]
        self._requests = {x.name: x for x in requests}
        self.layouts: dict[str, Layout] = {}
        """What the latest trace has found out about each output."""
        super().__init__(model)

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        given = dict(zip((port.name for port in self.inputs), inputs, strict=True))
        prepared = {port.name: self._preprocess(given, port) for port in self.inner.inputs}
        requests = [self._requests.get(name, Request(name)) for name in names]
        wanted = list(dict.fromkeys(request.tensor for request in requests))
        tensors = dict(zip(wanted, self._run(graph, prepared, wanted), strict=True))
        origin = None
        if (name := self._lead) is not None:
            extras = self._extras(given, name)
            origin = Origin(self._steps[name], given[name], extras)
        results = []
        for request in requests:
            y = tensors[request.tensor]
            with graph.node(f"finish {request.tensor}", "Finish", [y]) as node:
                result = Result(
                    y, *self._measure(prepared, y, request), origin, self._traits, request
                )
                port = self._declared.get(request.tensor)
                y, self.layouts[request.name] = (
                    result.as_mask(self._window)
                    if request.is_mask
                    else result.finish(port, self._options, self._window)
                )
                node.outputs = (y,)
            results.append(y)
        return results

    def _ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        inputs = []
        for port in self.inner.inputs:
            if (steps := self._steps.get(port.name)) is None:
                inputs.append(port)
                continue
            stored = port.stored_shape if steps.arrangement.is_by_position else None
            inputs.append(Port(port.name, steps.shape, steps.dtype, stored_shape=stored))
            inputs += (replace(x, name=extra_name(port.name, x.name)) for x in steps.extras)
        # Only a trace tells the type of a tensor that the model does not declare.
        declared = (
            (name, self._declared.get(name, Port(name, None, UINT8))) for name in self._requests
        )
        return inputs, [replace(port, name=name, aliases=()) for name, port in declared]

    def _extras(self, given: dict[str, Value], name: str) -> dict[str, Value]:
        return {x.name: given[extra_name(name, x.name)] for x in self._steps[name].extras}

    def _preprocess(self, given: dict[str, Value], port: Port) -> Value:
        x = given[port.name]
        if steps := self._steps.get(port.name):
            with x.graph.node(f"prepare {port.name}", "Prepare", [x]) as node:
                node.outputs = (x := steps.apply(x, self._extras(given, port.name), port),)
        return x

    @property
    def _has_planes(self) -> bool:
        arrangements = (steps.arrangement for steps in self._steps.values())
        return any(x.planes and not x.is_by_position for x in arrangements)

    @property
    def _fed_axes(self) -> str:
        """The axes of the leading input once it is prepared."""
        model = self._steps[self._lead].arrangement.model if self._lead is not None else ""
        return "b" + model.replace("b", "") if self._has_planes else model

    def _run(self, graph: Graph, inputs: dict[str, Value], names: Sequence[str]) -> list[Value]:
        """The model's tensors, from all planes and patches."""
        model, patch, values = self.inner, self._options.patch, list(inputs.values())
        if self._has_planes:
            layouts = (self._steps[name].arrangement.model for name in inputs)
            model = Plane(model, ["b" in layout for layout in layouts])
        if patch:
            axes, (x,) = self._fed_axes, values
            # An array in the model's layout may have a batch, which is then a stack of planes too.
            batch = 1 if self._has_planes else self.inner.inputs[0].sizes(1)[0] or 1
            planes = axes[0] == "b" and x.shape[0] != batch
            sizes, overlap = self._patch_sizes(), self._options.overlap
            return [in_patches(model, x, axes, y, sizes, overlap, planes=planes) for y in names]
        if isinstance(model, Plane):
            return model.on_each(graph, values, names)
        return model.build(graph, values, names)

    def _patch_sizes(self) -> Shape:
        (port,), patch = self.inner.inputs, self._options.patch
        axes = self._steps[port.name].arrangement.model
        lengths = lengths_of(axes)
        if patch == "model":
            stored = [port.sizes(len(axes))[axes.index(axis)] or 0 for axis in lengths]
            if not all(stored):
                raise InputError(
                    f'--patch model needs fixed sizes, and "{port}" has free ones: give a size'
                )
            return tuple(stored)
        assert patch
        if len(patch) not in (1, len(lengths)):
            raise InputError(f"--patch has {len(patch)} sizes, but the model has the axes {axes}")
        return patch * (len(lengths) // len(patch))

    def _measure(
        self, inputs: dict[str, Value], y: Value, request: Request
    ) -> tuple[str, geometry.Grids]:
        """The axes of a tensor of the model, and where its cells lie among the source's."""
        options = self._options
        is_needed = request.suffix or options.post or options.keep_alpha or self._window
        if self._lead is None or not (is_needed or self._steps[self._lead].is_nan_missing):
            return "", {}
        fed, shape = self._fed_axes, tuple(map(current, inputs[self._lead].shape))
        axes = output_layout(fed, shape, tuple(map(current, y.shape)))
        given = dict(zip(fed, shape, strict=True))
        made = {x: current(y.shape[axes.index(x)]) for x in lengths_of(axes)}

        def longer(extra: int) -> dict[str, int]:
            graph, grown = Graph(), {}
            for name, x in inputs.items():
                sizes = tuple(map(current, x.shape))
                if x.rank == len(fed):
                    axis_sizes = zip(fed, sizes, strict=True)
                    sizes = tuple(
                        n + extra * (at in made and n == given[at]) for at, n in axis_sizes
                    )
                grown[name] = graph.input(name, TensorSpec(sizes, x.dtype))
            return dict(zip(axes, self._run(graph, grown, [request.tensor])[0].shape, strict=False))

        return axes, geometry.measure(given, made, longer)
