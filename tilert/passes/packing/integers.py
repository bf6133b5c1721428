"""Chooses the instruction for an integer product, and brings its operands into that one's types."""

from functools import lru_cache

from tilert.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, DType, finite_range
from tilert.graph.constant import Constant
from tilert.graph.core import Value, elementwise
from tilert.jit.dots import SEVEN_BITS, Dot
from tilert.jit.isa import Isa
from tilert.lowering.compose import cast
from tilert.passes.packing.contractions import Operands

WIDE_WEIGHTS = 1 << 18
"""Up to this many weights are held as int16 for an instruction that multiplies such. They stay in
the cache either way, and then need no widening and no zero point."""


def integer_operands(isa: Isa, x: Value, w: Value, x_zero: Value, w_zero: Value) -> Operands:
    lowest, highest = finite_range(w.dtype)
    if isa.dot == "pmaddubsw" and w.constant and w_zero.constant:
        # The zero points count, since they pad the weights.
        lows, highs = zip(
            *(_extremes(_ByKey(x)) for x in (w.constant, w_zero.constant)), strict=True
        )
        lowest, highest = min(lows), max(highs)
    cells = x.dtype if isa.dot == "sdot" else UINT8
    dot = Dot.best(isa, cells, seven_bits=highest - lowest <= SEVEN_BITS)
    zero: Value | None = None
    if dot.cells == INT16:
        x = steps(x, x_zero, INT16)
        if not w.constant or w.spec.size <= WIDE_WEIGHTS:
            return Operands(x, steps(w, w_zero, INT16), dot._replace(weights=INT16))
    else:
        x, zero = _in_type(x, dot.cells), unless_zero(_in_type(x_zero, dot.cells))
    least, most = dot.weight_range
    shift = 0 if least <= lowest and highest <= most else least - lowest
    shifted = cast(cast(w, INT16) + shift if shift else w, dot.weights)
    return Operands(x, shifted, dot, zero, unless_zero(cast(w_zero, INT32) + shift))


def steps(cells: Value, zero: Value, dtype: DType = FLOAT32) -> Value:
    """The distance of each cell from its zero point."""
    wide = cast(cells, dtype)
    return wide if unless_zero(zero) is None else wide - cast(zero, dtype)


def _in_type(x: Value, dtype: DType) -> Value:
    """Adds 128 to int8, if uint8 is wanted."""
    return elementwise("xor", cast(x, UINT8), 128) if (x.dtype, dtype) == (INT8, UINT8) else x


def unless_zero(x: Value) -> Value | None:
    return None if x.constant and not x.constant.array().any() else x


class _ByKey:
    """Stands for a constant in a cache, which keeps only its key once it has been read."""

    def __init__(self, constant: Constant) -> None:
        self.key, self.unread = constant.key, [constant]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByKey) and other.key == self.key


@lru_cache(maxsize=4096)
def _extremes(weights: _ByKey) -> tuple[int, int]:
    cells = weights.unread.pop().array()
    return int(cells.min()), int(cells.max())
