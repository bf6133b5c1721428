"""Computes a Plan's tiles in the current thread, which may be a worker's or the caller's."""

import ctypes
import sys
import time
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tilert.jit.compiler import KernelFunction, address_of
from tilert.jit.kernel import Kernel
from tilert.region import Array, Shape, Tile
from tilert.runtime.constants import Pause
from tilert.runtime.driver import Driver, Frame, Invoke, Outcome
from tilert.runtime.memory import MemoryBlock
from tilert.runtime.program import WorkerProgram
from tilert.runtime.records import LoadedRecords, Target
from tilert.runtime.worker_plan import Slot
from tilert.scheduler.plan import SCRATCH, Boxes, Call, Label, Place
from tilert.sizes import map_sizes

SPINS = 4000
"""How often the driver reads the finished count before a waiting worker goes to sleep. That takes a
millisecond or two, which covers the end of most stages."""
NAP_SECONDS = 100e-6
"""How long a waiting worker then sleeps between looks at the count."""

LONG_TILE_SECONDS = 0.1
"""If a plan has a tile that is estimated to take longer than this, and the run has a `pause`
function, Python makes the steps of its tiles, so that it can call `pause` between them."""

KEPT_VIEWS = 1024
"""For how many NumPy calls the views of their boxes are kept, until the buffers change."""

# These are plain ints, since looking up a member of an enum takes as long as calling a kernel.
_RUN, _JOB, _COMPLETED, _SPINS = map(int, (Frame.RUN, Frame.JOB, Frame.COMPLETED, Frame.SPINS))
_STEPPED, _CALLS, _CALL_COUNT = map(int, (Frame.STEPPED, Frame.CALLS, Frame.CALL_COUNT))
_ENDS = int(Outcome.LAST), int(Outcome.OVER)
_NOTHING: Array = np.empty(0, np.uint8)


class Timing(NamedTuple):
    """When one kernel call began and ended, by `time.perf_counter_ns`, which all processes share.

    `tile` and `job` are numbers within the run, and `call` is an index into the job's calls.
    """

    tile: int
    job: int
    call: int
    start: int
    stop: int


class TileFailure(Exception):
    """A NumPy kernel raised. `label` names its node, and `__cause__` is what it raised."""

    def __init__(self, label: Label) -> None:
        super().__init__(label)
        self.label = label


