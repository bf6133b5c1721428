"""Builds the LLVM IR of one function, so that a generator reads as the loops that it emits.

A generator is Python code that runs once, at compile time, and by custom calls its builder `k`.
Python's own `for` and `if` unroll and specialise the code, while `k.loop` and `k.when` emit loops
and branches that run later. This generator doubles a row of float32:

    out, x = k.tensor(FLOAT32, 1), k.tensor(FLOAT32, 1)
    for cell, mask in k.vectors(x.sizes[0], k.lanes):
        (out.data + cell).store((x.data + cell).load(k.lanes, mask) * 2, mask)
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from tilert.dtypes import INT32, INT64, UINT8, DType, is_half
from tilert.jit.ir_text import POINTER, VOID, FunctionText, Raw
from tilert.jit.isa import Isa
from tilert.jit.values import Number, Operand, Pointer, i32, ir_type

Held = TypeVar("Held", Number, Pointer)


class Variable(Generic[Held]):
    """A number or pointer that generated code can assign to, through `value`.

    It is emitted as a slot on the stack, which LLVM then turns into a register.
    """

    def __init__(self, k: "IrBuilder", initial: Held) -> None:
        self._k: IrBuilder = k
        self._slot: Raw = k.ir.slot(initial.raw.type)
        self._initial: Held = initial
        self.value = initial

    @property
    def value(self) -> Held:
        like = self._initial
        raw = self._k.ir.read(self._slot, like.raw.type)
        if isinstance(like, Pointer):
            return Pointer(self._k, raw, like.dtype)
        return Number(self._k, raw, like.dtype, like.lanes)

    @value.setter
    def value(self, value: Held) -> None:
        assert value.raw.type == self._initial.raw.type, "a variable keeps its type"
        self._k.ir.assign(self._slot, value.raw)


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
        self._symbol, self._architecture = symbol, architecture
        self._functions: dict[str, str] = {}
        """The declaration or definition of each other function that this one calls, by name."""
        self.ir = FunctionText([POINTER, POINTER])
        self.arguments = Pointer(self, self.ir.parameters[0], INT64)
        self.workspace = Pointer(self, self.ir.parameters[1], UINT8)
        self._read = 0

    def finish(self) -> str:
        """Ends the function with a result of 0, and returns the text of its IR.

        Its functions have the attributes `#0`, which `llvm.compile_ir` defines.
        """
        own = self.ir.definition(f'i64 @"{self._symbol}"', "#0", self.lift(0).raw)
        return "\n".join([own, *self._functions.values()])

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
        element = ir_type(dtype)
        if isinstance(value, list):
            text = "<" + ", ".join([f"{element} {_literal(x, element)}" for x in value]) + ">"
        elif lanes:
            text = f"splat ({element} {_literal(value, element)})"
        else:
            text = _literal(value, element)
        return Number(self, Raw(ir_type(dtype, lanes), text), dtype, lanes)

    def lift(self, value: Operand) -> Number:
        """Turns a Python integer into an int64 constant, and leaves a Number as it is."""
        if isinstance(value, Number):
            return value
        return Number(self, Raw("i64", str(int(value))), INT64)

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
        return Pointer(self, self.ir.slot(f"[{count} x {ir_type(dtype)}]", 64), dtype)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0, step: Operand = 1) -> Iterator[Number]:
        """Emits its body in a loop over `range(start, stop, step)`. The step must be positive."""
        index = self.variable(self.lift(start))
        with self.when(index.value < stop):
            with self.repeat() as again:
                current, stride = index.value, self.lift(step).raw
                yield current
                # The promise of no overflow, and an exact end, let LLVM count a loop down, or
                # compare one of its pointers, in place of the index.
                raw = self.ir.value("i64", f"add nsw {current.raw}, {stride.name}")
                index.value = following = Number(self, raw, INT64)
                is_exact = stride.name == "1" and self.lift(start).raw.name == "0"
                again.append(following.differs(stop) if is_exact else following < stop)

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
        body, after = self.ir.label(), self.ir.label()
        again: list[Number] = []
        with self.ir.scope(body, is_loop=True):
            yield again
        self.ir.start_block(after, _branch(again[0], body, after) if again else f"br label %{body}")

    @contextmanager
    def when(self, condition: Number) -> Iterator[None]:
        """Emits its body to run only if `condition` holds."""
        body, after = self.ir.label(), self.ir.label()
        with self.ir.scope(body, _branch(condition, body, after)):
            yield
        self.ir.start_block(after)

    def branches(self, condition: Number) -> Iterator[bool]:
        """`for holds in k.branches(c)` emits its body twice: for where c holds, and where not."""
        yes, no, after = self.ir.label(), self.ir.label(), self.ir.label()
        with self.ir.scope(yes, _branch(condition, yes, no)):
            yield True
        with self.ir.scope(no, f"br label %{after}"):
            yield False
        self.ir.start_block(after)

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
        self.ir.start_block(self.ir.label(), f"ret {self.lift(result).raw}")

    def call(self, function: Pointer, arguments: Pointer, workspace: Pointer) -> Number:
        """Emits a call of a function that has a kernel's signature, or fewer arguments."""
        call = f"call i64 {function.raw.name}({arguments.raw}, {workspace.raw})"
        return Number(self, self.ir.value("i64", call), INT64)

    def outlined(self, name: str, body: Callable[..., Number], *arguments: Number) -> Number:
        """Emits a call of a function, which `body` generates the first time that it is named.

        Its result has the type of its first argument. `body` may emit no loop, branch or variable.
        """
        first, raws = arguments[0], [x.raw for x in arguments]
        if name not in self._functions:
            caller, self.ir = self.ir, FunctionText([raw.type for raw in raws])
            pairs = zip(self.ir.parameters, arguments, strict=True)
            result = body(*(Number(self, raw, x.dtype, x.lanes) for raw, x in pairs)).raw
            head = f'internal {result.type} @"{name}"'
            self._functions[name] = self.ir.definition(head, "noinline #0", result)
            self.ir = caller
        raw = self.ir.value(first.raw.type, self._call_of(name, first.raw.type, raws))
        return Number(self, raw, first.dtype, first.lanes)

    def move(self, target: Pointer, source: Pointer, nbytes: Number) -> None:
        """Emits a memmove: a copy of `nbytes` bytes between places that may overlap."""
        arguments = target.raw, source.raw, nbytes.raw, Raw("i1", "false")
        self.intrinsic("llvm.memmove.p0.p0.i64", VOID, *arguments)

    def clobber_registers(self) -> None:
        """Makes LLVM give up every vector register, before a loop that needs them all.

        LLVM hoists constants far out of loops, and would sooner spill a running sum than one of
        those constants.
        """
        bank, count = ("v", 32) if self._architecture == "aarch64" else ("xmm", 16)
        if self._architecture in ("aarch64", "x86_64"):
            count = 32 if "avx512f" in self.isa.features else count
            clobbers = ",".join(f"~{{{bank}{number}}}" for number in range(count))
            self.ir.do(f'call void asm sideeffect "", "{clobbers}"()')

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
            empty = f'asm sideeffect "", "={kind},0,~{{memory}}"'
            raw = self.ir.value(value.raw.type, f"call {value.raw.type} {empty}({value.raw})")
            vector.value = Number(self, raw, value.dtype, value.lanes)

    def fence(self) -> None:
        """Waits until other cores can see all that `Pointer.stream` has stored."""
        if self._architecture == "x86_64":
            self.intrinsic("llvm.x86.sse.sfence", VOID)
        self.ir.do("fence release")

    def relax(self) -> None:
        """Emits the hint that tells the CPU that it is in a spin loop."""
        if self._architecture == "x86_64":
            self.intrinsic("llvm.x86.sse2.pause", VOID)
        elif self._architecture == "aarch64":
            self.intrinsic("llvm.aarch64.hint", VOID, i32(1))

    def intrinsic(self, name: str, result: str, *arguments: Raw) -> Raw:
        """Calls one of LLVM's intrinsics on raw values. `result` is the type that it returns."""
        call = self._call_of(name, result, arguments)
        if result != VOID:
            return self.ir.value(result, call)
        self.ir.do(call)
        return Raw(VOID, "")

    def pure_intrinsic(self, name: str, result: str, *arguments: Raw) -> Raw:
        """Like `intrinsic`, for one that touches no memory, and so may be shared or moved."""
        return self.ir.pure(result, self._call_of(name, result, arguments), *arguments)

    def _call_of(self, name: str, result: str, arguments: Sequence[Raw]) -> str:
        """The text of a call of a function, which is declared if it is new."""
        if name not in self._functions:
            types = ", ".join(argument.type for argument in arguments)
            self._functions[name] = f'declare {result} @"{name}"({types})'
        return f'call {result} @"{name}"({", ".join(map(str, arguments))})'


def _branch(condition: Number, yes: str, no: str) -> str:
    return f"br {condition.raw}, label %{yes}, label %{no}"


def _literal(value: float, element: str) -> str:
    """A number as IR spells it. A float of either width is written as the bits of a float64."""
    if element.startswith("i"):
        return str(int(value))
    if element == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return "0x" + struct.pack(">d", value).hex()
