"""Tells which axes of a model's tensors hold the batch, the channels and the lengths.

Axes are named by the letters of `storage/metadata.py`. A length is an axis of space or of time.
"""

from math import inf, log

from tilert.model.base import Port
from tilert.model.size_search import MAX_CHANNELS
from tilert.region import Shape, Sizes

SPATIAL = {2: ("yx",), 3: ("byx", "cyx", "yxc"), 4: ("bcyx", "byxc"), 5: ("bczyx", "bzyxc")}
TEMPORAL = {1: ("t",), 2: ("bt",), 3: ("bct", "btc")}
"""The usual layouts by rank, the likelier first."""
FEW_BANDS = 16
"""An axis of up to this many cells is likelier to hold the channels than a free one."""
MAX_DISTORTION = 8
"""An output's axes are not the input's lengths if their scales differ by more than this factor."""


def lengths_of(axes: str) -> str:
    return axes.replace("b", "").replace("c", "")


def picture_layouts(shape: Sizes, stored: Sizes) -> list[str]:
    """The layouts in which a tensor can be one picture, the likeliest first.

    `stored` is `shape` as the model's file declares it, before any size was made free.
    """
    ranked: list[tuple[bool, bool, int, str]] = []
    for layout in SPATIAL.get(len(shape), ()) if len(shape) < 5 else ():
        batch = dict(zip(layout, shape, strict=True)).get("b")
        channels = dict(zip(layout, stored, strict=True)).get("c")
        if batch in (None, 1) and (channels is None or 0 < channels <= MAX_CHANNELS):
            ranked.append((channels is None, channels not in (1, 3), len(ranked), layout))
    return [layout for *_, layout in sorted(ranked)]


def layout_for_source(port: Port, axes: str, channels: int) -> str:
    """The likeliest axes of an input for a source, or the empty text if none suit its rank.

    From best to worst, a layout's channel axis has the source's count, has few cells, is free, or
    has many. So for RGB, (1, None, None, 3) is "byxc", and (1, 8, 256, 256) is "bcyx". Worst of all
    is a layout without channels whose batch is fixed at several.
    """
    usual = SPATIAL if set(axes) & set("zyx") else TEMPORAL
    stored = port.sizes(4 if usual is SPATIAL else 3)

    def penalty(layout: str) -> tuple[int, float]:
        declared = dict(zip(layout, stored, strict=True))
        if (count := declared.get("c", 1)) is None:
            return 2, 0
        rank = 0 if count == channels else 1 if count <= FEW_BANDS else 3
        return (4, 0) if declared.get("b") not in (None, 1) and "c" not in layout else (rank, count)

    return min(usual.get(len(stored), ()), key=penalty, default="")


def layout_for_array(port: Port, shape: Shape) -> str:
    """The likeliest axes of an input that gets an array in its own layout, or the empty text.

    The channels are the axis that is declared the shortest, or else that is so in the array.
    """
    stored = port.sizes(len(shape))
    is_signal = len(shape) == 1 or (shape[:1] == (1,) and len(shape) == 2)
    is_signal |= len(shape) == 3 and shape[0] == 1 and min(shape[1:]) <= MAX_CHANNELS

    def penalty(layout: str) -> tuple[float, float]:
        axis = layout.index("c") if "c" in layout else 0
        return min(stored[axis] or inf, FEW_BANDS + 1), shape[axis]

    return min((TEMPORAL if is_signal else SPATIAL).get(len(shape), ()), key=penalty, default="")


def output_layout(axes: str, given: Shape, made: Shape) -> str:
    """The axes of an output of shape `made`, for an input with `axes` and the shape `given`.

    It is the layout whose lengths are most nearly one multiple of the input's. From "bcyx" and
    (1, 3, 40, 60), the shape (1, 80, 120, 2) is "byxc". A classifier's scores are "bc". The text is
    empty if nothing fits, as for a list of boxes.
    """
    sizes, lengths = dict(zip(axes, given, strict=True)), lengths_of(axes)
    bodies = ("c" + lengths, lengths + "c", lengths)
    options = [axes, *(batch + body for batch in ("b", "") for body in bodies)]

    def penalty(layout: str) -> float:
        own = dict(zip(layout, made, strict=True))
        if not all(made) or not all(given) or own.get("b", 1) != sizes.get("b", 1):
            return inf
        scales = [log(own[axis] / sizes[axis]) for axis in lengths] or [0]
        spread = max(scales) - min(scales)
        return inf if spread > log(MAX_DISTORTION) else spread + abs(scales[0]) / 10

    best = min((x for x in options if len(x) == len(made)), key=penalty, default="")
    is_scores = len(made) == 2 and "b" in axes and made[0] == sizes["b"] and best != "bt"
    if is_scores:
        return "bc"
    return best if best and penalty(best) < inf else "c" * (len(made) == 1)
