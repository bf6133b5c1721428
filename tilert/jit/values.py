"""The numbers, vectors and pointers of generated code. An operation on one emits IR.

A "raw" value is llvmlite's own, which these classes wrap.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tilert.dtypes import BOOL, INT64, UINT8, DType, is_half

if TYPE_CHECKING:
    from tilert.jit.ir_builder import IrBuilder

Operand: TypeAlias = "Number | float"
"""A value of generated code, or a Python number that becomes a constant."""
Mask: TypeAlias = "Number | int | None"
"""The lanes that a load or store touches.

A vector of conditions selects its true lanes, an integer n the first n, and None all.
"""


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
    """The LLVM type of a vector of `dtype`, or of a scalar if `lanes` is 0. A half is an i16."""
    if dtype.kind == "f" and not is_half(dtype):
        element = {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


def suffix(dtype: DType, lanes: int) -> str:
    """A type as the name of an intrinsic spells it: "v8f32" for 8 lanes of float32."""
    letter = "f" if dtype.kind == "f" and not is_half(dtype) else "i"
    element = f"{letter}{1 if dtype == BOOL else 8 * dtype.itemsize}"
    return f"v{lanes}{element}" if lanes else element


class Number:
    """A scalar of generated code if `lanes` is 0, and else a vector.

    A Python number or a scalar that meets a vector is copied to every lane. Comparisons with NaN
    are false, except for `differs`. Integers wrap around. A float16 or a bfloat16 can only be
    moved, chosen and converted.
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
        """Divides as unsigned integers, as `%` does, so neither side may be negative."""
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
        """Whether 0 <= self < extent. Read as unsigned, a negative number is too large."""
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        return self.bits_as(unsigned) < extent.bits_as(unsigned)

    def all(self) -> "Number":
        """Whether this condition holds in every lane."""
        name = f"llvm.vector.reduce.and.{suffix(BOOL, self.lanes)}"
        return Number(self.k, self.k.intrinsic(name, ir_type(BOOL), self.raw), BOOL)

    def choose(self, yes: Operand, no: Operand) -> "Number":
        """Selects `yes` in the lanes where this condition holds, and `no` in the others."""
        a, b = yes._match(no) if isinstance(yes, Number) else self.k.lift(no)._match(yes)[::-1]
        a, b = a.splat(self.lanes), b.splat(self.lanes)
        return Number(self.k, self.k.ir.select(self.raw, a.raw, b.raw), a.dtype, a.lanes)

    def at_least(self, bound: Operand) -> "Number":
        """The maximum of the two, in the form that is one instruction on x86.

        A NaN in `self` stays, and a NaN in `bound` is ignored.
        """
        return (self < bound).choose(self.like(bound), self)

    def at_most(self, bound: Operand) -> "Number":
        """The minimum of the two. It treats NaN as `at_least` does."""
        return (self > bound).choose(self.like(bound), self)

    def fma(self, factor: Operand, addend: Operand) -> "Number":
        """`self * factor + addend`, rounded once if the CPU fuses the two, and else twice."""
        if not self.k.isa.has_fma:
            return self * factor + addend
        a, b = self._match(factor)
        a, c = a._match(addend)
        return a.intrinsic("fma", b.splat(a.lanes), c)

    def intrinsic(self, name: str, *others: "Number") -> "Number":
        """Calls one of LLVM's intrinsics whose arguments and result all have this type."""
        full_name = f"llvm.{name}.{suffix(self.dtype, self.lanes)}"
        raw = self.k.intrinsic(full_name, self.raw.type, self.raw, *(x.raw for x in others))
        return Number(self.k, raw, self.dtype, self.lanes)

    def to(self, dtype: DType) -> "Number":
        """Converts to `dtype` as NumPy does. A float too large for an integer gives any value."""
        emit, target, kinds = self.k.ir, ir_type(dtype, self.lanes), self.dtype.kind + dtype.kind
        wider = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if dtype == self.dtype:
            return self
        if is_half(dtype) or is_half(self.dtype):
            from tilert.jit import halves  # which is written in terms of this class

            return halves.converted(self, dtype)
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
        """Reads the same bits as another type. A vector gets as many lanes as they fill."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Number(self.k, self.k.ir.bitcast(self.raw, ir_type(dtype, lanes)), dtype, lanes)

    def splat(self, lanes: int) -> "Number":
        """Copies a scalar into every lane of a vector. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        blank = ir.Constant(ir_type(self.dtype, 1), None)
        single = Number(self.k, self.k.ir.insert_element(blank, self.raw, i32(0)), self.dtype, 1)
        return single.shuffled([0] * lanes)

    def shuffled(self, picks: list[int], other: "Number | None" = None) -> "Number":
        """A vector of the lanes that `picks` numbers. The lanes of `other` follow this one's."""
        mask = ir.Constant(ir.VectorType(ir.IntType(32), len(picks)), picks)
        raw = self.k.ir.shuffle_vector(self.raw, (other or self).raw, mask)
        return Number(self.k, raw, self.dtype, len(picks))

    def lane(self, index: int) -> "Number":
        return Number(self.k, self.k.ir.extract_element(self.raw, i32(index)), self.dtype)

    def like(self, other: Operand) -> "Number":
        """Turns a Python number into a constant of this type, and leaves a Number as it is."""
        if isinstance(other, Number):
            return other
        return self.k.constant(other, self.dtype, self.lanes)

    def _match(self, other: Operand) -> tuple["Number", "Number"]:
        """Both operands of an operation, with one type and one number of lanes."""
        other = self.like(other)
        assert other.dtype == self.dtype, f"{self.dtype} meets {other.dtype}"
        return self.splat(other.lanes), other.splat(self.lanes)

    def _binary(self, other: Operand, for_floats: str, for_integers: str) -> "Number":
        assert not is_half(self.dtype), "a half must be widened first"
        a, b = self._match(other)
        emit = getattr(self.k.ir, for_floats if self.dtype.kind == "f" else for_integers)
        return Number(self.k, emit(a.raw, b.raw), a.dtype, a.lanes)

    def _compare(self, relation: str, other: Operand) -> "Number":
        assert not is_half(self.dtype), "a half must be widened first"
        a, b = self._match(other)
        names = {"f": "fcmp_ordered", "i": "icmp_signed"}
        emit = getattr(self.k.ir, names.get(self.dtype.kind, "icmp_unsigned"))
        return Number(self.k, emit(relation, a.raw, b.raw), BOOL, a.lanes)


