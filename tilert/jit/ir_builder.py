"""Emits one function, so that a generator reads as the loop nest that it makes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any, Generic, NamedTuple, TypeVar

from tilert.dtypes import INT32, INT64, UINT8, DType
from tilert.jit.isa import Isa
from tilert.jit.values import Number, Operand, Pointer, i32, ir, ir_type

Held = TypeVar("Held", Number, Pointer)


class Variable(Generic[Held]):
    """A value that changes in a loop. It ends up in a register."""

    def __init__(self, k: "IrBuilder", initial: Held) -> None:
        self._k, self._slot = k, k.alloca(initial.raw.type)
        self._initial: Held = initial
        self.value = initial

    @property
    def value(self) -> Held:
        like = self._initial
        raw = self._k.ir.load(self._slot, typ=like.raw.type)
        if isinstance(like, Pointer):
            return Pointer(self._k, raw, like.dtype)
        return Number(self._k, raw, like.dtype, like.lanes)

    @value.setter
    def value(self, value: Held) -> None:
        self._k.ir.store(value.raw, self._slot)


class TensorArgument(NamedTuple):
    """A tile's descriptor: see `kernel.py`."""

    data: Pointer
    origin: list[Number]
    sizes: list[Number]
    strides: list[Number]

    def at(self, index: Sequence[Number]) -> Pointer:
        """The cell at an index into the tile's first axes."""
        pointer = self.data
        for position, stride in zip(index, self.strides, strict=False):
            pointer += position * stride
        return pointer


