"""Shared memory that is mapped, and that no descriptor refers to."""

import pytest

from bench.sampler import CAN_MEASURE, tree_bytes
from tests.hosts.programs import start

MIB = 1 << 20
PROGRAM = """
import mmap, sys
block = mmap.mmap(-1, 1024 << 20)
block[: 64 << 20] = bytes(64 << 20)
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(not CAN_MEASURE, reason="needs Linux")
def test_shared_memory_without_a_descriptor_counts_by_the_pages_in_use():
    with start("-c", PROGRAM) as process:
        process.stdout.readline()
        assert 64 * MIB <= tree_bytes(process.pid) < 96 * MIB
