"""Runs a program a tile at a time, and checks what each tile touches."""

import ctypes
import mmap
import sys

import numpy as np

from tilert.region import round_up
from tilert.runtime.executor import Executor
from tilert.runtime.memory import typed
from tilert.scheduler.plan import ARENA, FIRST_PORT, SCRATCH

POISON = 0xFF
"""As a float of any width, NaN."""
GUARD_BYTES = 256
PAGE_NOACCESS = 1


def fenced(nbytes):
    """A guard zone, then `nbytes`, then a page that ends the process if it is so much as read."""
    size = round_up(GUARD_BYTES + nbytes, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(pages.ctypes.data + size)
    if sys.platform == "win32":
        before = ctypes.byref(ctypes.c_uint32())
        assert ctypes.windll.kernel32.VirtualProtect(fence, mmap.PAGESIZE, PAGE_NOACCESS, before)
    else:
        assert ctypes.CDLL(None).mprotect(fence, mmap.PAGESIZE, 0) == 0
    memory = pages[size - nbytes - GUARD_BYTES : size]
    memory[:] = POISON
    return memory


def touched(place, boxes, position):
    """The offsets of a box's bytes, in a buffer with a guard zone."""
    cells = np.array(place.layout.offset + boxes.shift(position))
    for span, stride in zip(boxes.spans(position), place.layout.strides, strict=True):
        cells = np.add.outer(cells, (span.cell + np.arange(span.size)) * stride)
    size = place.spec.dtype.itemsize
    return np.add.outer(cells.ravel() * size, np.arange(size)).ravel() + GUARD_BYTES


def footprint(job, tile):
    """What a tile writes and what it reads, as lists of a buffer and offsets in it."""
    writes, reads = [], []
    for position in job.positions(tile):
        for call in job.calls:
            if all(span.size for span in call.boxes[0].spans(position)):
                for number, (place, boxes) in enumerate(zip(call.places, call.boxes, strict=True)):
                    if place.buffer != SCRATCH and not isinstance(place.buffer, bytes):
                        access = place.buffer, touched(place, boxes, position)
                        (reads if number else writes).append(access)
    return writes, reads


def run_inspected(program, inputs):
    """The outputs. Each tile runs with all but its footprint poisoned, and may change only its box.

    Within a stage no byte is written twice, or both written and read. Every output byte is written.
    """
    plan = program.plan
    specs = [*plan.inputs.values(), *plan.outputs.values()]
    sizes = [
        plan.arena_bytes,
        plan.scratch_bytes,
        plan.spill_bytes,
        *(spec.nbytes for spec in specs),
    ]
    live = [fenced(size) for size in sizes]
    executor = Executor(program.executable.worker_program, program.executable.blocks)
    executor.bind(ARENA, [memory[GUARD_BYTES:] for memory in live])
    truth = [memory.copy() for memory in live]
    for memory, spec, array in zip(truth[FIRST_PORT:], specs, inputs, strict=False):
        typed(memory[GUARD_BYTES:], spec)[...] = array
    ever = [np.zeros(memory.size, int) for memory in live]

    jobs = list(plan.numbered())
    for stage in sorted({job.prior_tiles for job in jobs}):
        written = [np.zeros(memory.size, int) for memory in live]
        read = [np.zeros(memory.size, bool) for memory in live]
        for job, first, _ in (job for job in jobs if job.prior_tiles == stage):
            for tile in range(job.tiles):
                writes, reads = footprint(job, tile)
                for memory in live:
                    memory[:] = POISON
                for buffer, offsets in reads:
                    live[buffer][offsets] = truth[buffer][offsets]
                    read[buffer][offsets] = True
                expected = [memory.copy() for memory in live]
                executor.compute(first + tile)
                for buffer, offsets in writes:
                    expected[buffer][offsets] = truth[buffer][offsets] = live[buffer][offsets]
                    np.add.at(written[buffer], offsets, 1)
                expected[SCRATCH][GUARD_BYTES:] = live[SCRATCH][GUARD_BYTES:]
                assert all(map(np.array_equal, live, expected)), "a tile wrote outside its box"
        for counts, was_read, total in zip(written, read, ever, strict=True):
            assert counts.max() <= 1, "tiles overlap"
            assert not counts[was_read].any(), "a stage writes over its own inputs"
            total += counts

    first_output = FIRST_PORT + len(plan.inputs)
    assert not any(total.any() for total in ever[FIRST_PORT:first_output]), "an input was changed"
    assert all((total[GUARD_BYTES:] == 1).all() for total in ever[first_output:]), "not covered"
    outputs = zip(truth[first_output:], plan.outputs.values(), strict=True)
    return [typed(memory[GUARD_BYTES:], spec) for memory, spec in outputs]
