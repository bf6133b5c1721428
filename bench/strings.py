"""Time and memory of joining many short strings, by their number and with one of 10 MB.

`python -m bench.strings` prints a table. Time is that of a whole `run`, from Python's strings to
Python's string. Memory is the most that the first run adds to the caller and its idle workers,
with shared pages counted once. Each case has a fresh process, which this one watches.
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress
from threading import Thread

import numpy as np
import psutil

import tilert

CASES = ((1_250_000, 0), (2_500_000, 0), (5_000_000, 0), (5_000_000, 10_000_000))
"""The number of strings, and the bytes of a long one among them."""
SEPARATOR = " "
RUNS = 3


def join(count: int, workers: int) -> tilert.Session:
    graph = tilert.Graph()
    graph.output(graph.reduce_join(graph.input("x", (count,), "string"), separator=SEPARATOR))
    return tilert.Session(graph, workers=workers)


def run_case(count: int, long: int, workers: int) -> None:
    """Prints a line when it is idle, one after the first run, and then the bytes and seconds."""
    words = np.fromiter(map("w{:06}".format, (n % 10**6 for n in range(count))), object, count)
    if long:
        words[count // 3] = "x" * long
    with join(2, workers) as warm, join(count, workers) as session:
        warm.run(["a", "b"])  # starts the workers
        input("idle\n")
        joined = session.run(words)[0].item()
        input("ran\n")
        assert joined == SEPARATOR.join(words)
        seconds = []
        for _ in range(RUNS):
            start = time.perf_counter()
            session.run(words)
            seconds.append(time.perf_counter() - start)
    print(len(joined), min(seconds))


def tree_bytes(process: psutil.Process) -> int:
    total = 0
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            memory = member.memory_full_info()
            total += getattr(memory, "pss", memory.rss)
    return total


def measure(count: int, long: int, workers: int) -> tuple[int, float, int]:
    """The bytes of the result, the seconds of a run, and the bytes of memory that it adds."""
    command = [sys.executable, "-m", "bench.strings", f"--workers={workers}"]
    command += ["--case", str(count), str(long)]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        child.stdout.readline()
        process = psutil.Process(child.pid)
        peak = idle = tree_bytes(process)
        running = Thread(target=child.stdout.readline)
        running.start()
        child.stdin.write(b"\n")
        while running.is_alive():
            peak = max(peak, tree_bytes(process))
        size, seconds = child.communicate(b"\n")[0].split()
    return int(size), float(seconds), peak - idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--case", type=int, nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.case:
        run_case(*arguments.case, workers=arguments.workers)
        return
    print("  strings  longest MB  text MB  seconds  ns/byte  memory MB  memory/byte")
    for count, long in CASES:
        size, seconds, memory = measure(count, long, arguments.workers)
        print(
            f"{count:9,}  {long / 1e6:10.0f}  {size / 1e6:7.0f}  {seconds:7.3f}  "
            f"{seconds / size * 1e9:7.1f}  {memory / 1e6:9.0f}  {memory / size:11.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
