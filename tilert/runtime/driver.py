"""The native loop that claims tiles and calls their kernels, so that no Python runs between tiles.

Tiles are numbered through the whole run, stage after stage. All workers run this loop, and share:

    the claim word      the run's number, and the number of the next tile to be claimed
    the finished count  how many tiles have been computed
    the done bytes      one for each tile, set when it has been computed

A worker claims a tile by adding 1 to the claim word with a compare-and-swap. It may do so only once
the finished count covers all earlier stages, so a stage is a barrier, but nobody holds a lock.
After computing the tile, it sets the tile's done byte and then adds 1 to the count.

For example, workers A and B do run 7. Tiles 0 to 2 are its first stage, and 3 and 4 its second:

    event                                      claim word  finished  done bytes
    the caller opens the run                   (7, 0)      0         00000
    A claims tile 0, and B claims tile 1       (7, 2)      0         00000
    A finishes tile 0, and claims tile 2       (7, 3)      1         10000
    B finishes tile 1; tile 3 needs a count    (7, 3)      2         11000
      of 3, so B waits
    A finishes tile 2, and claims tile 3       (7, 4)      3         11100
    B claims tile 4                            (7, 5)      3         11100
    B finishes, finds no tile, and leaves      (7, 5)      4         11101
    A finishes last, and tells the caller      (7, 5)      5         11111

Suppose that A dies in tile 0 instead. B finishes tiles 1 and 2, and would wait for ever. The caller
sees A's socket close, and recovers (see `pool/dispatch.py`):

    B waits to claim tile 3                    (7, 3)      2         01100
    the caller closes the run, so B leaves it  (closed, 3) 2         01100
    the caller replaces A, and opens run 8     (8, 0)      2         01100
      at the first tile that is not done
    B claims tile 0                            (8, 1)      2         01100
    A claims tiles 1 and 2, and skips them     (8, 3)      2         01100
    B finishes tile 0, which frees stage two   (8, 3)      3         11100

The caller takes the new count from the done bytes, since a worker may die between setting its byte
and counting it. A worker that wakes late finds another run's number in the word, and leaves.

A kernel's arguments are a sum of terms that each depend on one axis of the grid, so a call keeps
them as a fixed block and a few patches. `records.py` writes the records that are read here. Each
enum of fields below gives the offsets of int64 words, and its WORDS is the total length.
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
"""The low bits of the claim word, which hold the number of the next tile."""
RUN_BITS = 16
"""The bits above those, which hold the run's number. That leaves the word's top byte, which the
caller sets to close a run."""
PAUSE_MICROSECONDS = 20_000
"""The estimated work after which the driver returns, so that Python can see a signal or timeout."""
BUSY_SPINS = 100
"""How often a waiting worker reads the finished count before it starts to yield its core, which the
worker that it waits for may need. So many reads take a few microseconds."""


class Control(IntEnum):
    """The words that workers share: the claim word and the finished count.

    Each has a pair of cache lines to itself.
    """

    CLAIM = 0
    FINISHED = 16
    WORDS = 32


class TileState(IntEnum):
    """The values of a tile's done byte, which starts at 0."""

    DONE = 1
    # Without a driver there is no claim word, so this shows which tile a dead worker had begun.
    BEGUN = 2


class Frame(IntEnum):
    """The fields of the driver's arguments. Each Executor has a frame, which the driver updates."""

    CONTROL = 0
    """The address of the Control words."""
    DONE = 1
    """The address of the done bytes."""
    RUN = 2
    """The number of the run that this worker was asked to join."""
    TILES = 3
    """How many tiles the run has."""
    JOB = 4
    """The address of the JobRecord that the driver looked at last. It only moves forward."""
    BASES = 5
    """The address of a table that holds the address of each buffer."""
    BLOCK = 6
    """The address of room for one kernel's arguments."""
    POSITION = 7
    """The address of room for a position on a job's grid."""
    YIELD = 8
    """The address of `sched_yield` or its equivalent, or 0."""
    SPINS = 9
    """How often to read the finished count in vain before returning WAITING."""
    STEPPED = 10
    """Whether to return every claimed tile to Python, which then makes its calls."""
    COMPLETED = 11
    """The tile that Python has just computed, for the driver to count, or -1."""
    CALLS = 12
    """For `Invoke`, the address of the first of CALL_COUNT CallRecords."""
    CALL_COUNT = 13
    WORDS = 14


class JobRecord(IntEnum):
    """The fields that describe one job. The records of a plan's jobs follow one another."""

    FIRST = 0
    END = 1
    """The job's tiles are those from FIRST up to, but not including, this number."""
    PRIOR_TILES = 2
    """The finished count at which the job may start: the tiles of all earlier stages."""
    MICROSECONDS = 3
    """The estimated time of one tile."""
    GRID = 4
    """The address of the grid's RANK sizes."""
    RANK = 5
    CALLS = 6
    CALL_COUNT = 7
    """How many CallRecords lie at CALLS. It is 0 if any call uses NumPy, and so needs Python."""
    AXIS = 8
    STEPS = 9
    """How many steps a tile takes along the grid's axis AXIS. Each step makes all the calls."""
    WORDS = 10


