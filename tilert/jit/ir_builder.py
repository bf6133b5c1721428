"""Builds the LLVM IR of one function, so that a generator reads as the loops that it emits.

A generator is Python code that runs once, at compile time, and by custom calls its builder `k`.
Python's own `for` and `if` unroll and specialise the code, while `k.loop` and `k.when` emit loops
and branches that run later. This generator doubles a row of float32:

    out, x = k.tensor(FLOAT32, 1), k.tensor(FLOAT32, 1)
    for cell, mask in k.vectors(x.sizes[0], k.lanes):
        (out.data + cell).store((x.data + cell).load(k.lanes, mask) * 2, mask)
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tilert.dtypes import INT32, INT64, UINT8, DType, is_half
from tilert.jit.isa import Isa
from tilert.jit.values import Number, Operand, Pointer, i32, ir, ir_type

Held = TypeVar("Held", Number, Pointer)


class Variable(Generic[Held]):
    """A number or pointer that generated code can assign to, through `value`.

    It is emitted as a slot on the stack, which LLVM then turns into a register.
    """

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
    """A tile that is passed to a kernel, with the fields that `kernel.py` describes."""

    data: Pointer
    origin: list[Number]
    sizes: list[Number]
    strides: list[Number]

    def at(self, index: Sequence[Number]) -> Pointer:
        """The address of a cell of the tile. Axes beyond the end of `index` are taken at 0."""
        pointer = self.data
        for position, stride in zip(index, self.strides, strict=False):
            pointer += position * stride
        return pointer


class IrBuilder:
    """Emits one function, `int64 symbol(int64 *arguments, byte *workspace)`."""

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
        """Ends the function with a result of 0, and returns the text of its IR."""
        self._entry.branch(self._start)
        self.ir.ret(self.lift(0).raw)
        return str(self._module)

    def parameters(self, count: int) -> list[Number]:
        """Reads the next `count` words of the arguments, as int64."""
        self._read += count
        return [self.arguments[word] for word in range(self._read - count, self._read)]

    def tensor(self, dtype: DType, rank: int) -> TensorArgument:
        """Reads the next words of the arguments as the descriptor of a tile."""
        data = self.arguments.follow(self._read, dtype)
        self._read += 1
        return TensorArgument(
            data, self.parameters(rank), self.parameters(rank), self.parameters(rank)
        )

    def constant(self, value: Any, dtype: DType, lanes: int = 0) -> Number:
        """A constant scalar or vector. `value` is one number for all lanes, or a list of them."""
        if is_half(dtype):
            bits = np.array(value, dtype).view(np.uint16)
            return self.constant(bits.tolist(), bits.dtype, lanes).bits_as(dtype)
        plain = float if dtype.kind == "f" else int
        values = list(map(plain, value if isinstance(value, list) else [value] * max(lanes, 1)))
        raw = ir.Constant(ir_type(dtype, lanes), values if lanes else values[0])
        return Number(self, raw, dtype, lanes)

    def lift(self, value: Operand) -> Number:
        """Turns a Python integer into an int64 constant, and leaves a Number as it is."""
        return value if isinstance(value, Number) else self.constant(value, INT64)

    def iota(self, lanes: int, dtype: DType = INT64) -> Number:
        """The constant vector (0, 1, 2, ...)."""
        return self.constant(list(range(lanes)), dtype, lanes)

    def mask(self, count: Number, lanes: int) -> Number:
        """A vector of conditions that is true in its first `count` lanes."""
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
        """Reserves `count` elements on the stack, aligned to a cache line."""
        return Pointer(self, self.alloca(ir.ArrayType(ir_type(dtype), count), 64), dtype)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Number]:
        """Emits its body in a loop over `range(start, stop, step)`. The step must be positive."""
        index = self.variable(self.lift(start))
        with self.when(index.value < stop):
            with self.repeat() as again:
                current = index.value
                yield current
                index.value = following = current + step
                again.append(following < stop)

    @contextmanager
    def loops(self, stops: Sequence[Operand]) -> Iterator[list[Number]]:
        """Emits its body in a nest of loops, of which the last is the innermost."""
        with ExitStack() as stack:
            yield [stack.enter_context(self.loop(stop)) for stop in stops]

    @contextmanager
    def repeat(self) -> Iterator[list[Number]]:
        """Emits a do-while loop, whose body appends the condition to the list that it is given.

        If the body appends none, the loop runs until `leave`.
        """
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
        """Emits its body to run only if `condition` holds."""
        with self.ir.if_then(condition.raw):
            yield

    def branches(self, condition: Number) -> Iterator[bool]:
        """`for holds in k.branches(c)` emits its body twice: for where c holds, and where not."""
        with self.ir.if_else(condition.raw) as (yes, no):
            with yes:
                yield True
            with no:
                yield False

    def vectors(
        self, count: Number, lanes: int, *, has_rest: bool = True
    ) -> Iterator[tuple[Number, Number | None]]:
        """Emits its body twice, to cover `count` cells, and gives it the first cell and a mask.

        With 19 cells and 8 lanes, the first copy runs at cells 0 and 8 with no mask, and the second
        at cell 16 with a mask of 3 lanes. Without `has_rest`, the second copy is left out.
        """
        whole = count // lanes * lanes
        with self.loop(whole, step=lanes) as index:
            yield index, None
        if has_rest:
            with self.when(whole < count):
                yield whole, self.mask(count - whole, lanes)

    def fixed_vectors(self, count: int, lanes: int) -> Iterator[tuple[Number, int | None]]:
        """Like `vectors`, for a count that is known now. The mask is then a number of lanes."""
        if whole := count // lanes * lanes:
            with self.loop(whole, step=lanes) as index:
                yield index, None
        if count > whole:
            yield self.lift(whole), count - whole

    def leave(self, result: Operand = 0) -> None:
        """Emits a return from the function."""
        self.ir.ret(self.lift(result).raw)
        self.ir.position_at_end(self._function.append_basic_block())

    def call(self, function: Pointer, arguments: Pointer, workspace: Pointer) -> Number:
        """Emits a call of a function that has a kernel's signature, or fewer arguments."""
        callee = copy(function.raw)
        # llvmlite reads the signature of a call from the pointer's type.
        callee.type = ir.PointerType(self._signature)
        return Number(self, self.ir.call(callee, [arguments.raw, workspace.raw]), INT64)

    def outlined(self, name: str, body: Callable[..., Number], *arguments: Number) -> Number:
        """Emits a call of a function, which `body` generates the first time that it is named.

        Its result has the type of its first argument. `body` may emit no loop, branch or variable.
        """
        first, raws = arguments[0], [x.raw for x in arguments]
        if (function := self._module.globals.get(name)) is None:
            signature = ir.FunctionType(first.raw.type, [raw.type for raw in raws])
            function = ir.Function(self._module, signature, name)
            function.linkage = "internal"
            function.attributes.add("noinline")
            caller, self.ir = self.ir, ir.IRBuilder(function.append_basic_block())
            pairs = zip(function.args, arguments, strict=True)
            self.ir.ret(body(*(Number(self, raw, x.dtype, x.lanes) for raw, x in pairs)).raw)
            self.ir = caller
        return Number(self, self.ir.call(function, raws), first.dtype, first.lanes)

    def move(self, target: Pointer, source: Pointer, nbytes: Number) -> None:
        """Emits a memmove: a copy of `nbytes` bytes between places that may overlap."""
        arguments = target.raw, source.raw, nbytes.raw, ir.IntType(1)(0)
        self.intrinsic("llvm.memmove.p0.p0.i64", ir.VoidType(), *arguments)

    def clobber_registers(self) -> None:
        """Makes LLVM give up every vector register, before a loop that needs them all.

        LLVM hoists constants far out of loops, and would sooner spill a running sum than one of
        those constants.
        """
        bank, count = ("v", 32) if self._architecture == "aarch64" else ("xmm", 16)
        if self._architecture in ("aarch64", "x86_64"):
            count = 32 if "avx512f" in self.isa.features else count
            clobbers = ",".join(f"~{{{bank}{number}}}" for number in range(count))
            self.ir.asm(ir.FunctionType(ir.VoidType(), []), "", clobbers, [], side_effect=True)

    def pin(self, vectors: Sequence["Variable[Number]"]) -> None:
        """Forces `vectors` to be computed before any later load. This costs no instruction.

        In unrolled code LLVM would otherwise hoist loads until it runs out of registers.
        """
        kind = {"x86_64": "v", "aarch64": "w"}.get(self._architecture)
        if kind is None or self.isa.architecture != self._architecture:
            # The vectors may be wider than a register here, and so cannot be tied to one.
            return
        for vector in vectors:
            value = vector.value
            signature = ir.FunctionType(value.raw.type, [value.raw.type])
            raw = self.ir.asm(
                signature, "", f"={kind},0,~{{memory}}", [value.raw], side_effect=True
            )
            vector.value = Number(self, raw, value.dtype, value.lanes)

    def fence(self) -> None:
        """Waits until other cores can see all that `Pointer.stream` has stored."""
        if self._architecture == "x86_64":
            self.intrinsic("llvm.x86.sse.sfence", ir.VoidType())
        self.ir.fence("release")

    def relax(self) -> None:
        """Emits the hint that tells the CPU that it is in a spin loop."""
        if self._architecture == "x86_64":
            self.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        elif self._architecture == "aarch64":
            self.intrinsic("llvm.aarch64.hint", ir.VoidType(), i32(1))

    def alloca(self, raw_type: Any, align: int | None = None) -> Any:
        """Reserves a slot on the stack, once for the whole function, and gives its raw address."""
        slot = self._entry.alloca(raw_type)
        slot.align, slot.type = align, ir.PointerType()
        return slot

    def intrinsic(self, name: str, result: Any, *arguments: Any) -> Any:
        """Declares one of LLVM's intrinsics if need be, and calls it on raw values."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self.ir.call(function, arguments)

    def freeze(self, raw: Any) -> Any:
        """Emits LLVM's `freeze`, which turns an undefined value into an arbitrary fixed one."""
        instruction = ir.Instruction(self.ir.block, raw.type, "freeze", [raw])
        self.ir._insert(instruction)
        return instruction
