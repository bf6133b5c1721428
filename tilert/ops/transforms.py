"""Operators for Fourier transforms and determinants, which both compute in float64."""

from dataclasses import dataclass
from math import log2
from typing import ClassVar

import numpy as np

from tilert.dtypes import FLOAT64
from tilert.ops.base import WHOLE, Op, TensorSpec, common_type, replace_at, require
from tilert.ops.footprint import Footprint
from tilert.region import Array, Shape, Tile


@dataclass(frozen=True)
class Fourier(Op):
    """The discrete transform along `axis`, which is first cut or padded with zeros to `length`.

    The last axis holds the real part and, if it has size 2, the imaginary one.
    """

    foldable: ClassVar[bool] = False

    axis: int
    length: int
    inverse: bool = False
    one_sided: bool = False
    """Whether the signal is real, and only the first length // 2 + 1 frequencies are stored."""

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(self.axis < x.rank - 1, f"it cannot transform axis {self.axis}")
        require(x.shape[-1] in (1, 2), "its last axis must hold one real number or one complex one")
        require(self.length > 0, f"its length must be positive, not {self.length}")
        halves = self.one_sided and not self.inverse
        require(not halves or x.shape[-1] == 1, "only a real signal has a one-sided spectrum")
        shape = replace_at(x.shape[:-1], self.axis, self.length // 2 + 1 if halves else self.length)
        parts = 1 if self.one_sided and self.inverse else 2
        return TensorSpec((*shape, parts), common_type("f", x))

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank, {self.axis: None, x.rank - 1: None}),)

    def grain(self, out: TensorSpec, x: TensorSpec) -> Shape:
        return (*replace_at((1,) * (out.rank - 1), self.axis, WHOLE), WHOLE)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        # An FFT takes 5 log2(n) operations for each complex number, which is two elements.
        return 2.5 * log2(self.length)

    def temporaries(self, out: TensorSpec, x: TensorSpec) -> int:
        return 3 * super().temporaries(out, x)

    def machine_dependence(self, *_: TensorSpec) -> str:
        return "NumPy computes its Fourier transform"

    def compute(self, out: Tile, x: Tile) -> None:
        parts = np.moveaxis(x.data, self.axis, -2)[..., : self.length, :]
        signal = np.zeros((*parts.shape[:-2], self.length, 2), FLOAT64)
        signal[..., : parts.shape[-2], : parts.shape[-1]] = parts
        numbers = signal.view(np.complex128)[..., 0]
        result: Array
        if not self.one_sided:
            result = np.fft.ifft(numbers) if self.inverse else np.fft.fft(numbers)
        elif self.inverse:
            result = np.fft.irfft(numbers[..., : self.length // 2 + 1], self.length)
        else:
            result = np.fft.rfft(numbers.real)
        out.data[...] = np.moveaxis(result[..., None].view(FLOAT64), -2, self.axis)


@dataclass(frozen=True)
class Determinant(Op):
    """The determinant of each matrix on the last two axes."""

    foldable: ClassVar[bool] = False

    def infer(self, x: TensorSpec) -> TensorSpec:
        require(x.rank >= 2 and x.shape[-1] == x.shape[-2], "it takes square matrices")
        return TensorSpec(x.shape[:-2], common_type("f", x))

    def footprint(self, out: TensorSpec, x: TensorSpec) -> tuple[Footprint]:
        return (Footprint.aligned(x.rank, {x.rank - 2: None, x.rank - 1: None}),)

    def flops(self, out: TensorSpec, x: TensorSpec) -> float:
        return 2 * x.shape[-1] ** 3 / 3

    def machine_dependence(self, *_: TensorSpec) -> str:
        return "LAPACK computes its determinant"

    def compute(self, out: Tile, x: Tile) -> None:
        out.data[...] = np.linalg.det(x.data.astype(FLOAT64))
