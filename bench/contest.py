"""Times engines against each other, each in a process of its own.

So each is held to its cores from the start, threads and workers included, and its memory is that
of its own process tree. Times go from the call to the returned arrays.
"""

import multiprocessing
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from bench.engines import ENGINES, Inputs, Run, difference
from bench.rounds import Key, alternate, on_cores, seconds, take_turn
from bench.sampler import peak_bytes, tree_bytes


class Failure(Exception):
    """An engine could not run a model, or gave another answer."""


class Task(NamedTuple):
    model: Any
    """A file's path, or a `tilert.Graph`."""
    inputs: Inputs
    tolerance: float
    """The largest `difference` that still counts as the same answer."""
    exact: list[np.ndarray] | None = None
    """For a quantised model, the outputs of its float original. One rounding that falls the other
    way changes many later ones, so engines are then compared by their `distance` from these, and
    `tolerance` is the share by which that may exceed the first engine's."""


class VaryingTask(NamedTuple):
    """A whole job of calls on shapes that the engine has not seen. See `varying.py`."""

    model: Any
    warm_up: Callable[[Run], Callable[[], list[np.ndarray]]]
    tolerance: float
    exact: list[np.ndarray] | None = None


@dataclass(frozen=True)
class Entry:
    engine: str
    threads: int
    """Or workers. It gets as many cores, if there are that many."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


class Result(NamedTuple):
    median_seconds: float
    p90_seconds: float
    calls: int
    peak_bytes: int | None
    difference: float
    """From the expected outputs."""


class Contender:
    def __init__(self, entry: Entry, task: Task | VaryingTask) -> None:
        """Returns once it has made its first call, or has warmed up for a VaryingTask."""
        context = multiprocessing.get_context("spawn")
        self._engine = entry.engine
        self._pipe, far_end = context.Pipe()
        arguments = far_end, entry, task._replace(exact=None)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        with on_cores(entry.threads), far_end:
            self._process.start()
        self.outputs: list[np.ndarray] = self._receive()

    def turn(self) -> Any:
        self._pipe.send(None)
        return self._receive()

    def peak_bytes(self) -> int | None:
        return peak_bytes(self._process.pid, self.turn)

    def tree_bytes(self) -> int | None:
        return tree_bytes(self._process.pid)

    def close(self) -> None:
        self._pipe.close()
        self._process.join()

    def _receive(self) -> Any:
        try:
            answer = self._pipe.recv()
        except EOFError:
            answer = "its process died"
        if isinstance(answer, str):
            raise Failure(f"{self._engine}: {answer}")
        return answer


def contest(
    entries: Mapping[Key, Entry], task: Task, rounds: int, expected: list[np.ndarray] | None = None
) -> dict[Key, Result]:
    """Raises Failure unless all give the `expected` outputs, by default the first entry's."""
    with ExitStack() as stack:
        contenders = {
            key: stack.enter_context(closing(Contender(entry, task)))
            for key, entry in entries.items()
        }
        expected = expected or next(iter(contenders.values())).outputs
        errors = {
            key: check(entries[key].engine, contender.outputs, expected, task.tolerance, task.exact)
            for key, contender in contenders.items()
        }
        memory = {key: contender.peak_bytes() for key, contender in contenders.items()}
        samples = alternate({key: contender.turn for key, contender in contenders.items()}, rounds)
    return {
        key: Result(*np.percentile(times, (50, 90)).tolist(), len(times), memory[key], errors[key])
        for key, times in samples.items()
    }


def varying_contest(
    entries: Mapping[Key, Entry], task: VaryingTask, rounds: int
) -> dict[Key, Result]:
    """As `contest`, but every turn has a new process, to which all the shapes are new.

    Memory is sampled once the job is done.
    """
    outputs: dict[Key, list[np.ndarray]] = {}
    memory: dict[Key, int | None] = {}

    def turn(key: Key) -> list[float]:
        with closing(Contender(entries[key], task)) as contender:
            elapsed, outputs[key] = contender.turn()
            memory[key] = contender.tree_bytes()
        return [elapsed]

    results = {}
    for key, times in alternate({key: partial(turn, key) for key in entries}, rounds).items():
        expected = outputs[next(iter(entries))]
        error = check(entries[key].engine, outputs[key], expected, task.tolerance, task.exact)
        results[key] = Result(*np.percentile(times, (50, 90)).tolist(), rounds, memory[key], error)
    return results


def check(
    engine: str,
    actual: list[np.ndarray],
    expected: list[np.ndarray],
    tolerance: float,
    exact: list[np.ndarray] | None = None,
) -> float:
    if exact is None:
        error, fault = difference(actual, expected), "differ"
    else:
        error = distance(actual, exact) / distance(expected, exact) - 1
        fault = "are further from the float original's than the peer's,"
    if not error <= tolerance:
        allowed = f"{tolerance:.1e} is allowed"
        raise Failure(f"{engine}'s outputs {fault} by {error:.1e}; {allowed}")
    return error


def distance(actual: list[np.ndarray], exact: list[np.ndarray]) -> float:
    """The root of the sum of all squared differences."""
    pairs = zip(actual, exact, strict=True)
    return float(np.sqrt(sum(np.square(x - y, dtype=np.float64).sum() for x, y in pairs)))


def _timed(work: Callable[[], list[np.ndarray]]) -> tuple[float, list[np.ndarray]]:
    start, outputs = perf_counter(), work()
    return perf_counter() - start, outputs


def _serve(pipe: Connection, entry: Entry, task: Task | VaryingTask) -> None:
    os.environ.update(entry.environment)
    try:
        run = ENGINES[entry.engine](task.model, entry.threads, **entry.settings)
        if isinstance(task, VaryingTask):
            first, turn = [], partial(_timed, task.warm_up(run))
        else:
            first, turn = run(task.inputs), partial(take_turn, partial(seconds, run, task.inputs))
        pipe.send(first)
        while pipe.recv() is None:
            pipe.send(turn())
    except (EOFError, BrokenPipeError, KeyboardInterrupt):
        pass  # the contest is over
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
