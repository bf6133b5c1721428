"""The multiply-add instructions that contractions are made of, for floats and for integers.

An integer instruction adds a few neighbouring products to each 32-bit lane. With 4 terms, lane n
gains x[0] * w[4n] + x[1] * w[4n + 1] + x[2] * w[4n + 2] + x[3] * w[4n + 3]. Each has a definition
in portable IR too, which runs in its place for an instruction set that names no architecture.
"""

from functools import reduce
from operator import add
from typing import NamedTuple

from tilert.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType
from tilert.jit.isa import BASELINE, Isa
from tilert.jit.values import Number, Pointer, ir_type

SEVEN_BITS = 128
"""Weights that span at most this many steps can never make `pmaddubsw` saturate."""


class Dot(NamedTuple):
    """A multiply-add instruction, with the types of its operands."""

    instruction: str
    terms: int
    """How many products it adds to each lane."""
    cells: DType
    """The type in which it reads the input."""
    weights: DType
    """The type in which the weights are stored."""
    spare_registers: int = 0
    """The registers that it needs for constants and partial results."""
    speedup: float = 1
    """Its products in the time of one float32 product."""

    @classmethod
    def best(cls, isa: Isa, cells: DType, *, seven_bits: bool = False) -> "Dot":
        """The quickest exact instruction for inputs of type `cells`, which is int8 or uint8.

        Where it reads int16, the caller must widen the input first.
        """
        other = INT8 if cells == UINT8 else UINT8
        if isa.dot == "vpdpbusd":
            return cls(isa.dot, 4, cells, other, speedup=4)
        if isa.dot == "sdot":
            return cls(isa.dot, 4, cells, cells, speedup=4)
        if isa.dot == "pmaddubsw" and seven_bits:
            return cls(isa.dot, 4, cells, other, spare_registers=2, speedup=4 / 3)
        if isa.dot == "smlal":
            return cls(isa.dot, 1, INT16, INT8)
        return cls("pmaddwd", 2, INT16, INT8, spare_registers=1)

    @property
    def sum_type(self) -> DType:
        return FLOAT32 if self.cells == FLOAT32 else INT32

    @property
    def weight_range(self) -> tuple[int, int]:
        """The lowest and the highest integer weight with which it is exact."""
        span = SEVEN_BITS if self.instruction == "pmaddubsw" else 255
        lowest = 0 if self.weights == UINT8 else -((span + 1) // 2)
        return lowest, lowest + span

    def load_cells(self, source: Pointer, lanes: int) -> Number:
        """Loads `terms` cells of the input, and repeats them for each of `lanes` lanes."""
        if self.terms == 1:
            return source.load().splat(lanes)
        return source.of(INT32).load().splat(lanes).bits_as(self.cells)

    def load_weights(self, source: Pointer, lanes: int) -> Number:
        """Loads `terms` weights for each of `lanes` lanes."""
        weights = source.load(lanes * self.terms)
        return weights.to(INT16) if self.cells == INT16 else weights

    def apply(self, total: Number, cells: Number, weights: Number) -> Number:
        """`total`, with the products of `cells` and `weights` added.

        With `pmaddubsw`, the total may be two int16 in each lane, where the caller knows that those
        cannot overflow. That saves a third of the instructions.
        """
        if self.cells == FLOAT32:
            return cells.fma(weights, total)
        k, bits = total.k, 8 * total.dtype.itemsize * total.lanes
        if self.instruction == "smlal" or k.isa == BASELINE:
            return self._defined(total, cells, weights)
        if not k.isa.architecture:  # Inlined, this would take many times as long to compile.
            return k.outlined(
                f"{self.instruction}.{total.dtype}", self._defined, total, cells, weights
            )
        if self.instruction == "sdot":
            name = f"aarch64.neon.{'s' if self.cells == INT8 else 'u'}dot.v4i32.v16i8"
            return _call(name, INT32, total, cells, weights)
        if self.instruction == "pmaddwd":
            return total + _pmaddwd(cells, weights)
        operands = (weights, cells) if self.weights == UINT8 else (cells, weights)  # unsigned first
        if self.instruction == "vpdpbusd":
            words = (x.bits_as(INT32) for x in operands)
            return _call(f"x86.avx512.vpdpbusd.{bits}", INT32, total, *words)
        name = "x86.avx512.pmaddubs.w.512" if bits == 512 else "x86.avx2.pmadd.ub.sw"
        pairs = _call(name, INT16, *operands)
        return total + (pairs if total.dtype == INT16 else self.widened(pairs))

    def widened(self, total: Number) -> Number:
        """A total with one int32 in each lane."""
        if total.dtype != INT16:
            return total
        if not total.k.isa.architecture:
            return _neighbours_summed(total.to(INT32), 2)
        return _pmaddwd(total, total.like(1))

    def _defined(self, total: Number, cells: Number, weights: Number) -> Number:
        """The instruction in portable IR. LLVM finds `smlal`, and SSE's `pmaddwd`, in this form."""
        products = cells.to(INT32) * weights.to(INT32)
        if self.instruction == "pmaddubsw":
            products = _neighbours_summed(products, 2).at_least(-(2**15)).at_most(2**15 - 1)
        return total + _neighbours_summed(products, products.lanes // total.lanes).to(total.dtype)


FMA = Dot("fma", 1, FLOAT32, FLOAT32)


def _call(name: str, dtype: DType, first: Number, *others: Number) -> Number:
    """Calls an intrinsic whose result is as wide as its first operand."""
    lanes, k = first.lanes * first.dtype.itemsize // dtype.itemsize, first.k
    raw = k.pure_intrinsic(
        f"llvm.{name}", ir_type(dtype, lanes), first.raw, *(x.raw for x in others)
    )
    return Number(k, raw, dtype, lanes)


def _pmaddwd(a: Number, b: Number) -> Number:
    return _call("x86.avx512.pmaddw.d.512" if a.lanes == 32 else "x86.avx2.pmadd.wd", INT32, a, b)


def _neighbours_summed(x: Number, count: int) -> Number:
    return reduce(add, (x.shuffled([*range(n, x.lanes, count)]) for n in range(count)))
