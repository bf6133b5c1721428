"""The numbers, vectors and pointers of generated code. An operation on one emits IR.

They wrap the raw values of `ir_text.py`, which know nothing of signs or of what they point to.
"""

from functools import cache, reduce
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tilert.dtypes import BOOL, INT32, INT64, UINT8, DType, is_half
from tilert.jit.ir_text import POINTER, VOID, Raw

if TYPE_CHECKING:
    from tilert.jit.ir_builder import IrBuilder

Operand: TypeAlias = "Number | float"
"""A value of generated code, or a Python number that becomes a constant."""
Mask: TypeAlias = "Number | int | None"
"""The lanes that a load or store touches.

A vector of conditions selects its true lanes, an integer n the first n, and None all.
"""


def i32(value: int) -> Raw:
    """A raw int32 constant, as LLVM's intrinsics take for their options."""
    return Raw("i32", str(value))


@cache
def ir_type(dtype: DType, lanes: int = 0) -> str:
    """The LLVM type of a vector of `dtype`, or of a scalar if `lanes` is 0. A half is an i16."""
    if dtype.kind == "f" and not is_half(dtype):
        element = {4: "float", 8: "double"}[dtype.itemsize]
    else:
        element = f"i{1 if dtype == BOOL else 8 * dtype.itemsize}"
    return f"<{lanes} x {element}>" if lanes else element


@cache
def suffix(dtype: DType, lanes: int) -> str:
    """A type as the name of an intrinsic spells it: "v8f32" for 8 lanes of float32."""
    letter = "f" if dtype.kind == "f" and not is_half(dtype) else "i"
    element = f"{letter}{1 if dtype == BOOL else 8 * dtype.itemsize}"
    return f"v{lanes}{element}" if lanes else element


def truncation_type(dtype: DType) -> DType:
    """The type that a float is truncated to on its way to an integer type, which then wraps it.

    NaN, or a float that fits neither type, becomes this one's least value. That is what x86-64
    does; other CPUs would saturate.
    """
    return INT32 if dtype.itemsize < 4 or dtype == INT32 else INT64


