"""Gets every tile of one run computed, replacing the workers that die on the way.

A tile writes only its own cells, from tensors that stay as they are until its stage has ended, so
it can be computed again. After a death, the caller stops further claims, waits for the survivors to
finish their tiles, and resumes from the first tile that is not done. It goes by the done bytes,
since a worker may die before it counts a tile. `runtime/driver.py` has an example.
"""

from collections import Counter

import numpy as np

from tilert.errors import RunTimeout, WorkerError
from tilert.pool import channel
from tilert.pool.claims import Claims
from tilert.pool.group import WorkerDied, WorkerGroup
from tilert.pool.process import Death, Worker
from tilert.pool.transfer import Transfer
from tilert.pool.uploads import Uploads
from tilert.runtime.context import RunContext
from tilert.runtime.driver import TileState
from tilert.runtime.program import Program

MAX_DEATHS = 3
"""A run fails once one tile has killed this many workers, or new workers have died this many times
in a row before any tile. So many deaths are taken to be no accident."""


class Dispatch:
    """One run of one program in workers, from sending the program to the end of the last tile."""

    def __init__(
        self,
        group: WorkerGroup,
        workers: int,
        uploads: Uploads,
        claims: Claims,
        program: Program,
        transfer: Transfer,
        context: RunContext,
    ) -> None:
        """The group is brought up to so many `workers`, which may be fewer than the plan's."""
        self._group, self._workers, self._uploads, self._claims = group, workers, uploads, claims
        self._program, self._transfer, self._context = program, transfer, context
        self._first = self._finished = 0
        """The first tile that was not done at the last recovery, and how many tiles were done."""
        self._is_open = False
        """Whether the run has been opened, so that workers may be computing tiles."""
        self._deaths_by_tile: Counter[int] = Counter()
        """For each tile, how many workers have died while they had it."""
        self._failed_starts = 0
        """How many recoveries in a row followed a new worker's death, with no tile lost or done."""
        self.recovered = False
        """Whether any worker has died during the run."""

    def complete(self) -> None:
        """Has all tiles computed, or raises. Either way, no worker is in a tile afterwards."""
        self._transfer.done.fill(0)
        try:
            failure = self._run_with_recovery()
        except RunTimeout:
            self._cancel()
            raise
        except BaseException:  # A message may have broken off, so no worker can be kept.
            self._group.stop()
            raise
        if failure:
            if failure.is_worker_usable:
                self._cancel()
            else:
                self._group.stop()
            raise failure.error
        self._context.report(self._program, self._transfer.done.size)

    def _run_with_recovery(self) -> channel.Failed | None:
        """Makes attempts until all tiles are done (None), or a worker reports a failure."""
        while True:
            try:
                return self._attempt()
            except WorkerDied as died:
                first = died.death
            self._claims.close()
            _, others, failures = self._group.park(self._context)
            if failures:
                return failures[0]
            self._recover([first, *others])
            if self._finished == self._transfer.done.size:
                return None

    def _attempt(self) -> channel.Failed | None:
        """Starts and prepares the workers, opens the run, and waits for its end.

        Returns a worker's report of a failure, if there is one. Raises WorkerDied if one dies.
        """
        group, program, context = self._group, self._program, self._context
        workers = group.ensure_workers(self._workers)
        control, timed = self._claims.block, context.timed_plans is not None
        shape = program.numbers, program.plan.scratch_bytes
        places = self._transfer.names, self._transfer.starts
        binding = channel.Bind(program.executable.number, *shape, *places, control.name, timed)
        if unbound := [worker for worker in workers if worker.binding != binding]:
            blocks = {control.name: control} | self._transfer.blocks
            if failure := self._uploads.send(workers, program.executable, blocks, context):
                return failure
            # The upload may have sent any worker a Forget, which undoes its binding.
            unbound = [worker for worker in workers if worker.binding != binding]
        self._is_open = True
        run = self._claims.open(self._first, self._finished)
        start = channel.encode_number(run) if program.executable.has_driver else b""
        bind = channel.encode(binding) if unbound else b""
        for worker in workers:
            group.send(worker, bind + start if worker in unbound else start, context)
            worker.binding = binding
        return (
            self._await_answers(1)
            if program.executable.has_driver
            else self._run_in_shares(workers)
        )

    def _run_in_shares(self, workers: list[Worker]) -> channel.Failed | None:
        """Runs without a driver: for each stage, each worker is sent a fixed share of the tiles."""
        end = 0
        for stage in self._program.plan.stages:
            first, end = max(end, self._first), end + sum(job.tiles for job in stage)
            busy = workers[: max(end - first, 0)]
            for tile, worker in enumerate(busy, first):
                share = channel.Share(range(tile, end, len(busy)))
                self._group.send(worker, channel.encode(share), self._context)
            if failure := self._await_answers(len(busy)):
                return failure
            self._report()
        return None

    def _await_answers(self, answers: int) -> channel.Failed | None:
        """Waits for so many FINISHED messages, or for the first report of a failure."""
        while answers:
            _, message = self._group.receive(self._context, self._report)
            if isinstance(message, channel.Failed):
                return message
            answers -= isinstance(message, int)
        return None

    def _report(self) -> None:
        if self._context.progress:
            finished = (
                self._claims.finished if self._program.executable.has_driver else self._count_done()
            )
            self._context.report(self._program, finished)

    def _count_done(self) -> int:
        return int(np.count_nonzero(self._transfer.done == TileState.DONE))

    def _cancel(self) -> None:
        """Ends the run early. Workers are kept if they soon leave it, or had not yet begun it."""
        if self._is_open:
            self._claims.close()
            self._group.do_or_stop(self._group.park)

    def _recover(self, deaths: list[Death]) -> None:
        """Works out where to resume, once the survivors are parked. Raises after MAX_DEATHS."""
        done, before = self._transfer.done, self._finished
        causes = "; ".join(dict.fromkeys(f"a worker {death.cause}" for death in deaths))
        lost = self._lost_tiles()
        done[lost] = 0
        self._first, self._finished = int(done.argmin()), self._count_done()
        self._is_open, self.recovered = False, True
        self._deaths_by_tile.update(lost)
        for tile, count in self._deaths_by_tile.items():
            if count >= MAX_DEATHS:
                nodes = self._node_names(tile)
                raise WorkerError(f"a tile of {nodes} has killed {MAX_DEATHS} workers: {causes}")
        if lost or self._finished > before:
            self._failed_starts = 0
        elif any(death.started >= self._context.started for death in deaths):
            self._failed_starts += 1
        if self._failed_starts >= MAX_DEATHS:
            raise WorkerError(
                f"new workers died {MAX_DEATHS} times in a row before their first tile: "
                f"{causes}. See their standard error; workers=0 needs none."
            )

    def _lost_tiles(self) -> list[int]:
        """The tiles that the dead workers had begun and not finished."""
        done = self._transfer.done
        if self._is_open and self._program.executable.has_driver:
            return np.flatnonzero(done[: self._claims.claimed] == 0).tolist()
        return np.flatnonzero(done == TileState.BEGUN).tolist()

    def _node_names(self, tile: int) -> str:
        """Names all nodes of a tile's job, since any call of a chain may have been at fault."""
        job = next(x.job for x in self._program.plan.numbered() if tile < x.first + x.job.tiles)
        return " or ".join(dict.fromkeys(str(call.label) for call in job.calls))
