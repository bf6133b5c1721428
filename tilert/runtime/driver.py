"""The loop that claims tiles and calls their kernels, so that no Python runs between tiles.

Tiles are numbered through the whole run, stage after stage. The claim word holds the run's number
and the next tile, and so its stage. A tile may be claimed once the count of finished tiles covers
all earlier stages: workers wait for tiles, never for each other, and hold no lock. A late worker
finds another run's number in the word, and leaves. A run that is resumed after a worker's death
goes over tiles that are done and counted already, and these are skipped.

A kernel's arguments are a sum of terms that each depend on one axis of the grid, so they are kept
as a fixed block and a few patches. `pool/link.py` writes the records that are read here.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

from tilert.dtypes import UINT8
from tilert.jit.kernel import Kernel

if TYPE_CHECKING:
    from tilert.jit.ir_builder import IrBuilder
    from tilert.jit.values import Number, Pointer

TILE_BITS = 40
RUN_BITS = 16
"""That leaves the top byte of the claim word, which the caller sets to close a run."""
PAUSE_MICROSECONDS = 20_000
"""After about this much work the driver returns, so that Python can see a signal or a deadline."""
BUSY_SPINS = 100
"""A few microseconds. After that a waiting worker offers its core to whoever has the tile."""


class Control(IntEnum):
    """The shared words, each on a pair of cache lines of its own."""

    CLAIM = 0
    FINISHED = 16
    WORDS = 32


class TileState(IntEnum):
    """A tile's done byte, which starts at 0."""

    DONE = 1
    BEGUN = 2  # only in fixed shares, where there is no claim to tell that


class Frame(IntEnum):
    """The driver's arguments, which it updates."""

    CONTROL = 0
    DONE = 1  # a byte for each tile
    RUN = 2
    TILES = 3
    JOB = 4  # the record of the job that it last looked at
    BASES = 5  # the address of each buffer
    BLOCK = 6  # room for a kernel's arguments
    POSITION = 7  # room for a position on a grid
    YIELD = 8  # the address of sched_yield, or 0
    SPINS = 9  # how often to look at the count before giving up
    STEPPED = 10  # whether to leave every tile to Python
    COMPLETED = 11  # the tile that Python has just computed, or -1
    CALLS = 12  # for `Invoke`: the first record, and how many
    CALL_COUNT = 13
    WORDS = 14


class JobRecord(IntEnum):
    FIRST = 0
    END = 1
    PRIOR_TILES = 2
    MICROSECONDS = 3
    GRID = 4
    RANK = 5
    CALLS = 6
    CALL_COUNT = 7  # 0 if any of its kernels is NumPy's
    AXIS = 8
    STEPS = 9
    WORDS = 10


class CallRecord(IntEnum):
    FUNCTION = 0
    BLOCK = 1
    BLOCK_WORDS = 2
    BASES = 3  # pairs of a word and the buffer whose address is added to it
    BASE_COUNT = 4
    PATCHES = 5
    PATCH_COUNT = 6
    SIZES = 7  # the word at which the output's sizes begin
    RANK = 8
    WORDS = 9


class Patch(IntEnum):
    """block[WORD] += FACTOR * COLUMN[position[GRID_AXIS] * ROW_WORDS]"""

    WORD = 0
    GRID_AXIS = 1
    FACTOR = 2
    COLUMN = 3
    WORDS = 4


ROW_WORDS = 3
"""The width of a table of spans."""


class Outcome(IntEnum):
    """What the driver returns, when it is not the number of a claimed tile for Python."""

    OVER = -1  # nothing is left to claim
    LAST = -2  # and this worker finished the run's last tile
    WAITING = -3
    PAUSED = -4


