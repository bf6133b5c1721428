"""Recognises what an exporter writes for a function that ONNX lacks, and computes that function.

ONNX has no atan2, so PyTorch's exporters write `atan2(y, x)` and `angle(x + iy)` as

    a = Atan(y / x)
    Where(x < 0, Where(y > 0, a + pi, a - pi), a)

That is wrong where y or x is 0. On the negative real axis it gives -pi for +pi, and at the origin
NaN for 0. Such points are not rare: the first bin of a real signal's spectrum always has y = 0.
"""

from math import pi

from tilert.graph.core import Value, elementwise
from tilert.graph.patterns import anything, constant, either, match, node, number_in

_Y, _X = anything("y"), anything("x")
_ZERO = constant(where=lambda x: number_in(x) == 0)
_PI = constant(where=lambda x: number_in(x) == float(x.dtype.type(pi)))
_ANGLE = node("atan", node("divide", _Y, _X), name="angle")
_TURNED = either(node("add", _ANGLE, _PI), node("add", _PI, _ANGLE))
_LEFT_HALF = node("where", node("less", _ZERO, _Y), _TURNED, node("subtract", _ANGLE, _PI))
_ATAN2 = node("where", node("less", _X, _ZERO), _LEFT_HALF, _ANGLE)


def as_intended(chosen: Value) -> Value:
    """The true atan2 if the result of a Where is the exported one, and else that result."""
    found = match(_ATAN2, chosen)
    if found is None or found["angle"].shape != chosen.shape:
        return chosen
    return elementwise("atan2", found["y"], found["x"])
