"""Turns one output of the model into a result: its axes, steps, alpha, window, type and order."""

from dataclasses import replace
from fractions import Fraction
from math import prod
from typing import NamedTuple

import numpy as np

from tilert.dtypes import FLOAT64, UINT8, DType, finite_range, kind
from tilert.errors import InputError
from tilert.graph.core import Value, constant_like, elementwise
from tilert.lowering import compose
from tilert.lowering.functions import where
from tilert.lowering.quantisation import dequantise
from tilert.model.base import Port
from tilert.prediction import geometry
from tilert.prediction.axes import lengths_of, picture_layouts
from tilert.prediction.inputs import LeadTraits
from tilert.prediction.options import Options
from tilert.prediction.postprocessing import after_steps, real, rounded_to
from tilert.prediction.preprocessing import Extras, Preprocessing, in_order
from tilert.sizes import current
from tilert.storage.flags import flagged_type
from tilert.storage.metadata import Grid
from tilert.storage.registry import SUFFIXES

Window = tuple[tuple[str, Fraction, Fraction], ...]
"""Some axes, each with a start and a stop in cells of the array that is fed."""


class Request(NamedTuple):
    """One output of a Pipeline: a tensor of the model, made ready for one destination."""

    tensor: str
    suffix: str = ""
    """That of the destination's format, or empty for an array."""
    takes_any_shape: bool = False
    """Whether a tensor that is no single picture goes into an image format in its own shape."""
    is_mask: bool = False
    """Whether it asks for the pixels that are not missing, in place of the tensor."""
    copy: int = 0
    """Numbers the requests for one tensor, since each needs an output name of its own."""

    @property
    def name(self) -> str:
        return self.tensor + f", copy {self.copy}" * bool(self.copy)

    @property
    def is_image(self) -> bool:
        return bool(self.suffix) and SUFFIXES[self.suffix].is_for_images


class Layout(NamedTuple):
    """What a result's file must be told. It holds for every shape that the same trace serves."""

    axes: str
    """It is empty for a bare array."""
    grids: geometry.Grids
    """Where its cells lie among those of the array that is fed."""
    stored: DType | None = None
    """If its values carry flags, their own type."""
    scale: float | None = None
    """The factor on its real values, if there is one."""
    has_alpha: bool = False


class Origin(NamedTuple):
    """The source that results follow."""

    steps: Preprocessing
    cells: Value
    extras: Extras


