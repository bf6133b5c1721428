"""The memory of a process tree."""

import os
import subprocess
import sys

import pytest

from bench.sampler import CAN_MEASURE, tree_bytes

MIB = 1 << 20
TREE = """
import mmap, os, sys
descriptor = os.memfd_create("block")
os.ftruncate(descriptor, 1024 << 20)
block = mmap.mmap(descriptor, 0)
block[: 64 << 20] = bytes(64 << 20)
child = os.fork()
if not child:
    private = block[: 32 << 20]
    print(flush=True)
sys.stdin.read()
if child:
    os.wait()
"""


@pytest.mark.skipif(not (CAN_MEASURE and hasattr(os, "memfd_create")), reason="needs Linux")
def test_shared_memory_counts_once_as_allocated_and_a_childs_own_counts_too():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TREE], **pipes) as process:
        process.stdout.readline()
        assert 96 * MIB <= tree_bytes(process.pid) < 128 * MIB