@dataclass(frozen=True)
class Driver(Kernel):
    def emit(self, k: "IrBuilder") -> None:
        frame = k.arguments
        claim = frame.follow(Frame.CONTROL) + Control.CLAIM
        finished = frame.follow(Frame.CONTROL) + Control.FINISHED
        spins, worked = k.variable(k.lift(0)), k.variable(k.lift(0))

        def complete(tile: "Number") -> None:
            (frame.follow(Frame.DONE, UINT8) + tile).release(TileState.DONE)
            with k.when((finished.fetch_add(1) + 1).equals(frame[Frame.TILES])):
                k.leave(Outcome.LAST)

        completed = frame[Frame.COMPLETED]
        frame[Frame.COMPLETED] = -1
        with k.when(completed >= 0):
            complete(completed)

        with k.repeat():
            word = claim.acquire()
            tile = word & ((1 << TILE_BITS) - 1)
            with k.when(
                (word >> TILE_BITS).differs(frame[Frame.RUN]) | (tile >= frame[Frame.TILES])
            ):
                k.leave(Outcome.OVER)
            job = _find_job(k, tile)
            for ready in k.branches(finished.acquire() >= job[JobRecord.PRIOR_TILES]):
                if not ready:
                    spins.value += 1
                    _wait(k, spins.value)
                    continue
                # If the swap succeeds, the word was current, and so this byte was the tile's.
                is_new = frame.follow(Frame.DONE, UINT8)[tile].equals(0)
                with k.when(claim.swap_if(word, word + 1) & is_new):
                    with k.when(
                        job[JobRecord.CALL_COUNT].equals(0) | frame[Frame.STEPPED].differs(0)
                    ):
                        k.leave(tile)
                    _run_tile(k, job, tile)
                    complete(tile)
                    spins.value = k.lift(0)
                    worked.value += job[JobRecord.MICROSECONDS]
                    with k.when(worked.value > PAUSE_MICROSECONDS):
                        k.leave(Outcome.PAUSED)


@dataclass(frozen=True)
class Invoke(Kernel):
    """Makes the frame's calls, at the frame's position."""

    def emit(self, k: "IrBuilder") -> None:
        _invoke_all(k, k.arguments.follow(Frame.CALLS), k.arguments[Frame.CALL_COUNT])


def _find_job(k: "IrBuilder", tile: "Number") -> "Pointer":
    frame = k.arguments
    with k.repeat() as again:
        job = frame.follow(Frame.JOB)
        past = tile >= job[JobRecord.END]
        frame[Frame.JOB] = (job + past.choose(k.lift(JobRecord.WORDS), 0)).address()
        again.append(past)
    return job


def _wait(k: "IrBuilder", spins: "Number") -> None:
    frame = k.arguments
    with k.when(spins > frame[Frame.SPINS]):
        k.leave(Outcome.WAITING)
    k.relax()
    with k.when((spins > BUSY_SPINS) & frame[Frame.YIELD].differs(0)):
        k.call(frame.follow(Frame.YIELD), frame, k.workspace)


def _run_tile(k: "IrBuilder", job: "Pointer", tile: "Number") -> None:
    position, grid = k.arguments.follow(Frame.POSITION), job.follow(JobRecord.GRID)
    rest = k.variable(tile - job[JobRecord.FIRST])
    with k.loop(job[JobRecord.RANK]) as back:
        axis = job[JobRecord.RANK] - 1 - back
        position[axis] = rest.value % grid[axis]
        rest.value //= grid[axis]
    first = position[job[JobRecord.AXIS]] * job[JobRecord.STEPS]
    with k.loop(job[JobRecord.STEPS]) as step:
        position[job[JobRecord.AXIS]] = first + step
        _invoke_all(k, job.follow(JobRecord.CALLS), job[JobRecord.CALL_COUNT])


def _invoke_all(k: "IrBuilder", calls: "Pointer", count: "Number") -> None:
    with k.loop(count) as number:
        _invoke(k, calls + number * CallRecord.WORDS)


def _invoke(k: "IrBuilder", call: "Pointer") -> None:
    frame = k.arguments
    block, position = frame.follow(Frame.BLOCK), frame.follow(Frame.POSITION)
    k.move(block, call.follow(CallRecord.BLOCK), call[CallRecord.BLOCK_WORDS] * 8)
    with k.loop(call[CallRecord.BASE_COUNT]) as number:
        pair = call.follow(CallRecord.BASES) + 2 * number
        block[pair[0]] += frame.follow(Frame.BASES)[pair[1]]
    with k.loop(call[CallRecord.PATCH_COUNT]) as number:
        patch = call.follow(CallRecord.PATCHES) + number * Patch.WORDS
        term = patch.follow(Patch.COLUMN)[position[patch[Patch.GRID_AXIS]] * ROW_WORDS]
        block[patch[Patch.WORD]] += term * patch[Patch.FACTOR]
    least = k.variable(k.lift(1))
    with k.loop(call[CallRecord.RANK]) as axis:
        least.value = least.value.at_most(block[call[CallRecord.SIZES] + axis])
    with k.when(least.value > 0):  # a link of a chain may have nothing to do at some steps
        k.call(call.follow(CallRecord.FUNCTION), block, k.workspace)