class Executor:
    """One program, loaded into this process and ready to compute tiles in the buffers it is given.

    One thread at a time may use it.
    """

    def __init__(
        self,
        worker_program: WorkerProgram,
        blocks: Mapping[str, MemoryBlock],
        constants: Mapping[bytes, Array] | None = None,
    ) -> None:
        """`constants` are dense arrays, for those that the program does not have in `blocks`."""
        self.worker_program, plan = worker_program, worker_program.plan
        self.timings: list[Timing] | None = None
        """If this is a list, every call is timed and added to it."""
        self._jobs = plan.jobs
        self._has_long_tiles = any(x.job.tile_seconds > LONG_TILE_SECONDS for x in self._jobs)
        self._first_tiles = [job.first for job in self._jobs]
        self._constants = {key: x.within(blocks) for key, x in worker_program.constants.items()}
        self._constants.update(constants or {})
        for key, (itemsize, slots) in plan.size_tensors.items():
            self._constants[key] = np.empty(len(slots), f"i{itemsize}")
        self._buffers = [_NOTHING] * plan.buffers
        self._starts = [0] * plan.buffers
        self._bases = _words(len(self._buffers))
        self._numbers = b""
        self._resized: dict[int, Call] = {}
        """The NumPy calls that have been given the numbers of the shape, by their template's id."""
        self._views: dict[tuple[int, Shape], list[Tile]] = {}
        """The output and the inputs of NumPy calls, by the call's id and its position."""
        self._batches: dict[tuple[int, bool], list[tuple[int, int]]] = {}
        self.has_driver = Driver() in worker_program.code
        if self.has_driver:
            self._prepare_driver()

    def resize(self, numbers: bytes) -> None:
        """Sets the shape of a flexible plan, given as the int64 that its slots stand for."""
        if numbers != self._numbers:
            self._numbers, self._resized = b"", {}  # A Ctrl-C may leave the work half done.
            self._views.clear()
            words = np.frombuffer(numbers, np.int64)
            for key, (_, slots) in self.worker_program.plan.size_tensors.items():
                self._constants[key][:] = words[slots]
            if self.has_driver:
                self._records.resize(words)
            self._numbers = numbers

    def bind(self, first: int, buffers: Sequence[Array]) -> None:
        """Sets the buffers numbered from `first` on. Each is a dense, aligned array of any type."""
        self._views.clear()
        for number, buffer in enumerate(buffers, first):
            self._buffers[number], self._starts[number] = buffer, 0
            self._bases[number] = buffer.ctypes.data

    def bind_within(self, blocks: Sequence[Array], starts: Sequence[int]) -> None:
        """Sets all buffers. Each begins at a byte of a block, and most share their block."""
        self._views.clear()
        distinct = {id(block): block for block in blocks}
        addresses = {key: block.ctypes.data for key, block in distinct.items()}
        self._buffers[:], self._starts[:] = blocks, starts
        self._bases[:] = [addresses[id(x)] + n for x, n in zip(blocks, starts, strict=True)]

    def unbind(self, first: int) -> None:
        """Drops the buffers numbered from `first` on, so that their memory can be freed."""
        self._views.clear()
        self._buffers[first:] = [_NOTHING] * (len(self._buffers) - first)

    def attach(self, control: Array, done: Array) -> None:
        """Tells the driver where the Control words and the done bytes are.

        Only their addresses are kept, so the caller must keep both arrays alive.
        """
        self._frame[Frame.CONTROL], self._frame[Frame.DONE] = control.ctypes.data, done.ctypes.data

    def drive(self, run: int, pause: Pause | None = None) -> bool:
        """Claims and computes tiles of the run numbered `run`, until none is left to claim.

        Returns whether this thread finished the last tile. `pause` is called whenever the native
        driver returns to Python, and may raise.
        """
        frame = self._frame
        frame[_RUN], frame[_JOB] = run, self._records.jobs
        frame[_COMPLETED], frame[_SPINS] = -1, SPINS
        frame[_STEPPED] = self.timings is not None or (pause is not None and self._has_long_tiles)
        while (outcome := self._drive(frame, self._bases[SCRATCH])) not in _ENDS:
            frame[_SPINS] = 0 if outcome == Outcome.WAITING else SPINS
            if outcome == Outcome.WAITING:
                time.sleep(NAP_SECONDS)
            elif outcome >= 0:
                self.compute(outcome, pause)
                frame[_COMPLETED] = outcome
            if pause:
                pause()
        return bool(outcome == _ENDS[0])

    def compute(self, tile: int, pause: Pause | None = None) -> None:
        """Computes one tile, given its number in the run, and calls `pause` after each step."""
        number = bisect_right(self._first_tiles, tile) - 1
        job, first, _ = self._jobs[number]
        calls = self.worker_program.plan.calls[number]
        together = self.timings is None
        if (batches := self._batches.get((number, together))) is None:
            batches = self._batches[number, together] = _batches(calls, together=together)
        for position in job.positions(tile - first):
            for index, count in batches:
                start = time.perf_counter_ns()
                if _is_native(calls[index]):
                    self._position[: len(position)] = list(position)
                    self._frame[_CALLS] = self._records.call(number, index)
                    self._frame[_CALL_COUNT] = count
                    if refused := self._invoke(self._frame, self._bases[SCRATCH]):
                        self._call_numpy(calls[index + refused - 1], position)
                        raise AssertionError("NumPy took what a native kernel refused")
                else:
                    self._call_numpy(calls[index], position)
                if self.timings is not None:
                    self.timings.append(Timing(tile, number, index, start, time.perf_counter_ns()))
            if pause:
                pause()

    def _call_numpy(self, call: Call | None, position: Shape) -> None:
        assert call
        key = id(call), position
        if self._numbers:
            if id(call) not in self._resized:
                numbers = memoryview(self._numbers).cast("q")
                self._resized[id(call)] = map_sizes(lambda x: numbers[x.position], call, Slot)
            call = self._resized[id(call)]
        if (tiles := self._views.get(key)) is None:
            tiles = [self._tile(*x, position) for x in zip(call.places, call.boxes, strict=True)]
            for tile in tiles[1:]:
                tile.data.flags.writeable = False
            # A custom operator might change the shape of a view that it is given.
            if len(self._views) < KEPT_VIEWS and not call.op.untrusted:
                self._views[key] = tiles
        if not tiles[0].data.size:
            return
        try:
            with np.errstate(all="ignore"):
                call.op.compute(*tiles)
        except Exception as error:
            raise TileFailure(call.label) from error

    def _tile(self, place: Place, boxes: Boxes, position: Shape) -> Tile:
        """The box of one tensor at a position on the grid, as a NumPy view of its buffer."""
        buffer, (offset, strides), (whole, dtype) = place
        spans = boxes.spans(position)
        origin, shape, cells = zip(*spans, strict=True) if spans else ((), (), ())
        if 0 in shape:
            return Tile(np.empty(shape, dtype), origin, whole)
        if isinstance(buffer, bytes):
            data, start = self._constants[buffer], 0
        else:
            data, start = self._buffers[buffer], self._starts[buffer]
        offset += sum([cell * stride for cell, stride in zip(cells, strides, strict=True)])
        offset += boxes.shift(position)
        size = dtype.itemsize
        view = np.ndarray(shape, dtype, data, start + offset * size, [n * size for n in strides])
        return Tile(view, origin, whole)

    def _prepare_driver(self) -> None:
        """Writes the driver's records, and the fields of its frame that no run changes."""
        code, records = self.worker_program.code, self.worker_program.plan.records

        def address(target: Target) -> int:
            if isinstance(target, Kernel):
                return address_of(code[target])
            assert target is not None
            return (self._constants[target] if isinstance(target, bytes) else target).ctypes.data

        self._records = LoadedRecords(records, address)
        self._drive, self._invoke = (
            KernelFunction(address_of(code[k])) for k in (Driver(), Invoke())
        )
        self._block = _words(records.block_words)
        self._position = _words(max([1, *(len(job.grid) for job, _, _ in self._jobs)]))
        frame = self._frame = _words(Frame.WORDS)
        frame[Frame.TILES] = sum(job.tiles for job, _, _ in self._jobs)
        frame[Frame.BASES] = ctypes.addressof(self._bases)
        frame[Frame.BLOCK] = ctypes.addressof(self._block)
        frame[Frame.POSITION] = ctypes.addressof(self._position)
        frame[Frame.YIELD] = _yield_address()


def _is_native(call: Call | None) -> bool:
    return call is None or call.launch is not None


def _batches(calls: Sequence[Call | None], *, together: bool) -> list[tuple[int, int]]:
    """Groups a job's calls into batches, each given as the index of its first call and a count.

    If `together`, consecutive native calls share a batch, and so cost one call from Python.
    """
    batches: list[tuple[int, int]] = []
    for index, call in enumerate(calls):
        if together and index and _is_native(call) and _is_native(calls[index - 1]):
            batches[-1] = batches[-1][0], batches[-1][1] + 1
        else:
            batches.append((index, 1))
    return batches


def _words(count: int) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * count)()


@cache
def _yield_address() -> int:
    """The address of the system's function that offers this thread's core to another."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
