"""Finds a tensor's batch, channel, height and width axes. A layout, like "nchw", names them."""

from tilert.errors import InputError
from tilert.model.base import Port, show_sizes
from tilert.model.size_search import MAX_CHANNELS
from tilert.region import Sizes

LAYOUTS = {2: ("hw",), 3: ("nhw", "chw", "hwc"), 4: ("nchw", "nhwc")}


def input_layout(port: Port) -> str:
    """The layout that an input's declared sizes suggest. If in doubt, channels come first."""
    sizes = port.stored_shape or port.shape
    if sizes is None:
        return "nchw"
    found = plausible_layouts(port.shape or sizes, sizes)
    if not found:
        raise InputError(f'input "{port.name}" has shape {show_sizes(sizes)}, which is no image')
    return found[0]


def plausible_layouts(shape: Sizes, stored: Sizes) -> list[str]:
    """The layouts in which a tensor can be one image, the likeliest first.

    `stored` is `shape` as the model's file declares it, before any size was made free.
    """
    ranked: list[tuple[bool, bool, int, str]] = []
    for layout in LAYOUTS.get(len(shape), ()):
        batch = dict(zip(layout, shape, strict=True)).get("n")
        channels = dict(zip(layout, stored, strict=True)).get("c")
        if batch in (None, 1) and (channels is None or 0 < channels <= MAX_CHANNELS):
            ranked.append((channels is None, channels not in (1, 3), len(ranked), layout))
    return [layout for *_, layout in sorted(ranked)]
