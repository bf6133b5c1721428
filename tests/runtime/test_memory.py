"""Blocks of shared memory."""

import os

import numpy as np
import pytest

from tilert.runtime import memory

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows keeps results in place")


def test_a_result_is_not_held_twice_while_it_becomes_private(monkeypatch):
    monkeypatch.setattr(memory, "PRIVATE_COPY_BYTES", 1 << 16)
    cells = np.arange(100_001, dtype=np.float32)
    block = memory.MemoryBlock.in_memory(cells.nbytes)
    block.data[:] = cells.view(np.uint8)
    result = block.take(0, memory.TensorSpec(cells.shape, cells.dtype))
    np.testing.assert_array_equal(result, cells, strict=True)
    with block.shared() as descriptor:
        assert os.fstat(descriptor).st_blocks == 0 or not hasattr(os, "memfd_create")