class IrBuilder:
    """For `int64 symbol(int64 *arguments, byte *workspace)`."""

    def __init__(self, symbol: str, isa: Isa, architecture: str) -> None:
        self.isa, self.lanes = isa, isa.lanes
        self._architecture = architecture
        self._module = ir.Module()
        self._signature = ir.FunctionType(ir_type(INT64), [ir.PointerType()] * 2)
        self._function = ir.Function(self._module, self._signature, symbol)
        self._function.attributes.add("nounwind")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self._start = self._function.append_basic_block()
        self.ir = ir.IRBuilder(self._start)
        self.arguments = Pointer(self, self._function.args[0], INT64)
        self.workspace = Pointer(self, self._function.args[1], UINT8)
        self._read = 0

    def finish(self) -> str:
        self._entry.branch(self._start)
        self.ir.ret(self.lift(0).raw)
        return str(self._module)

    def parameters(self, count: int) -> list[Number]:
        """The next arguments."""
        self._read += count
        return [self.arguments[word] for word in range(self._read - count, self._read)]

    def tensor(self, dtype: DType, rank: int) -> TensorArgument:
        """The next descriptor."""
        data = self.arguments.follow(self._read, dtype)
        self._read += 1
        return TensorArgument(
            data, self.parameters(rank), self.parameters(rank), self.parameters(rank)
        )

    def constant(self, value: Any, dtype: DType, lanes: int = 0) -> Number:
        """A number in every lane, or a list of the lanes."""
        plain = float if dtype.kind == "f" else int
        values = list(map(plain, value if isinstance(value, list) else [value] * max(lanes, 1)))
        raw = ir.Constant(ir_type(dtype, lanes), values if lanes else values[0])
        return Number(self, raw, dtype, lanes)

    def lift(self, value: Operand) -> Number:
        """A Python number as an int64."""
        return value if isinstance(value, Number) else self.constant(value, INT64)

    def iota(self, lanes: int, dtype: DType = INT64) -> Number:
        """0, 1, 2, ..."""
        return self.constant(list(range(lanes)), dtype, lanes)

    def mask(self, count: Number, lanes: int) -> Number:
        """The first `count` lanes."""
        return self.iota(lanes, INT32) < count.at_most(lanes).at_least(0).to(INT32)

    def ceil_div(self, numerator: Number, denominator: Operand) -> Number:
        return (numerator + denominator - 1) // denominator

    def unravel(self, number: Number, sizes: Sequence[Number]) -> list[Number]:
        """The index of a cell, from its number in row-major order."""
        index = []
        for size in reversed(sizes[1:]):
            index.append(number % size)
            number //= size
        return [number, *reversed(index)] if sizes else []

    def variable(self, initial: Held) -> Variable[Held]:
        return Variable(self, initial)

    def buffer(self, dtype: DType, count: int) -> Pointer:
        """Memory on the stack."""
        return Pointer(self, self.alloca(ir.ArrayType(ir_type(dtype), count), 64), dtype)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Number]:
        index = self.variable(self.lift(start))
        with self.when(index.value < stop):
            with self.repeat() as again:
                current = index.value
                yield current
                index.value = following = current + step
                again.append(following < stop)

    @contextmanager
    def loops(self, stops: Sequence[Operand]) -> Iterator[list[Number]]:
        """A nest of loops, the last innermost."""
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(stop)) for stop in stops]

    @contextmanager
    def repeat(self) -> Iterator[list[Number]]:
        """Runs the body, and again while the condition that it appends holds; forever if none."""
        body, after = self._function.append_basic_block(), self._function.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        again: list[Number] = []
        yield again
        if again:
            self.ir.cbranch(again[0].raw, body, after)
        else:
            self.ir.branch(body)
        self.ir.position_at_end(after)

    @contextmanager
    def when(self, condition: Number) -> Iterator[None]:
        with self.ir.if_then(condition.raw):
            yield

    def branches(self, condition: Number) -> Iterator[bool]:
        """`for holds in k.branches(c)` emits its body twice: for where c holds, and where not."""
        with self.ir.if_else(condition.raw) as (yes, no):
            with yes:
                yield True
            with no:
                yield False

    def vectors(self, count: Number, lanes: int) -> Iterator[tuple[Number, Number | None]]:
        """Covers `count` cells: emits the body for whole vectors, then for the rest, masked."""
        whole = count // lanes * lanes
        with self.loop(whole, step=lanes) as index:
            yield index, None
        with self.when(whole < count):
            yield whole, self.mask(count - whole, lanes)

    def leave(self, result: Operand = 0) -> None:
        """Returns from the function."""
        self.ir.ret(self.lift(result).raw)
        self.ir.position_at_end(self._function.append_basic_block())

    def call(self, function: Pointer, arguments: Pointer, workspace: Pointer) -> None:
        """Calls a function of this signature, or one that takes fewer arguments."""
        callee = copy(function.raw)
        callee.type = ir.PointerType(self._signature)  # llvmlite looks for the signature here
        self.ir.call(callee, [arguments.raw, workspace.raw])

    def move(self, target: Pointer, source: Pointer, nbytes: Number) -> None:
        """The two may overlap."""
        arguments = target.raw, source.raw, nbytes.raw, ir.IntType(1)(0)
        self.intrinsic("llvm.memmove.p0.p0.i64", ir.VoidType(), *arguments)

    def clobber_registers(self) -> None:
        """Evicts every vector register, before a loop that needs them all.

        LLVM hoists constants far out of loops, and would sooner spill a running sum than those.
        """
        bank, count = ("v", 32) if self._architecture == "aarch64" else ("xmm", 16)
        if self._architecture in ("aarch64", "x86_64"):
            count = 32 if "avx512f" in self.isa.features else count
            clobbers = ",".join(f"~{{{bank}{number}}}" for number in range(count))
            self.ir.asm(ir.FunctionType(ir.VoidType(), []), "", clobbers, [], side_effect=True)

    def pin(self, vectors: Sequence["Variable[Number]"]) -> None:
        """Has these computed by now, before any later load. It emits no instruction.

        In unrolled code LLVM would otherwise hoist loads until it runs out of registers.
        """
        kind = {"x86_64": "v", "aarch64": "w"}.get(self._architecture)
        if kind is None or self.isa.architecture != self._architecture:
            return  # the vectors may be wider than a register
        for vector in vectors:
            value = vector.value
            signature = ir.FunctionType(value.raw.type, [value.raw.type])
            raw = self.ir.asm(
                signature, "", f"={kind},0,~{{memory}}", [value.raw], side_effect=True
            )
            vector.value = Number(self, raw, value.dtype, value.lanes)

    def relax(self) -> None:
        """Tells the CPU that this is a spin loop."""
        if self._architecture == "x86_64":
            self.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        elif self._architecture == "aarch64":
            self.intrinsic("llvm.aarch64.hint", ir.VoidType(), i32(1))

    def alloca(self, raw_type: Any, align: int | None = None) -> Any:
        slot = self._entry.alloca(raw_type)
        slot.align, slot.type = align, ir.PointerType()
        return slot

    def intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        """Calls an intrinsic on raw values."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self.ir.call(function, arguments)

    def freeze(self, raw: Any) -> Any:
        """Some fixed value where `raw` is undefined."""
        instruction = ir.Instruction(self.ir.block, raw.type, "freeze", [raw])
        self.ir._insert(instruction)
        return instruction
