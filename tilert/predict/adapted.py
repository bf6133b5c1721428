"""A model with the command's steps before and after it, as nodes that are tiled with the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from tilert.dtypes import FLOAT32, FLOAT64, UINT8, DType, kind
from tilert.errors import InputError
from tilert.graph.core import Graph, Value, constant_like, elementwise
from tilert.lowering import compose
from tilert.lowering.quantisation import quantise
from tilert.model.base import Model, Port
from tilert.model.wrappers import Wrapper
from tilert.predict.clipping import flagged_pixels
from tilert.predict.layout import plausible_layouts
from tilert.region import Sizes

Statistic = tuple[float, ...] | Literal["auto"]
"""One number, one for each channel, or that of the whole input."""

LUMA = (0.299, 0.587, 0.114)
"""The shares of red, green and blue in grey, by ITU-R BT.601."""


@dataclass(frozen=True)
class Preparation:
    """From the array in a file to a model's input."""

    dtype: DType
    shape: Sizes | None
    """With `dtype`, what it takes."""
    statistics: tuple[Statistic, Statistic] | None = None
    """The mean and the deviation to scale by."""
    channel_axis: int = -1
    layout: str = ""
    """For an image, the axes that the model takes."""
    channels: int = 0
    """For an image, how many the model takes."""
    finite_only: bool = False
    """Whether "auto" statistics leave out NaN and infinities."""

    @property
    def drops_alpha(self) -> bool:
        had = self.shape[-1] if self.layout and self.shape else None
        return had in (2, 4) and had != self.channels

    @property
    def measures_floats(self) -> bool:
        """Whether it takes the mean or the deviation of values that may not be finite."""
        return kind(self.dtype) == "f" and "auto" in (self.statistics or ())

    def apply(self, x: Value, port: Port) -> Value:
        x = compose.cast(_recoloured(x, self.channels) if self.layout else x, self._working(port))
        if self.statistics:
            x = self._scaled(x, *self.statistics)
            if kind(port.dtype) != "f":
                x = quantise(x, port.scale, port.zero_point, port.dtype)
        elif port.dtype == np.int8:
            x = x - 128
        x = compose.cast(x, port.dtype)
        if not self.layout:
            return x
        sizes = dict(zip("nhwc", (1, *x.shape), strict=True))
        x = compose.move_axis(x, -1, 0) if "ch" in self.layout else x
        return compose.reshape(x, [sizes[axis] for axis in self.layout])

    def _working(self, port: Port) -> DType:
        return FLOAT64 if FLOAT64 in (self.dtype, port.dtype) else FLOAT32

    def _scaled(self, x: Value, mean: Statistic, std: Statistic) -> Value:
        def given(numbers: tuple[float, ...]) -> Value:
            trailing = [1] * (x.rank - 1 - self.channel_axis % max(1, x.rank))
            return constant_like(x, np.reshape(numbers, (-1, *trailing) if numbers[1:] else ()))

        average = _finite_mean(x) if self.finite_only else _mean
        centre = average(x) if mean == "auto" else given(mean)
        if std != "auto":
            return (x - centre) / given(std)
        centred = x - average(x)
        spread = elementwise("sqrt", average(centred * centred))
        return (x - centre) / compose.clip(spread, np.finfo(x.dtype).tiny)  # a blank image gives 0


def _mean(values: Value) -> Value:
    return compose.reduce(values, "mean", None)


def _finite_mean(x: Value) -> Callable[[Value], Value]:
    """A function that averages a tensor over the cells in which `x` is finite."""

    def mean_with_zeros(values: Value | float) -> Value:
        is_finite = elementwise("less", elementwise("abs", x), np.inf)
        return _mean(elementwise("where", is_finite, values, constant_like(x, 0)))

    share = compose.clip(mean_with_zeros(1), np.finfo(x.dtype).tiny)
    return lambda values: mean_with_zeros(values) / share


