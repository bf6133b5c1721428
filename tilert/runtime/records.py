"""Writes a Plan as the records that the native driver reads. `driver.py` defines their fields."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tilert.jit.kernel import Kernel
from tilert.region import Array
from tilert.runtime.driver import CallRecord, JobRecord, Patch
from tilert.scheduler.plan import Call, NumberedJob, Plan
from tilert.sizes import Size

WORD_BYTES = 8
"""The size of a field of a record, which is an int64."""

Target = Kernel | bytes | Array | None
"""What a word may point into: a kernel, a constant by its key, a table, or the records."""


class Records(NamedTuple):
    """A plan's JobRecords and all that they point to, as words that any process can load.

    The arrays are held as the bytes of int64, which a pickle keeps inside itself.
    """

    words: bytes
    targets: tuple[Target, ...]
    pointers: bytes
    """Pairs of a word's index and a target's. The word holds a byte offset into the target."""
    variables: bytes
    """Pairs of a word's index and a slot: the word gains that number of the run's shape."""
    calls: tuple[int, ...]
    """The index of each job's first CallRecord."""
    block_words: int
    """The most words of arguments that any kernel of the plan takes."""


class LoadedRecords:
    """Records with this process's addresses, which are valid while this object lives."""

    def __init__(self, records: Records, address_of: Callable[[Target], int]) -> None:
        self._calls = records.calls
        words = self._words = np.frombuffer(records.words, np.int64).copy()
        self.jobs: int = words.ctypes.data
        """The address of the first job's record."""
        addresses = [self.jobs if x is None else address_of(x) for x in records.targets]
        indices, targets = _pairs(records.pointers)
        words[indices] += np.array(addresses, np.int64)[targets]
        self._varying, self._slots = _pairs(records.variables)
        self._constant_parts = words[self._varying]

    def resize(self, numbers: Array) -> None:
        """Writes the words that depend on the shape."""
        self._words[self._varying] = self._constant_parts + numbers[self._slots]

    def call(self, job: int, call: int) -> int:
        """The address of a CallRecord, given the job's number and the call's index in the job."""
        return self.jobs + (self._calls[job] + call * CallRecord.WORDS) * WORD_BYTES


def write_records(plan: Plan, slot_of: Callable[[Size], int]) -> Records:
    """`slot_of` tells where a Size of a flexible plan will be among the numbers of a shape."""
    jobs = list(plan.numbered())
    writer = _Writer(len(jobs) * JobRecord.WORDS)
    calls = [writer.add_job(number * JobRecord.WORDS, job) for number, job in enumerate(jobs)]
    words, variables = writer.words, list[int]()
    for index, word in enumerate(words):
        if isinstance(word, Size):
            variables += index, slot_of(word)
            words[index] = 0
    targets = tuple(target for _, target in writer.targets.values())
    arrays = _packed(words), targets, _packed(writer.pointers), _packed(variables)
    return Records(*arrays, tuple(calls), writer.block_words)


