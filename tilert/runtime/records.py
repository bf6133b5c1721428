"""Writes a Plan as the records that the native driver reads, with this process's addresses."""

from collections.abc import Mapping

import numpy as np

from tilert.jit.compiler import address_of
from tilert.region import Array
from tilert.runtime.driver import CallRecord, JobRecord, Patch
from tilert.runtime.program import WorkerProgram
from tilert.scheduler.plan import Call, NumberedJob

WORD_BYTES = 8
"""The size of a field of a record, which is an int64."""


class DriverRecords:
    """One array of int64 words that holds a plan's JobRecords, and all that they point to.

    `driver.py` defines the fields. The addresses in the array are valid while this object lives.
    """

    def __init__(self, worker_program: WorkerProgram, constants: Mapping[bytes, Array]) -> None:
        self._functions = {kernel: address_of(code) for kernel, code in worker_program.code.items()}
        self._constants = {key: data.ctypes.data for key, data in constants.items()}
        self._tables: dict[int, int] = {}
        jobs = list(worker_program.plan.numbered())
        self._words = [0] * (len(jobs) * JobRecord.WORDS)
        self._references: list[int] = []
        """The indices of the words that point to other words. Each holds an index until the array
        is made, and an address from then on."""
        self.block_words = 0
        """The most words of arguments that any kernel of the plan takes."""
        calls = [self._add_job(number * JobRecord.WORDS, job) for number, job in enumerate(jobs)]

        self._array = np.array(self._words, np.int64)
        self.jobs: int = self._array.ctypes.data
        """The address of the first job's record."""
        self._array[self._references] = self._array[self._references] * WORD_BYTES + self.jobs
        self._calls = [self.jobs + index * WORD_BYTES for index in calls]
        del self._words, self._references

    def call(self, job: int, call: int) -> int:
        """The address of a CallRecord, given the job's number and the call's index in the job."""
        return self._calls[job] + call * CallRecord.WORDS * WORD_BYTES

    def _append(self, field: int, words: list[int]) -> int:
        """Adds `words` at the end, points the word at index `field` to them, and returns where."""
        start = self._words[field] = len(self._words)
        self._references.append(field)
        self._words += words
        return start

    def _add_job(self, record: int, numbered: NumberedJob) -> int:
        """Fills the JobRecord at index `record`. Returns the index of its first CallRecord."""
        job, words = numbered.job, self._words
        words[record + JobRecord.FIRST] = numbered.first
        words[record + JobRecord.END] = numbered.first + job.tiles
        words[record + JobRecord.PRIOR_TILES] = numbered.prior_tiles
        words[record + JobRecord.MICROSECONDS] = job.tile_microseconds
        words[record + JobRecord.RANK] = len(job.grid)
        words[record + JobRecord.AXIS], words[record + JobRecord.STEPS] = job.axis, job.steps
        self._append(record + JobRecord.GRID, list(job.grid))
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
        patches: list[int] = []
        for (buffer, layout, spec), (fixed, cuts, shifts) in zip(
            call.places, call.boxes, strict=True
        ):
            itemsize, rank, word = spec.dtype.itemsize, len(fixed), len(block)
            strides = [0 if n == 1 else s for n, s in zip(spec.shape, layout.strides, strict=True)]
            cell = sum([span.cell * stride for span, stride in zip(fixed, strides, strict=True)])
            address = (layout.offset + cell) * itemsize
            if isinstance(buffer, bytes):
                address += self._constants[buffer]
            else:
                bases += word, buffer
            block += address, *[s.start for s in fixed], *[s.size for s in fixed], *strides
            for axis, grid_axis, spans in cuts:
                table = self._address(spans)
                patches += word + 1 + axis, grid_axis, 1, table
                patches += word + 1 + rank + axis, grid_axis, 1, table + WORD_BYTES
                patches += word, grid_axis, strides[axis] * itemsize, table + 2 * WORD_BYTES
            for _, grid_axis, spans in shifts:
                patches += word, grid_axis, itemsize, self._address(spans) + 2 * WORD_BYTES

        self.block_words = max(self.block_words, len(block))
        self._words[record + CallRecord.FUNCTION] = self._functions[call.launch.kernel]
        rank = self._words[record + CallRecord.RANK] = call.places[0].spec.rank
        self._words[record + CallRecord.SIZES] = len(call.launch.parameters) + 1 + rank
        self._words[record + CallRecord.BLOCK_WORDS] = len(block)
        self._words[record + CallRecord.BASE_COUNT] = len(bases) // 2
        self._words[record + CallRecord.PATCH_COUNT] = len(patches) // Patch.WORDS
        self._append(record + CallRecord.BLOCK, block)
        self._append(record + CallRecord.BASES, bases)
        self._append(record + CallRecord.PATCHES, patches)

    def _address(self, table: Array) -> int:
        """A table's address. It is cached, since calls share tables and NumPy is slow to tell."""
        if id(table) not in self._tables:
            self._tables[id(table)] = table.ctypes.data
        return self._tables[id(table)]
