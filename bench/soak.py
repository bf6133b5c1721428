"""Long trials of what docs/failure.md promises. Exits with 1 if one of them fails."""

import gc
import os
import signal
import sys
import threading
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from math import inf
from operator import le
from random import Random
from typing import NamedTuple

import numpy as np
import psutil

import tilert
from bench.command import some_of
from tilert.pool.pool import POOL

KILL = getattr(signal, "SIGKILL", 9)
"""For `os.kill`. Windows has no such signal: it ends the process with this as its exit code."""
KILLED = "exited with code 9" if sys.platform == "win32" else "killed by SIGKILL"
"""How an error describes a worker that got KILL."""
HANG_SECONDS = 240
KILL_SECONDS = 0.3
"""The longest pause between two kills. A worker takes about as long to start."""
SLACK_BYTES = 4 << 20
"""What allocators may add to a footprint that is flat."""


class Verdict(NamedTuple):
    holds: bool
    figures: str


class Footprint(NamedTuple):
    """Of this process and its children together."""

    memory: int
    descriptors: int
    processes: int

    @classmethod
    def now(cls) -> "Footprint":
        gc.collect()
        family = [psutil.Process(), *psutil.Process().children()]
        memory = sum(process.memory_info().rss for process in family)
        count = psutil.Process.num_handles if psutil.WINDOWS else psutil.Process.num_fds
        return cls(memory, sum(map(count, family)), len(family))

    def __str__(self) -> str:
        return (
            f"{self.memory / 2**20:.1f} MiB, {self.descriptors} descriptors, "
            f"{self.processes} processes"
        )


def network(layers: int) -> tilert.Graph:
    g, random = tilert.Graph(), np.random.default_rng(0)
    x = g.input("x", (1, 1, 1, 16))
    for _ in range(layers):
        filters = random.standard_normal((16, 3, 3, 16), np.float32) / 12
        x = x + g.conv2d(x, filters, padding="same", activation="relu")
    g.output(x)
    return g


