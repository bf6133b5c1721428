"""Pictures in memory, as arrays of (height, width, channels)."""

import numpy as np

from tilert.dtypes import UINT8
from tilert.region import Array


def as_saved(pixels: Array) -> Array:
    """The pixels in the shape that Pillow saves: a grey image has no axis for its channel."""
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def stretched(pixels: Array, height: int, width: int) -> Array:
    """Resized bilinearly, with the averaging that keeps a smaller image free of aliasing."""
    from PIL import Image

    planes = np.moveaxis(pixels if pixels.dtype == UINT8 else pixels.astype(np.float32), -1, 0)
    resized = (
        Image.fromarray(x).resize((width, height), Image.Resampling.BILINEAR) for x in planes
    )
    result = np.stack([np.asarray(plane) for plane in resized], -1)
    return result if result.dtype == pixels.dtype else np.rint(result).astype(pixels.dtype)
