"""Numbers, vectors and pointers of generated code. Using one emits an instruction."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilert.dtypes import BOOL, INT64, UINT8, DType

if TYPE_CHECKING:
    from tilert.jit.ir_builder import IrBuilder

Operand: TypeAlias = "Number | float"
Mask: TypeAlias = "Number | int | None"
"""The lanes to use: those of a vector of conditions, the first so many, or all."""


class _LazyIr:
    """Stands for the module `llvmlite.ir`, and imports it when a kernel is first generated.

    Generators can therefore be imported where llvmlite is missing, and workers that only use NumPy
    never load it.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module("llvmlite.ir"), name)


ir = _LazyIr()


def i32(value: int) -> Any:
    """A raw int32 constant, as LLVM's intrinsics take for their options."""
    return ir.Constant(ir.IntType(32), value)


def ir_type(dtype: DType, lanes: int = 0) -> Any:
    if dtype.kind == "f":
        element = {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def suffix(dtype: DType, lanes: int) -> str:
    """How an intrinsic's name spells a type."""
    element = f"{'f' if dtype.kind == 'f' else 'i'}{1 if dtype == BOOL else 8 * dtype.itemsize}"
    return f"v{lanes}{element}" if lanes else element


class Number:
    """A scalar, or a vector if it has `lanes`. Python numbers and scalars stretch to match.

    Comparisons with NaN are false, but for `differs`. Integers wrap around.
    """

    def __init__(self, k: "IrBuilder", raw: Any, dtype: DType, lanes: int = 0) -> None:
        self.k, self.raw, self.dtype, self.lanes = k, raw, dtype, lanes

    def __add__(self, other: Operand) -> "Number":
        return self._binary(other, "fadd", "add")

    __radd__ = __add__

    def __sub__(self, other: Operand) -> "Number":
        return self._binary(other, "fsub", "sub")

    def __rsub__(self, other: float) -> "Number":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Number":
        return self._binary(other, "fmul", "mul")

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> "Number":
        return self._binary(other, "fdiv", "")

    def __rtruediv__(self, other: float) -> "Number":
        return self.like(other) / self

    def __floordiv__(self, other: Operand) -> "Number":
        """Of integers that are not negative, like `%`."""
        return self._binary(other, "", "udiv")

    def __mod__(self, other: Operand) -> "Number":
        return self._binary(other, "", "urem")

    def __and__(self, other: Operand) -> "Number":
        return self._binary(other, "", "and_")

    def __or__(self, other: Operand) -> "Number":
        return self._binary(other, "", "or_")

    def __xor__(self, other: Operand) -> "Number":
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> "Number":
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> "Number":
        return self._binary(other, "", "ashr" if self.dtype.kind == "i" else "lshr")

    def __invert__(self) -> "Number":
        return self ^ -1

    def __neg__(self) -> "Number":
        if self.dtype.kind != "f":
            return 0 - self
        return Number(self.k, self.k.ir.fneg(self.raw), self.dtype, self.lanes)

    def __lt__(self, other: Operand) -> "Number":
        return self._compare("<", other)

    def __le__(self, other: Operand) -> "Number":
        return self._compare("<=", other)

    def __gt__(self, other: Operand) -> "Number":
        return self._compare(">", other)

    def __ge__(self, other: Operand) -> "Number":
        return self._compare(">=", other)

    def equals(self, other: Operand) -> "Number":
        return self._compare("==", other)

    def differs(self, other: Operand) -> "Number":
        return ~self.equals(other)

    def within(self, extent: "Number") -> "Number":
        """0 <= self < extent, in one comparison."""
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        return self.bits_as(unsigned) < extent.bits_as(unsigned)

    def choose(self, yes: Operand, no: Operand) -> "Number":
        """`yes` where this condition holds."""
        a, b = yes._match(no) if isinstance(yes, Number) else self.k.lift(no)._match(yes)[::-1]
        a, b = a.splat(self.lanes), b.splat(self.lanes)
        return Number(self.k, self.k.ir.select(self.raw, a.raw, b.raw), a.dtype, a.lanes)

    def at_least(self, bound: Operand) -> "Number":
        """A NaN here stays; one in `bound` is ignored. That is one instruction on x86."""
        return (self < bound).choose(self.like(bound), self)

    def at_most(self, bound: Operand) -> "Number":
        return (self > bound).choose(self.like(bound), self)

    def fma(self, factor: Operand, addend: Operand) -> "Number":
        """Rounded once where the CPU can, and twice elsewhere."""
        if not self.k.isa.has_fma:
            return self * factor + addend
        a, b = self._match(factor)
        a, c = a._match(addend)
        return a.intrinsic("fma", b.splat(a.lanes), c)

    def intrinsic(self, name: str, *others: "Number") -> "Number":
        """One of LLVM's functions whose arguments and result all have this type."""
        full_name = f"llvm.{name}.{suffix(self.dtype, self.lanes)}"
        raw = self.k.intrinsic(full_name, self.raw.type, self.raw, *(x.raw for x in others))
        return Number(self.k, raw, self.dtype, self.lanes)

    def to(self, dtype: DType) -> "Number":
        """As NumPy converts. A float too large for an integer gives some value, not a fault."""
        emit, target, kinds = self.k.ir, ir_type(dtype, self.lanes), self.dtype.kind + dtype.kind
        wider = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.differs(0)
        if kinds == "ff":
            raw = (emit.fpext if wider else emit.fptrunc)(self.raw, target)
        elif kinds[1] == "f":
            raw = (emit.sitofp if kinds[0] == "i" else emit.uitofp)(self.raw, target)
        elif kinds[0] == "f":
            via = np.dtype(np.int32) if dtype.itemsize < 4 else dtype
            convert = emit.fptosi if via.kind == "i" else emit.fptoui
            whole = self.k.freeze(convert(self.raw, ir_type(via, self.lanes)))
            return Number(self.k, whole, via, self.lanes).to(dtype)
        elif wider:
            raw = (emit.sext if kinds[0] == "i" else emit.zext)(self.raw, target)
        else:
            raw = emit.trunc(self.raw, target)
        return Number(self.k, raw, dtype, self.lanes)

    def bits_as(self, dtype: DType) -> "Number":
        raw = self.k.ir.bitcast(self.raw, ir_type(dtype, self.lanes))
        return Number(self.k, raw, dtype, self.lanes)

    def splat(self, lanes: int) -> "Number":
        """A scalar in every lane. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        blank = ir.Constant(ir_type(self.dtype, 1), None)
        single = Number(self.k, self.k.ir.insert_element(blank, self.raw, i32(0)), self.dtype, 1)
        return single.shuffled([0] * lanes)

    def shuffled(self, picks: list[int], other: "Number | None" = None) -> "Number":
        """Lanes by number, counting on into `other`."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks)
        raw = self.k.ir.shuffle_vector(self.raw, (other or self).raw, mask)
        return Number(self.k, raw, self.dtype, len(picks))

    def lane(self, index: int) -> "Number":
        return Number(self.k, self.k.ir.extract_element(self.raw, i32(index)), self.dtype)

    def like(self, other: Operand) -> "Number":
        """`other`, with this type if it is a Python number."""
        if isinstance(other, Number):
            return other
        return self.k.constant(other, self.dtype, self.lanes)

    def _match(self, other: Operand) -> tuple["Number", "Number"]:
        other = self.like(other)
        assert other.dtype == self.dtype, f"{self.dtype} meets {other.dtype}"
        return self.splat(other.lanes), other.splat(self.lanes)

    def _binary(self, other: Operand, for_floats: str, for_integers: str) -> "Number":
        a, b = self._match(other)
        emit = getattr(self.k.ir, for_floats if self.dtype.kind == "f" else for_integers)
        return Number(self.k, emit(a.raw, b.raw), a.dtype, a.lanes)

    def _compare(self, relation: str, other: Operand) -> "Number":
        a, b = self._match(other)
        names = {"f": "fcmp_ordered", "i": "icmp_signed"}
        emit = getattr(self.k.ir, names.get(self.dtype.kind, "icmp_unsigned"))
        return Number(self.k, emit(relation, a.raw, b.raw), BOOL, a.lanes)


class Pointer:
    """The address of an element. Adding to it counts elements."""

    def __init__(self, k: "IrBuilder", raw: Any, dtype: DType) -> None:
        self.k, self.raw, self.dtype = k, raw, dtype
        self._stored = UINT8 if dtype == BOOL else dtype

    def __add__(self, offset: "Number | int") -> "Pointer":
        index = [self.k.lift(offset).raw]
        raw = self.k.ir.gep(self.raw, index, source_etype=ir_type(self._stored))
        return Pointer(self.k, raw, self.dtype)

    def __getitem__(self, offset: "Number | int") -> Number:
        return (self + offset).load()

    def __setitem__(self, offset: "Number | int", value: Operand) -> None:
        number = value if isinstance(value, Number) else self.k.constant(value, self.dtype)
        (self + offset).store(number)

    def of(self, dtype: DType) -> "Pointer":
        return Pointer(self.k, self.raw, dtype)

    def address(self) -> Number:
        """For a table in memory. `follow` reads it back; no integer is ever cast to a pointer."""
        return Number(self.k, self.k.ir.ptrtoint(self.raw, ir_type(INT64)), INT64)

    def follow(self, offset: "Number | int" = 0, dtype: DType = INT64) -> "Pointer":
        """The pointer that is stored in a table of int64."""
        return Pointer(
            self.k, self.k.ir.load((self + offset).raw, typ=ir.PointerType(), align=8), dtype
        )

    def load(self, lanes: int = 0, mask: Mask = None, fill: float = 0) -> Number:
        """Lanes outside `mask` are not read, and get `fill`."""
        stored, align = self._stored, self._stored.itemsize
        if isinstance(mask, int):
            mask = self.k.constant([lane < mask for lane in range(lanes)], BOOL, lanes)
        if mask is None:
            raw = self.k.ir.load(self.raw, typ=ir_type(stored, lanes), align=align)
        else:
            name = f"llvm.masked.load.{suffix(stored, lanes)}.p0"
            rest = self.k.constant(fill, stored, lanes)
            raw = self.k.intrinsic(name, rest.raw.type, self.raw, i32(align), mask.raw, rest.raw)
        return Number(self.k, raw, stored, lanes).to(self.dtype)

    def store(self, value: Number, mask: Mask = None) -> None:
        assert value.dtype == self.dtype, f"{value.dtype} stored as {self.dtype}"
        raw, align = value.to(self._stored).raw, self._stored.itemsize
        if mask is None:
            self.k.ir.store(raw, self.raw, align=align)
        elif isinstance(mask, int):  # LLVM stores a short vector in plain pieces
            self.store(value.shuffled([*range(mask)]))
        else:
            name = f"llvm.masked.store.{suffix(self._stored, value.lanes)}.p0"
            self.k.intrinsic(name, ir.VoidType(), raw, self.raw, i32(align), mask.raw)

    def prefetch(self, level: int = 1) -> None:
        """Into that level of cache. Any address is safe."""
        arguments = self.raw, i32(0), i32(4 - level), i32(1)
        self.k.intrinsic("llvm.prefetch.p0", ir.VoidType(), *arguments)

    def acquire(self) -> Number:
        """An atomic load, which sees all that was written before the matching release."""
        raw = self.k.ir.load_atomic(
            self.raw, "acquire", self.dtype.itemsize, typ=ir_type(self.dtype)
        )
        return Number(self.k, raw, self.dtype)

    def release(self, value: int) -> None:
        self.k.ir.atomic_rmw("xchg", self.raw, self.k.constant(value, self.dtype).raw, "release")

    def fetch_add(self, amount: int) -> Number:
        raw = self.k.ir.atomic_rmw("add", self.raw, self.k.lift(amount).raw, "acq_rel")
        return Number(self.k, raw, self.dtype)

    def swap_if(self, expected: Number, new: Number) -> Number:
        """Compare and swap. Whether it happened."""
        pair = self.k.ir.cmpxchg(self.raw, expected.raw, new.raw, "acq_rel", "acquire")
        return Number(self.k, self.k.ir.extract_value(pair, 1), BOOL)
