"""Writes the text of one function of LLVM IR, with no repeated or loop-invariant arithmetic.

LLVM's passes for those two jobs take as long as its code generator. Here they cost a look-up,
since all control flow is nested: a value serves until the end of the scope that computed it.

    as the generator has it         as it is written

    for row in range(rows):         width = vectors * 8
        width = vectors * 8         for row in range(rows):
        for n in range(width):          first = row * width
            a[row * width + n] = 0      for n in range(width):
            b[row * width + n] = 1          cell = first + n
                                            a[cell] = 0
                                            b[cell] = 1
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

POINTER = "ptr"
VOID = "void"


class Raw:
    """A value of LLVM's, which prints with its type: `i64 %v7`."""

    __slots__ = ("depth", "name", "type")

    def __init__(self, type: str, name: str, depth: int = 0) -> None:
        self.type, self.name = type, name
        self.depth = depth
        """How many scopes lie around its definition. It is 0 for a constant."""

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


class _Scope(NamedTuple):
    """The body of the function, of a loop, or of one side of a branch."""

    expressions: list[str]
    """The pure expressions that were computed in it, and are forgotten at its end."""
    preheader: list[str] | None = None
    """For a loop, the lines of the block that runs just before it."""


class FunctionText:
    """The instructions of a function so far. New ones go at the end of the current block."""

    def __init__(self, parameter_types: Sequence[str]) -> None:
        self.parameters = [Raw(type, f"%p{n}") for n, type in enumerate(parameter_types)]
        self._numbers = count()
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._blocks = [self._slots, self._lines]
        """The lines of each block. The jump that ends one is the first line of the next, so that a
        block can still grow after it has been left."""
        self._scopes = [_Scope([])]
        self._computed: dict[str, Raw] = {}
        self._in_slots: dict[Raw, Raw] = {}
        """What each variable holds, if the current block has read or assigned it."""
        self._assigned: dict[Raw, Raw] = {}
        """The assignments of the current block, which are stored as it ends."""

    def definition(self, head: str, attributes: str, result: Raw) -> str:
        """The text of the whole function, which ends by returning `result`."""
        parameters = ", ".join(map(str, self.parameters))
        body = "\n".join(line for block in self._blocks for line in block)
        return f"define {head}({parameters}) {attributes} {{\n{body}\nret {result}\n}}"

    def do(self, instruction: str) -> None:
        """Emits an instruction that has no result."""
        self._lines.append(instruction)

    def value(self, type: str, instruction: str) -> Raw:
        """Emits an instruction that must run just here, such as a load."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Raw(type, name, len(self._scopes) - 1)

    def pure(self, type: str, expression: str, *operands: Raw, may_trap: bool = False) -> Raw:
        """The value of an expression that depends on `operands` alone, and has no effect.

        It is computed once, before every loop in which the operands stay the same. One that
        `may_trap`, as a division by 0 does, is not moved.
        """
        if (found := self._computed.get(expression)) is not None:
            return found
        lines, depth = self._lines, len(self._scopes) - 1
        if not may_trap:
            for outer in range(max([operand.depth for operand in operands]), depth):
                if (preheader := self._scopes[outer + 1].preheader) is not None:
                    lines, depth = preheader, outer
                    break
        result = self._computed[expression] = Raw(type, f"%v{next(self._numbers)}", depth)
        lines.append(f"{result.name} = {expression}")
        self._scopes[depth].expressions.append(expression)
        return result

    def slot(self, type: str, align: int = 0) -> Raw:
        """Reserves memory on the stack, once for the whole function, and gives its address."""
        name = f"%v{next(self._numbers)}"
        self._slots.append(f"{name} = alloca {type}" + (f", align {align}" if align else ""))
        return Raw(POINTER, name)

    def read(self, slot: Raw, type: str) -> Raw:
        """The value of a variable: a slot that only `read` and `assign` touch."""
        if slot not in self._in_slots:
            self._in_slots[slot] = self.value(type, f"load {type}, {slot}")
        return self._in_slots[slot]

    def assign(self, slot: Raw, value: Raw) -> None:
        self._in_slots[slot] = self._assigned[slot] = value

    def label(self) -> str:
        """A name for a block that is yet to start."""
        return f"b{next(self._numbers)}"

    def start_block(self, label: str, terminator: str = "") -> None:
        """Ends the current block with `terminator`, or else by going on to the new one."""
        self._lines += [f"store {value}, {slot}" for slot, value in self._assigned.items()]
        self._in_slots, self._assigned = {}, {}
        self._lines = [terminator or f"br label %{label}", f"{label}:"]
        self._blocks.append(self._lines)

    @contextmanager
    def scope(self, label: str, terminator: str = "", *, is_loop: bool = False) -> Iterator[None]:
        """Starts a block, as the first of a loop's body or of one side of a branch."""
        self._scopes.append(_Scope([], self._lines if is_loop else None))
        self.start_block(label, terminator)
        yield
        for expression in self._scopes.pop().expressions:
            del self._computed[expression]