def _recoloured(pixels: Value, channels: int) -> Value:
    """Drops alpha, and converts between grey and colour."""
    if pixels.shape[-1] == channels:
        return pixels
    x = compose.sliced(pixels, {-1: slice(3 if pixels.shape[-1] >= 3 else 1)})
    if x.shape[-1] <= channels:
        return compose.expand(x, (*x.shape[:-1], channels))
    planes = compose.split_evenly(compose.cast(x, FLOAT32), 3, -1)
    red, green, blue = (plane * share for plane, share in zip(planes, LUMA, strict=True))
    grey = red + green + blue
    return grey if kind(pixels.dtype) == "f" else elementwise("round", grey)


class Product(NamedTuple):
    """Something that the command wants of a tensor."""

    tensor: str
    image_scale: float | None = None
    """If set, it wants an image of clip(round(y * image_scale)), as `flagged_pixels` gives it."""
    may_be_stack: bool = False
    """Whether a tensor that is no single picture will do, in its own shape."""
    copy: int = 0
    """Tells apart those of one tensor, which are separate outputs."""

    @property
    def name(self) -> str:
        image = " as an image" * (self.image_scale is not None)
        return f"{self.tensor}{image}" + f", copy {self.copy}" * bool(self.copy)


class Adapted(Wrapper):
    """Takes what files hold, and gives `products`; by default, the model's outputs."""

    def __init__(
        self,
        model: Model,
        preparations: Mapping[str, Preparation],
        products: Sequence[Product] = (),
    ) -> None:
        self._preparations = preparations
        self._declared = {port.name: port for port in model.outputs}
        self._products = {x.name: x for x in products or map(Product, self._declared)}
        super().__init__(model)

    def build(self, graph: Graph, inputs: Sequence[Value], names: Sequence[str]) -> list[Value]:
        ports = self.inner.inputs
        prepared = [self._prepare(x, port) for x, port in zip(inputs, ports, strict=True)]
        products = [self._products.get(name, Product(name)) for name in names]
        wanted = list(dict.fromkeys(product.tensor for product in products))
        tensors = dict(zip(wanted, self.inner.build(graph, prepared, wanted), strict=True))
        return [self._finish(tensors[product.tensor], product) for product in products]

    def _ports(self) -> tuple[Sequence[Port], Sequence[Port]]:
        # Only a trace tells the type of a tensor that the model does not declare.
        outputs = [self._declared.get(name, Port(name, None, UINT8)) for name in self._products]
        return [self._input(port) for port in self.inner.inputs], outputs

    def _input(self, port: Port) -> Port:
        step = self._preparations.get(port.name)
        if step and step.layout:
            return Port(port.name, step.shape, step.dtype)
        return replace(port, dtype=step.dtype) if step else port

    def _prepare(self, x: Value, port: Port) -> Value:
        if port.name not in self._preparations:
            return x
        with x.graph.node(f"prepare {port.name}", "Prepare", [x]) as node:
            node.outputs = (x := self._preparations[port.name].apply(x, port),)
        return x

    def _finish(self, y: Value, product: Product) -> Value:
        if product.image_scale is None:
            return y
        with y.graph.node(product.name, "Image", [y]) as node:
            y = compose.cast(_as_image(y, product), FLOAT32)
            if (port := self._declared.get(product.tensor)) and port.scale is not None:
                y = (y - port.zero_point) * port.scale
            node.outputs = (y := flagged_pixels(y * product.image_scale),)
        return y


def _as_image(y: Value, product: Product) -> Value:
    """As (height, width, channels), or as (height, width) if it is grey."""
    layouts = plausible_layouts(y.shape, y.shape) if kind(y.dtype) != "t" else []
    if not layouts:
        if product.may_be_stack and kind(y.dtype) != "t":
            return y
        raise InputError(
            f'"{product.tensor}" is {y.spec}, but an image is one picture of at most 4 channels. '
            "Write it to a .npy file."
        )
    sizes = {"c": 1} | dict(zip(layouts[0], y.shape, strict=True))
    order = "hw" if sizes["c"] == 1 else "chw" if "ch" in layouts[0] else "hwc"
    y = compose.reshape(y, [sizes[axis] for axis in order])
    return compose.move_axis(y, 0, -1) if order == "chw" else y
