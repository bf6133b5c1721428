"""The chunks of a new array. Each is held until it is complete, and is then written as one file."""

from math import prod

from tilert.region import Shape
from tilert.storage.boxes import halved_to
from tilert.storage.metadata import UNNAMED
from tilert.storage.piecewise import PIECE_BYTES, PIECE_COPIES

CHUNK_BYTES = PIECE_BYTES // PIECE_COPIES
SPACE_CELLS = 1 << 18
"""The most cells of one channel in a chunk: 512x512 of a plane, or 64x64x64 of a volume."""
FEW_CELLS = 1 << 16
"""A chunk of fewer cells costs more as a file than as data."""
FEW_CHANNELS = 4
"""Up to this many channels share a chunk, which keeps the colours of a picture together."""
SHORT_AXIS = 16
"""An axis that has no name and up to this many cells is not taken for one of space."""


def chunk_shape(shape: Shape, itemsize: int, axes: str, channels: int = FEW_CHANNELS) -> Shape:
    """Chunks of at most CHUNK_BYTES, with up to `channels` channels. `axes` may be empty.

    Bytes of shape (1, 3, 9000, 9000) get (1, 3, 512, 512), and (200, 200, 200) get (64, 64, 64).
    """
    shape = tuple(max(size, 1) for size in shape)
    if not (is_named := len(axes) == len(shape) and bool(set(axes) & set("tzyx"))):
        axes = _guessed_axes(shape)
    plane = [index for index, letter in enumerate(axes) if letter in "yx"]
    is_plane_large = prod(shape[index] for index in plane) >= SPACE_CELLS
    spread = "yx" if is_plane_large else "zyx" if set(axes) & set("zyx") else "t"
    spanned = tuple(size if x in spread else 1 for x, size in zip(axes, shape, strict=True))
    most = max(CHUNK_BYTES // max(itemsize, 1), 1)
    sizes = list(halved_to(spanned, min(SPACE_CELLS, most)))
    if "c" in axes:
        count = shape[index := axes.index("c")]
        if count <= channels:
            sizes = list(halved_to(tuple(sizes), most // count))
        sizes[index] = min(count, channels, most // prod(sizes))
    if not is_named and prod(sizes) < FEW_CELLS:
        for index in reversed(range(len(shape))):
            fitting = min(SPACE_CELLS, most) // prod(sizes)
            sizes[index] = min(sizes[index] * max(fitting, 1), shape[index])
    return tuple(sizes)


def _guessed_axes(shape: Shape) -> str:
    """The last long axes are space, and the last short one is channels unless it is a batch."""
    long = [index for index, size in enumerate(shape) if size > SHORT_AXIS]
    if len(long) > 2 and 8 * shape[long[-1]] <= min(shape[long[-2]], shape[long[-3]]):
        long.pop()  # These are many channels that come last, as in (4096, 4096, 200).
    letters = dict(zip(reversed(long), "xyz", strict=False))
    first = 1 if len(shape) > 3 else 0
    if rest := [x for x in range(first, len(shape)) if x not in letters and shape[x] > 1]:
        letters[rest[-1]] = "c"
    return "".join(letters.get(index, UNNAMED) for index in range(len(shape)))