class Number:
    """A scalar of generated code if `lanes` is 0, and else a vector.

    A Python number or a scalar that meets a vector is copied to every lane. Comparisons with NaN
    are false, except for `differs`. Integers wrap around. A float16 or a bfloat16 can only be
    moved, chosen and converted.
    """

    def __init__(self, k: "IrBuilder", raw: Raw, dtype: DType, lanes: int = 0) -> None:
        self.k, self.raw, self.dtype, self.lanes = k, raw, dtype, lanes

    def __add__(self, other: Operand) -> "Number":
        total = self._binary(other, "fadd", "add")
        terms = [x.raw for x in (self, other) if isinstance(x, Number) and x.raw.name[0] == "%"]
        if total.raw.type == "i64" and len(terms) == 2:
            total.raw.terms = tuple(sorted(terms, key=lambda term: term.depth))
        return total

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
        return self._binary(other, "", "and")

    def __or__(self, other: Operand) -> "Number":
        return self._binary(other, "", "or")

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
        return self._derived(f"fneg {self.raw}", self.dtype, self.lanes)

    def __lt__(self, other: Operand) -> "Number":
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> "Number":
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> "Number":
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> "Number":
        return self._compare("ge", other)

    def equals(self, other: Operand) -> "Number":
        return self._compare("eq", other)

    def differs(self, other: Operand) -> "Number":
        return self._compare("ne", other)

    def within(self, extent: "Number") -> "Number":
        """Whether 0 <= self < extent. Read as unsigned, a negative number is too large."""
        unsigned = np.dtype(f"u{self.dtype.itemsize}")
        return self.bits_as(unsigned) < extent.bits_as(unsigned)

    def all(self) -> "Number":
        """Whether this condition holds in every lane."""
        name = f"llvm.vector.reduce.and.{suffix(BOOL, self.lanes)}"
        return Number(self.k, self.k.pure_intrinsic(name, ir_type(BOOL), self.raw), BOOL)

    def choose(self, yes: Operand, no: Operand) -> "Number":
        """Selects `yes` in the lanes where this condition holds, and `no` in the others."""
        a, b = yes._match(no) if isinstance(yes, Number) else self.k.lift(no)._match(yes)[::-1]
        a, b = a.splat(self.lanes), b.splat(self.lanes)
        return self._derived(f"select {self.raw}, {a.raw}, {b.raw}", a.dtype, a.lanes, a, b)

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
        raw = self.k.pure_intrinsic(full_name, self.raw.type, self.raw, *(x.raw for x in others))
        return Number(self.k, raw, self.dtype, self.lanes)

    def to(self, dtype: DType) -> "Number":
        """Converts to `dtype` as NumPy does on x86-64. See `truncation_type`."""
        if dtype == self.dtype:
            return self
        if is_half(dtype) or is_half(self.dtype):
            from tilert.jit import halves  # which is written in terms of this class

            return halves.converted(self, dtype)
        if dtype == BOOL:
            return self.differs(0)
        kinds = self.dtype.kind + dtype.kind
        wider = dtype.itemsize > self.dtype.itemsize or self.dtype == BOOL
        if kinds == "ff":
            return self._cast("fpext" if wider else "fptrunc", dtype, self.lanes)
        if kinds[1] == "f":
            return self._cast("sitofp" if kinds[0] == "i" else "uitofp", dtype, self.lanes)
        if kinds[0] == "f":
            return self._truncated(dtype).to(dtype)
        if wider:
            return self._cast("sext" if kinds[0] == "i" else "zext", dtype, self.lanes)
        return self._cast("trunc", dtype, self.lanes)

    def _truncated(self, dtype: DType) -> "Number":
        via, x = truncation_type(dtype), self
        limit = 2.0 ** (8 * via.itemsize - 1)
        if dtype == np.uint64:
            x = ((x >= limit) & (x < 2 * limit)).choose(x - 2 * limit, x)
        if via != INT32 or self.k.isa.architecture != "x86_64":
            x = (x.intrinsic("fabs") < limit).choose(x, -limit)
        # LLVM leaves an overflow undefined. `freeze` makes it keep what the instruction gives.
        whole = x._cast("fptosi", via, x.lanes)
        return whole._derived(f"freeze {whole.raw}", via, x.lanes)

    def bits_as(self, dtype: DType) -> "Number":
        """Reads the same bits as another type. A vector gets as many lanes as they fill."""
        return self._cast("bitcast", dtype, self.lanes * self.dtype.itemsize // dtype.itemsize)

    def splat(self, lanes: int) -> "Number":
        """Copies a scalar into every lane of a vector. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        blank = f"{ir_type(self.dtype, lanes)} poison"
        first = self._derived(f"insertelement {blank}, {self.raw}, i64 0", self.dtype, lanes)
        everywhere = f"shufflevector {first.raw}, {blank}, <{lanes} x i32> zeroinitializer"
        return first._derived(everywhere, self.dtype, lanes)

    def shuffled(self, picks: list[int], other: "Number | None" = None) -> "Number":
        """A vector of the lanes that `picks` numbers. The lanes of `other` follow this one's."""
        other, mask = other or self, ", ".join([f"i32 {pick}" for pick in picks])
        expression = f"shufflevector {self.raw}, {other.raw}, <{len(picks)} x i32> <{mask}>"
        return self._derived(expression, self.dtype, len(picks), other)

    def lane(self, index: int) -> "Number":
        return self._derived(f"extractelement {self.raw}, i64 {index}", self.dtype, 0)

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
        operation = for_floats if self.dtype.kind == "f" else for_integers
        expression = f"{operation} {a.raw}, {b.raw.name}"
        may_trap = operation in ("udiv", "urem") and (isinstance(other, Number) or not other)
        raw = self.k.ir.pure(a.raw.type, expression, a.raw, b.raw, may_trap=may_trap)
        return Number(self.k, raw, a.dtype, a.lanes)

    def _compare(self, relation: str, other: Operand) -> "Number":
        assert not is_half(self.dtype), "a half must be widened first"
        a, b = self._match(other)
        if self.dtype.kind == "f":
            test = "fcmp une" if relation == "ne" else f"fcmp o{relation}"
        elif relation in ("eq", "ne"):
            test = f"icmp {relation}"
        else:
            test = f"icmp {'s' if self.dtype.kind == 'i' else 'u'}{relation}"
        return a._derived(f"{test} {a.raw}, {b.raw.name}", BOOL, a.lanes, b)

    def _cast(self, operation: str, dtype: DType, lanes: int) -> "Number":
        if (target := ir_type(dtype, lanes)) == self.raw.type:
            return Number(self.k, self.raw, dtype, lanes)
        return self._derived(f"{operation} {self.raw} to {target}", dtype, lanes)

    def _derived(self, expression: str, dtype: DType, lanes: int, *others: "Number") -> "Number":
        """The value of an expression in this Number and `others`."""
        raw = self.k.ir.pure(ir_type(dtype, lanes), expression, self.raw, *[x.raw for x in others])
        return Number(self.k, raw, dtype, lanes)


class Pointer:
    """The address of an element in generated code. Offsets count elements, as in C."""

    def __init__(self, k: "IrBuilder", raw: Raw, dtype: DType) -> None:
        self.k, self.raw, self.dtype = k, raw, dtype
        self._stored = UINT8 if dtype == BOOL else dtype

    def __add__(self, offset: "Number | int") -> "Pointer":
        if not isinstance(offset, Number) and offset == 0:
            return self
        return Pointer(self.k, self._moved(self.raw, self.k.lift(offset).raw), self.dtype)

    def _moved(self, start: Raw, offset: Raw) -> Raw:
        """Adds a sum term by term, so that those which a loop does not change stay out of it."""
        if offset.terms:
            return reduce(self._moved, offset.terms, start)
        expression = f"getelementptr {ir_type(self._stored)}, {start}, {offset}"
        return self.k.ir.pure(POINTER, expression, start, offset)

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
        return Number(self.k, self.k.ir.pure("i64", f"ptrtoint {self.raw} to i64", self.raw), INT64)

    def follow(self, offset: "Number | int" = 0, dtype: DType = INT64) -> "Pointer":
        """Loads the pointer to `dtype` that is stored `offset` entries into this table."""
        raw = self.k.ir.value(POINTER, f"load {POINTER}, {(self + offset).raw}, align 8")
        return Pointer(self.k, raw, dtype)

    def load(self, lanes: int = 0, mask: Mask = None, fill: float = 0) -> Number:
        """Loads a scalar or a vector. Lanes outside `mask` are not read, and get `fill`."""
        stored, align = self._stored, self._stored.itemsize
        if isinstance(mask, int):
            mask = self.k.constant([lane < mask for lane in range(lanes)], BOOL, lanes)
        if mask is None:
            loaded = ir_type(stored, lanes)
            raw = self.k.ir.value(loaded, f"load {loaded}, {self.raw}, align {align}")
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
            self.k.ir.do(f"store {raw}, {self.raw}, align {align}")
        elif isinstance(mask, int):
            # A fixed number of lanes needs no mask: LLVM stores a short vector in plain pieces.
            self.store(value.shuffled([*range(mask)]))
        else:
            name = f"llvm.masked.store.{suffix(self._stored, value.lanes)}.p0"
            self.k.intrinsic(name, VOID, raw, self.raw, i32(align), mask.raw)

    def stream(self, value: Number) -> None:
        """Stores a vector past the caches, at a multiple of its size. See `IrBuilder.fence`."""
        align = value.lanes * value.dtype.itemsize
        self.k.ir.do(f"store {value.raw}, {self.raw}, align {align}, !nontemporal !{{i32 1}}")

    def prefetch(self, level: int = 1) -> None:
        """Asks for this address to be fetched into a level of cache. A wrong one is harmless."""
        arguments = self.raw, i32(0), i32(4 - level), i32(1)
        self.k.intrinsic("llvm.prefetch.p0", VOID, *arguments)

    def acquire(self) -> Number:
        """An atomic load, which sees all that was written before the matching release."""
        loaded, align = ir_type(self.dtype), self.dtype.itemsize
        raw = self.k.ir.value(loaded, f"load atomic {loaded}, {self.raw} acquire, align {align}")
        return Number(self.k, raw, self.dtype)

    def release(self, value: int) -> None:
        """An atomic store, which publishes all earlier writes to the matching `acquire`."""
        new = self.k.constant(value, self.dtype).raw
        self.k.ir.value(new.type, f"atomicrmw xchg {self.raw}, {new} release")

    def fetch_add(self, amount: int) -> Number:
        """Adds `amount` atomically, and returns the value from before."""
        raw = self.k.ir.value("i64", f"atomicrmw add {self.raw}, i64 {amount} acq_rel")
        return Number(self.k, raw, self.dtype)

    def swap_if(self, expected: Number, new: Number) -> Number:
        """An atomic compare-and-swap. Returns whether it found `expected` and stored `new`."""
        swap = f"cmpxchg {self.raw}, {expected.raw}, {new.raw} acq_rel acquire"
        pair = self.k.ir.value(f"{{ {new.raw.type}, i1 }}", swap)
        return Number(self.k, self.k.ir.value("i1", f"extractvalue {pair}, 1"), BOOL)
