"""A TIFF's strips are counted before anything is allocated for them."""

import tracemalloc

import numpy as np
import pytest
import tifffile

from tilert.storage.tiff import segments


def test_an_overstated_height_allocates_nothing(tmp_path):
    tifffile.imwrite(path := tmp_path / "x.tif", np.ones((4, 4), np.uint8), rowsperstrip=1)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[0].tags["ImageLength"].overwrite(1 << 24, dtype=4)
    with tifffile.TiffFile(path) as file:
        page = file.pages[0]
        tracemalloc.start()
        try:
            with pytest.raises(ValueError, match="lists 4 of its 16777216"):
                segments.indexed(None, page)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < 1 << 20
