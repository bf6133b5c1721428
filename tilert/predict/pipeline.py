"""A model with its preprocessing and postprocessing, as nodes that are tiled with the rest."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tilert.dtypes import FLOAT32, UINT8
from tilert.graph.core import Graph, Value
from tilert.lowering import compose
from tilert.model.base import Model, Port
from tilert.model.wrappers import Wrapper
from tilert.predict.inputs import Feed
from tilert.predict.postprocessing import as_image, flagged_pixels


class OutputRequest(NamedTuple):
    """One output of a Pipeline: a tensor of the model, as it is or as an image."""

    tensor: str
    image_scale: float | None = None
    """If set, the output is clip(round(y * image_scale)), as `flagged_pixels` gives it."""
    may_be_stack: bool = False
    """Whether a tensor that is no single picture will do, in its own shape."""
    copy: int = 0
    """Numbers the requests for one tensor, since each needs an output name of its own."""

    @property
    def name(self) -> str:
        image = " as an image" * (self.image_scale is not None)
        return f"{self.tensor}{image}" + f", copy {self.copy}" * bool(self.copy)


class Pipeline(Wrapper):
    """Takes arrays like those of `feed`, and gives `requests`; by default, the model's outputs."""

    def __init__(self, model: Model, feed: Feed, requests: Sequence[OutputRequest] = ()) -> None:
        self._preprocessing = feed.preprocessing
        self._declared = {port.name: port for port in model.outputs}
        self._requests = {x.name: x for x in requests or map(OutputRequest, self._declared)}
        super().__init__(model)

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        ports = self.inner.inputs
        prepared = [self._preprocess(x, port) for x, port in zip(inputs, ports, strict=True)]
        requests = [self._requests.get(name, OutputRequest(name)) for name in names]
        wanted = list(dict.fromkeys(request.tensor for request in requests))
        tensors = dict(zip(wanted, self.inner.build(graph, prepared, wanted), strict=True))
        return [self._postprocess(tensors[request.tensor], request) for request in requests]

    def _ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        # Only a trace tells the type of a tensor that the model does not declare.
        outputs = [self._declared.get(name, Port(name, None, UINT8)) for name in self._requests]
        return [self._input(port) for port in self.inner.inputs], outputs

    def _input(self, port: Port) -> Port:
        step = self._preprocessing.get(port.name)
        if step and step.layout:
            return Port(port.name, step.shape, step.dtype)
        return replace(port, dtype=step.dtype) if step else port

    def _preprocess(self, x: Value, port: Port) -> Value:
        if port.name not in self._preprocessing:
            return x
        with x.graph.node(f"prepare {port.name}", "Prepare", [x]) as node:
            node.outputs = (x := self._preprocessing[port.name].apply(x, port),)
        return x

    def _postprocess(self, y: Value, request: OutputRequest) -> Value:
        if request.image_scale is None:
            return y
        with y.graph.node(request.name, "Image", [y]) as node:
            y = as_image(y, request.tensor, may_be_stack=request.may_be_stack)
            y = compose.cast(y, FLOAT32)
            if (port := self._declared.get(request.tensor)) and port.scale is not None:
                y = (y - port.zero_point) * port.scale
            node.outputs = (y := flagged_pixels(y * request.image_scale),)
        return y