class Result:
    """A tensor on its way from the model to its destination, with its axes if they are known."""

    def __init__(
        self,
        y: Value,
        axes: str,
        grids: geometry.Grids,
        origin: Origin | None,
        traits: LeadTraits,
        request: Request,
    ) -> None:
        """With planes, `y` has them along its first axis."""
        self.y, self.axes, self.grids = y, axes, dict(grids)
        self._origin, self._traits, self._request = origin, traits, request

    def as_mask(self, window: Window) -> tuple[Value, Layout]:
        """Rows by columns of the result, with 0 where the source's pixel is missing."""
        missing = self._from_source(self._missing_pixels(), is_smooth=False)
        self.y = compose.cast(elementwise("not", missing), UINT8)
        self._keep_window(window)
        self._restore_letters()
        return in_order(self.y, self.axes, "yx"), Layout("yx", self.grids)

    def finish(self, port: Port | None, options: Options, window: Window) -> tuple[Value, Layout]:
        """`port` is what the model declares of the tensor, if anything."""
        name, origin, alpha = self._request.tensor, self._origin, None
        is_eight_bits = self._request.is_image and not options.gives_labels
        dtype = options.dtype or (UINT8 if is_eight_bits else None)
        if (options.post or dtype) and kind(self.y.dtype) == "t":
            raise InputError(f'"{name}" holds strings. Write it to a .npy file.')
        if (options.post or dtype) and port and port.scale is not None:
            self.y = dequantise(self.y, port.scale, port.zero_point, axis=-1)
        self.y, self.axes = after_steps(self.y, self.axes, options.post, name)
        if options.keep_alpha and origin and origin.steps.has_alpha:
            alpha = self._from_source(origin.steps.alpha(origin.cells), is_smooth=True)
        scale = self._scale(dtype, options)
        stored = self._convert(dtype or self.y.dtype, scale, alpha)
        self._unstack_planes()
        self._keep_window(window)
        self._arrange()
        return self.y, Layout(self.axes, self.grids, stored, scale, alpha is not None)

    def _scale(self, dtype: DType | None, options: Options) -> float | None:
        """The factor on the stored values. Labels, and values that stay as they are, have none."""
        if dtype is None:
            return None
        if options.gives_labels:
            if not np.can_cast(self.y.dtype, dtype):
                raise InputError(f"--dtype {dtype} cannot hold labels of {self.y.dtype}")
            return None
        if options.out_scale is not None or kind(dtype) == "f":
            return options.out_scale
        is_whole = kind(self.y.dtype) != "f" and options.dtype is not None
        return 1 if is_whole else float(finite_range(dtype)[1])

    def _convert(self, dtype: DType, scale: float | None, alpha: Value | None) -> DType | None:
        """Gives the values their stored type, and alpha. Returns that type if they carry flags."""
        is_rounded = kind(dtype) in "iu" and (scale is not None or alpha is not None)
        if is_rounded or scale is not None:
            is_wide = is_rounded and dtype.itemsize > 2
            self.y = compose.cast(self.y, FLOAT64) if is_wide else real(self.y)
            self.y = self.y if scale is None else self.y * scale
        if not is_rounded:
            self.y = self.y if self.y.dtype == dtype else compose.convert(self.y, dtype)
            self._restore_nan()
            self._append_alpha(alpha)
            return None
        self._append_alpha(None if alpha is None else alpha * float(finite_range(dtype)[1]))
        has_flags = self._request.is_image and flagged_type(dtype) is not None
        self.y = rounded_to(self.y, dtype, with_flags=has_flags)
        return dtype if has_flags else None

    def _missing_pixels(self) -> Value:
        assert self._origin
        return self._origin.steps.missing_pixels(self._origin.cells, self._origin.extras)

    def _from_source(self, x: Value, *, is_smooth: bool) -> Value:
        """One channel on the source's cells, as it lies on the result's."""
        assert self._origin
        arrangement = self._origin.steps.arrangement
        if not set(lengths := lengths_of(arrangement.model)) <= set(self.axes):
            raise InputError(
                f'"{self._request.tensor}" has shape {self.y.shape}, so it has no place '
                "for the source's alpha or mask"
            )
        x = self._origin.steps.stacked(x, "b" + lengths)
        for number, axis in enumerate(lengths, 1):
            size = self.y.shape[self.axes.index(axis)]
            x = geometry.resampled(x, number, size, self.grids[axis], is_smooth=is_smooth)
        return in_order(x, "b" + lengths, self.axes)

    def _restore_nan(self) -> None:
        """Where NaN marks a source's missing pixels, it marks them in the result too."""
        origin = self._origin
        if (
            origin
            and origin.steps.is_nan_missing
            and kind(self.y.dtype) == "f"
            and self.grids
            and "c" not in origin.steps.arrangement.planes
        ):
            missing = self._from_source(self._missing_pixels(), is_smooth=False)
            self.y = where(missing, constant_like(self.y, np.nan), self.y)

    def _append_alpha(self, alpha: Value | None) -> None:
        if alpha is not None:
            axes = self.axes if "c" in self.axes else self.axes + "c"
            parts = (
                in_order(x, self.axes, axes) for x in (self.y, compose.cast(alpha, self.y.dtype))
            )
            self.y, self.axes = compose.concat(list(parts), axes.index("c")), axes

    def _unstack_planes(self) -> None:
        """Gives the planes their own axes again. Planes of channels may become the batch."""
        origin = self._origin
        if not (origin and (planes := origin.steps.arrangement.planes)):
            return
        if origin.steps.arrangement.is_by_position:
            self.axes = self.axes.replace("b", planes)
            return
        axes = origin.steps.arrangement.axes
        sizes = [origin.cells.shape[axes.index(axis)] for axis in planes]
        if "c" in planes:
            sizes[planes.index("c")] = -1
        self.y = compose.reshape(self.y, [*sizes, *self.y.shape[1:]])
        self.axes = (
            self.axes and (planes.replace("c", "b") if "c" in self.axes else planes) + self.axes[1:]
        )

    def _keep_window(self, window: Window) -> None:
        for axis, start, stop in window:
            if self._origin is None or axis not in self.axes:
                known = f"axes {self.axes} and " * bool(self.axes)
                raise InputError(
                    f'--window cuts axis {axis}, but "{self._request.tensor}" has '
                    f"{known}shape {self.y.shape}"
                )
            size = current(self.y.shape[self.axes.index(axis)])
            if (grid := self.grids.get(axis, Grid())) is None:
                fed = self._origin.steps.arrangement.axes.index(axis)
                grid = geometry.spanning(current(self._origin.cells.shape[fed]), size)
            cells = geometry.cells_under(grid, start, stop, size, axis)
            self.y = compose.sliced(self.y, {self.axes.index(axis): slice(cells.start, cells.stop)})
            self.grids[axis] = grid._replace(start=grid.start + cells.start * grid.step)

    def _restore_letters(self) -> None:
        letters = dict(self._traits.restored)
        self.axes = "".join(letters.get(axis, axis) for axis in self.axes)
        self.grids = {letters.get(axis, axis): grid for axis, grid in self.grids.items()}

    def _arrange(self) -> None:
        """Puts the axes in the order of the destination's format, or else forgets them."""
        request, traits, shape = self._request, self._traits, tuple(map(current, self.y.shape))
        arrange = SUFFIXES[request.suffix].arrange if request.suffix else None
        if request.is_image and not (traits.is_named and {"y", "x"} <= set(self.axes)):
            self.axes = next(iter(picture_layouts(shape, shape)), self.axes)
        self._restore_letters()
        sizes = dict(zip(self.axes, shape, strict=False))
        is_picture = (
            {"y", "x"} <= set(sizes)
            and sizes.get("c", 1) <= 4
            and prod(shape) == sizes.get("c", 1) * sizes["y"] * sizes["x"]
        )
        if arrange is None or (request.takes_any_shape and not is_picture):
            self.axes = ""
            return
        if not self.axes:
            wanted = (
                "an image is one picture of at most 4 channels"
                if request.is_image
                else "its axes are not known"
            )
            raise InputError(
                f'"{request.tensor}" is {self.y.spec}, but {wanted}. Write it to a .npy file.'
            )
        if sizes.get("b") == 1:
            del sizes["b"]
        sizes = {x: 1 for x in traits.single_axes if x not in sizes} | sizes
        try:
            wanted = arrange(replace(traits.metadata, axes="".join(sizes)), tuple(sizes.values()))
        except InputError as error:
            raise InputError(
                f'"{request.tensor}" cannot go in a {request.suffix} file: {error}'
            ) from None
        self.y, self.axes = in_order(self.y, self.axes, wanted), wanted