class CallRecord(IntEnum):
    """The fields that describe one call of a native kernel."""

    FUNCTION = 0
    BLOCK = 1
    """The address of the BLOCK_WORDS arguments, as they are before bases and patches are added."""
    BLOCK_WORDS = 2
    BASES = 3
    """The address of BASE_COUNT pairs: a word of the block, and the buffer whose address it
    gains."""
    BASE_COUNT = 4
    PATCHES = 5
    """The address of PATCH_COUNT Patches."""
    PATCH_COUNT = 6
    SIZES = 7
    """The word of the block at which the RANK sizes of the output's box begin."""
    RANK = 8
    WORDS = 9


class Patch(IntEnum):
    """The fields of a term that makes one argument of a kernel depend on the tile's position.

    block[WORD] += FACTOR * COLUMN[position[GRID_AXIS] * ROW_WORDS]
    """

    WORD = 0
    GRID_AXIS = 1
    FACTOR = 2
    COLUMN = 3
    WORDS = 4


ROW_WORDS = 3
"""The words in a row of a table of spans: a start, a size and a cell."""


class Outcome(IntEnum):
    """Why the driver returned. A result of 0 or more is a claimed tile, for Python to do.

    That is also so for a tile whose kernel has refused its data, since Python words the error.
    """

    OVER = -1
    """No tile is left to claim, or the run has been closed."""
    LAST = -2
    """This worker finished the run's last tile."""
    WAITING = -3
    """An earlier stage is still unfinished after Frame.SPINS looks."""
    PAUSED = -4
    """The driver has done PAUSE_MICROSECONDS of work, and should be called again."""


@dataclass(frozen=True)
class Driver(Kernel):
    """The kernel that claims and computes tiles. It takes a Frame, and returns an Outcome."""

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
                # The done byte is read before the swap. If the swap succeeds, the claim word was
                # still current, so the byte belonged to this run.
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
    """The kernel through which Python makes the frame's calls, at the frame's position.

    It returns 0, or n if the nth call refuses its data.
    """

    def emit(self, k: "IrBuilder") -> None:
        with k.loop(k.arguments[Frame.CALL_COUNT]) as number:
            _invoke(k, k.arguments.follow(Frame.CALLS) + number * CallRecord.WORDS, number + 1)


def _find_job(k: "IrBuilder", tile: "Number") -> "Pointer":
    """Emits code that moves Frame.JOB forward to the job that owns `tile`, and gives its record."""
    frame = k.arguments
    with k.repeat() as again:
        job = frame.follow(Frame.JOB)
        past = tile >= job[JobRecord.END]
        frame[Frame.JOB] = (job + past.choose(k.lift(JobRecord.WORDS), 0)).address()
        again.append(past)
    return job


def _wait(k: "IrBuilder", spins: "Number") -> None:
    """Emits one round of waiting for an earlier stage: spin at first, then yield, then return."""
    frame = k.arguments
    with k.when(spins > frame[Frame.SPINS]):
        k.leave(Outcome.WAITING)
    k.relax()
    with k.when((spins > BUSY_SPINS) & frame[Frame.YIELD].differs(0)):
        k.call(frame.follow(Frame.YIELD), frame, k.workspace)


def _run_tile(k: "IrBuilder", job: "Pointer", tile: "Number") -> None:
    """Emits code that finds a tile's position on the grid, and makes the calls of each step."""
    position, grid = k.arguments.follow(Frame.POSITION), job.follow(JobRecord.GRID)
    rest = k.variable(tile - job[JobRecord.FIRST])
    with k.loop(job[JobRecord.RANK]) as back:
        axis = job[JobRecord.RANK] - 1 - back
        position[axis] = rest.value % grid[axis]
        rest.value //= grid[axis]
    first = position[job[JobRecord.AXIS]] * job[JobRecord.STEPS]
    with k.loop(job[JobRecord.STEPS]) as step:
        position[job[JobRecord.AXIS]] = first + step
        with k.loop(job[JobRecord.CALL_COUNT]) as number:
            _invoke(k, job.follow(JobRecord.CALLS) + number * CallRecord.WORDS, tile)


def _invoke(k: "IrBuilder", call: "Pointer", refusal: "Number") -> None:
    """Emits code that works out one call's arguments for the frame's position, and calls it.

    If the kernel refuses its data, that code returns `refusal`.
    """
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
    with k.when(least.value > 0):  # A call in a chain may have an empty box at some steps.
        with k.when(k.call(call.follow(CallRecord.FUNCTION), block, k.workspace).differs(0)):
            k.leave(refusal)