class _Writer:
    def __init__(self, job_words: int) -> None:
        self.words = [0] * job_words
        self.pointers: list[int] = []
        self.targets: dict[Hashable, tuple[int, Target]] = {}
        self.block_words = 0
        self._inner_tables: dict[int, int] = {}
        """Where each table of formulas lies among the words, by its id."""

    def add_job(self, record: int, numbered: NumberedJob) -> int:
        """Fills the JobRecord at index `record`. Returns the index of its first CallRecord."""
        job, words = numbered.job, self.words
        words[record + JobRecord.FIRST] = numbered.first
        words[record + JobRecord.END] = numbered.first + job.tiles
        words[record + JobRecord.PRIOR_TILES] = numbered.prior_tiles
        words[record + JobRecord.MICROSECONDS] = job.tile_microseconds
        words[record + JobRecord.RANK] = len(job.grid)
        words[record + JobRecord.AXIS], words[record + JobRecord.STEPS] = job.axis, job.steps
        self._append(record + JobRecord.GRID, job.grid)
        if all(call.launch for call in job.calls):
            words[record + JobRecord.CALL_COUNT] = len(job.calls)
        calls = self._append(record + JobRecord.CALLS, [0] * (len(job.calls) * CallRecord.WORDS))
        for number, call in enumerate(job.calls):
            self._add_call(calls + number * CallRecord.WORDS, call)
        return calls

    def _add_call(self, record: int, call: Call) -> None:
        """Fills the CallRecord at index `record`, unless the call uses NumPy.

        A kernel's arguments are its parameters and then, for each tensor, the address of its box,
        the box's starts and sizes, and the strides. An axis that is cut gets three patches: for its
        start, for its size, and for the address.
        """
        if call.launch is None:
            return
        block = list(call.launch.parameters)
        bases: list[int] = []
        constants: list[tuple[int, bytes]] = []
        patches: list[tuple[int, int, int, Array, int]] = []
        for (buffer, layout, spec), (fixed, cuts, shifts) in zip(
            call.places, call.boxes, strict=True
        ):
            itemsize, rank, word = spec.dtype.itemsize, len(fixed), len(block)
            strides = [0 if n == 1 else s for n, s in zip(spec.shape, layout.strides, strict=True)]
            cell = sum([span.cell * stride for span, stride in zip(fixed, strides, strict=True)])
            if isinstance(buffer, bytes):
                constants.append((word, buffer))
            else:
                bases += word, buffer
            block.append((layout.offset + cell) * itemsize)
            block += *[s.start for s in fixed], *[s.size for s in fixed], *strides
            for axis, grid_axis, spans in cuts:
                patches.append((word + 1 + axis, grid_axis, 1, spans, 0))
                patches.append((word + 1 + rank + axis, grid_axis, 1, spans, 1))
                patches.append((word, grid_axis, strides[axis] * itemsize, spans, 2))
            patches += ((word, grid_axis, itemsize, spans, 2) for _, grid_axis, spans in shifts)

        self.block_words = max(self.block_words, len(block))
        self._point(record + CallRecord.FUNCTION, call.launch.kernel)
        rank = self.words[record + CallRecord.RANK] = call.places[0].spec.rank
        self.words[record + CallRecord.SIZES] = len(call.launch.parameters) + 1 + rank
        self.words[record + CallRecord.BLOCK_WORDS] = len(block)
        self.words[record + CallRecord.BASE_COUNT] = len(bases) // 2
        self.words[record + CallRecord.PATCH_COUNT] = len(patches)
        start = self._append(record + CallRecord.BLOCK, block)
        for word, key in constants:
            self._point(start + word, key)
        self._append(record + CallRecord.BASES, bases)
        start = self._append(record + CallRecord.PATCHES, [0] * (len(patches) * Patch.WORDS))
        for number, (word, grid_axis, factor, table, column) in enumerate(patches):
            patch = start + number * Patch.WORDS
            self.words[patch : patch + Patch.WORDS] = word, grid_axis, factor, column * WORD_BYTES
            self._point_into_table(patch + Patch.COLUMN, table)

    def _append(self, field: int, words: Sequence[int]) -> int:
        """Adds `words` at the end, points the word at index `field` to them, and returns where."""
        start = len(self.words)
        self.words[field] = start * WORD_BYTES
        self._point(field, None)
        self.words += words
        return start

    def _point(self, word: int, target: Target) -> None:
        key = id(target) if isinstance(target, np.ndarray) else target
        self.pointers += word, self.targets.setdefault(key, (len(self.targets), target))[0]

    def _point_into_table(self, word: int, table: Array) -> None:
        """A table of formulas becomes words of the records, since it differs for each shape."""
        if table.dtype != object:
            self._point(word, table)
            return
        if id(table) not in self._inner_tables:
            self._inner_tables[id(table)] = len(self.words)
            self.words += table.flat
        self.words[word] += self._inner_tables[id(table)] * WORD_BYTES
        self._point(word, None)


def _packed(words: list[int]) -> bytes:
    return np.array(words, np.int64).tobytes()


def _pairs(packed: bytes) -> Array:
    return np.frombuffer(packed, np.int64).reshape(-1, 2).T.copy()