def image(height: int, width: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((1, height, width, 16), np.float32)


def kills(runs: int = 500) -> Verdict:
    """Inputs alternate, so that a tile left over from the run before would show."""
    random, images = Random(0), [image(128, 128, seed) for seed in range(2)]
    killed = in_runs = wrong = 0
    with tilert.Session(network(8), workers=2, any_size=True, max_tile_elements=4096) as session:
        expected = [session.run(x)[0].tobytes() for x in images]
        started = time.perf_counter()
        session.run(images[1])
        seconds = time.perf_counter() - started

        def kill(delays: list[float], running: threading.Event) -> None:
            nonlocal killed, in_runs
            for delay in delays:
                time.sleep(delay)
                with suppress(IndexError, OSError):
                    os.kill(random.choice(POOL.pids), KILL)
                    killed, in_runs = killed + 1, in_runs + running.is_set()

        for run in range(runs):
            # The second may strike the other worker's tile, the recovery, or the replacement.
            delays = [random.uniform(0, seconds), random.choice([1e-3, 0.15]) * random.random()]
            running = threading.Event()
            killer = threading.Thread(target=kill, args=(delays[: random.randint(1, 2)], running))
            running.set()
            killer.start()
            actual = session.run(images[run % 2], timeout=HANG_SECONDS)[0]
            running.clear()
            killer.join()
            wrong += actual.tobytes() != expected[run % 2]
    figures = f"{runs} runs, {killed} kills ({in_runs} during a run), {wrong} wrong results"
    return Verdict(killed >= runs // 2 and not wrong, figures)


def server(kills: int = 2000, threads: int = 8) -> Verdict:
    """Threads send changing shapes to three Sessions, while workers are killed at random.

    A run may fail if the same tile is hit three times, or three new workers in a row are. It is
    counted, and must say so.
    """
    settings = [{"workers": 2, "max_tile_elements": 4096}, {"workers": 1}, {}]
    sides = [(3 + 5 * n, 140 - 4 * n) for n in range(min(kills, 30))]
    images = [image(*side, seed) for seed, side in enumerate(sides)]
    expected = []
    for layers in range(1, 4):
        with tilert.Session(network(3 * layers), workers=0, any_size=True) as serial:
            expected.append([serial.run(x)[0].tobytes() for x in images])
    outcomes: Counter[str] = Counter()

    def client(seed: int, is_over: threading.Event) -> Counter[str]:
        random, seen = Random(seed), Counter[str]()
        while not is_over.is_set():
            model, shape = random.randrange(len(sessions)), random.randrange(len(images))
            try:
                # Without a timeout, the default Session may also run in the calling thread.
                y = sessions[model].run(images[shape], timeout=random.choice([None, HANG_SECONDS]))
                seen["right" if y[0].tobytes() == expected[model][shape] else "wrong"] += 1
            except tilert.WorkerError as error:
                seen["given up" if KILLED in str(error) else "wrong"] += 1
        return seen

    def phase(count: int) -> Footprint:
        random, is_over = Random(count), threading.Event()
        clients = [pool.submit(client, random.random(), is_over) for _ in range(threads)]
        try:
            while count and not any(x.done() for x in clients):
                time.sleep(random.uniform(0, KILL_SECONDS))
                # Most victims have got to work, or else few runs would ever end.
                victims = [x for x in POOL.workers if x.binding or random.random() < 0.05]
                with suppress(IndexError, OSError):
                    os.kill(random.choice(victims).process.pid, KILL)
                    count -= 1
        finally:
            is_over.set()
        for x in clients:
            outcomes.update(x.result(HANG_SECONDS))
        POOL._idle.stop()  # How many workers are alive just now is chance.
        POOL.trim(inf)
        return Footprint.now()

    with ExitStack() as stack:
        sessions = [
            stack.enter_context(tilert.Session(network(3 * layers), any_size=True, **each))
            for layers, each in enumerate(settings, 1)
        ]
        pool = stack.enter_context(ThreadPoolExecutor(threads))
        before, after = phase(kills // 2), phase(kills - kills // 2)
    is_flat = all(map(le, after, before._replace(memory=before.memory + 4 * SLACK_BYTES)))
    runs = ", ".join(f"{outcomes[x]} {x}" for x in ("right", "wrong", "given up"))
    figures = f"{kills} kills; runs: {runs}; halfway: {before}; at the end: {after}"
    return Verdict(bool(outcomes["right"]) and not outcomes["wrong"] and is_flat, figures)


def shapes(runs: int = 20_000, distinct: int = 400) -> Verdict:
    """There are more shapes than a Session keeps plans for."""
    random = Random(0)
    with tilert.Session(network(1), workers=2, any_size=True) as session:

        def run() -> None:
            height, width = divmod(random.randrange(distinct), 20)
            session.run(image(height + 1, width + 1))

        return _stays_flat(run, runs, "runs")


def cycles(count: int = 200) -> Verdict:
    def cycle() -> None:
        with tilert.Session(network(1), workers=2, any_size=True) as session:
            session.run(image(8, 8))

    return _stays_flat(cycle, count, "cycles")


def mutations(count: int = 5000) -> Verdict:
    from tests.hosts.mutations import outcomes

    counts, faults = outcomes(range(count))
    lines = [", ".join(f"{number} {name}" for name, number in counts.most_common())]
    lines += [f"seed {seed}: {fault}" for seed, fault in faults.items()]
    return Verdict(not faults, "\n".join(lines))


def _stays_flat(step: Callable[[], None], steps: int, what: str) -> Verdict:
    """The first quarter fills the caches."""
    footprints = []
    for count in steps // 4, steps - steps // 4:
        for _ in range(count):
            step()
        footprints.append(Footprint.now())
    before, after = footprints
    holds = all(map(le, after, before._replace(memory=before.memory + SLACK_BYTES)))
    return Verdict(holds, f"after {steps // 4} {what}: {before}; after {steps}: {after}")


TRIALS = {trial.__name__: trial for trial in (kills, server, shapes, cycles, mutations)}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=some_of(TRIALS), default=TRIALS, help=", ".join(TRIALS))
    failed = False
    for name in parser.parse_args().only:
        started = time.perf_counter()
        holds, figures = TRIALS[name]()
        seconds = time.perf_counter() - started
        print(f"{name} {'holds' if holds else 'FAILS'} ({seconds:.0f} s): {figures}", flush=True)
        failed |= not holds
    sys.exit(failed)


if __name__ == "__main__":
    main()