class Pointer:
    """The address of an element in generated code. Offsets count elements, as in C."""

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
        """The same address, as a pointer to another type."""
        return Pointer(self.k, self.raw, dtype)

    def address(self) -> Number:
        """This address as an int64, to store in a table from which `follow` reads it back.

        Generated code never casts an integer to a pointer.
        """
        return Number(self.k, self.k.ir.ptrtoint(self.raw, ir_type(INT64)), INT64)

    def follow(self, offset: "Number | int" = 0, dtype: DType = INT64) -> "Pointer":
        """Loads the pointer to `dtype` that is stored `offset` entries into this table."""
        return Pointer(
            self.k, self.k.ir.load((self + offset).raw, typ=ir.PointerType(), align=8), dtype
        )

    def load(self, lanes: int = 0, mask: Mask = None, fill: float = 0) -> Number:
        """Loads a scalar or a vector. Lanes outside `mask` are not read, and get `fill`."""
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
        """Stores a scalar or a vector. Lanes outside `mask` are not written."""
        assert value.dtype == self.dtype, f"{value.dtype} stored as {self.dtype}"
        raw, align = value.to(self._stored).raw, self._stored.itemsize
        if mask is None:
            self.k.ir.store(raw, self.raw, align=align)
        elif isinstance(mask, int):
            # A fixed number of lanes needs no mask: LLVM stores a short vector in plain pieces.
            self.store(value.shuffled([*range(mask)]))
        else:
            name = f"llvm.masked.store.{suffix(self._stored, value.lanes)}.p0"
            self.k.intrinsic(name, ir.VoidType(), raw, self.raw, i32(align), mask.raw)

    def stream(self, value: Number) -> None:
        """Stores a vector past the caches, at a multiple of its size. See `IrBuilder.fence`."""
        store = self.k.ir.store(value.raw, self.raw, align=value.lanes * value.dtype.itemsize)
        store.set_metadata("nontemporal", self.k.ir.module.add_metadata([i32(1)]))

    def prefetch(self, level: int = 1) -> None:
        """Asks for this address to be fetched into a level of cache. A wrong one is harmless."""
        arguments = self.raw, i32(0), i32(4 - level), i32(1)
        self.k.intrinsic("llvm.prefetch.p0", ir.VoidType(), *arguments)

    def acquire(self) -> Number:
        """An atomic load, which sees all that was written before the matching release."""
        raw = self.k.ir.load_atomic(
            self.raw, "acquire", self.dtype.itemsize, typ=ir_type(self.dtype)
        )
        return Number(self.k, raw, self.dtype)

    def release(self, value: int) -> None:
        """An atomic store, which publishes all earlier writes to the matching `acquire`."""
        self.k.ir.atomic_rmw("xchg", self.raw, self.k.constant(value, self.dtype).raw, "release")

    def fetch_add(self, amount: int) -> Number:
        """Adds `amount` atomically, and returns the value from before."""
        raw = self.k.ir.atomic_rmw("add", self.raw, self.k.lift(amount).raw, "acq_rel")
        return Number(self.k, raw, self.dtype)

    def swap_if(self, expected: Number, new: Number) -> Number:
        """An atomic compare-and-swap. Returns whether it found `expected` and stored `new`."""
        pair = self.k.ir.cmpxchg(self.raw, expected.raw, new.raw, "acq_rel", "acquire")
        return Number(self.k, self.k.ir.extract_value(pair, 1), BOOL)
