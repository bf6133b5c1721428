"""What a new input shape costs, and how a custom operator that holds the GIL scales."""

import os
from statistics import median
from typing import Any

import numpy as np

import tilert
from bench import tasks
from bench.command import Report, count, parser, show_memory
from bench.contest import Entry, Task, check, contest
from bench.engines import TILERT, open_onnx_runtime, open_tilert
from bench.rounds import pause, seconds
from bench.sampler import tree_bytes
from tilert.host import usable_cores

LONGEST = 512
"""MiniLM has no more positions."""
WARM_UP_LENGTHS, TIMED_LENGTHS, CHECKED_LENGTHS = 5, 50, 5
SIDE = 512


def new_lengths(total: int) -> dict[str, Any]:
    """Runs MiniLM at `total` lengths that it has not seen, and the first of them again."""
    path, cores = tasks.minilm_path(), usable_cores()
    run = open_tilert(path, cores)
    order = np.random.default_rng(0).permutation(np.arange(1, LONGEST + 1)).tolist()
    for length in order[:WARM_UP_LENGTHS]:
        run(tasks.tokens(length))
    before, times, memory = tree_bytes(os.getpid()), [], []
    lengths = order[WARM_UP_LENGTHS:][:total]
    for length in lengths:
        inputs = tasks.tokens(length)
        new = seconds(run, inputs)
        if len(times) < TIMED_LENGTHS:
            known = median(seconds(run, inputs) for _ in range(3))
            times.append({"length": length, "new_seconds": new, "known_seconds": known})
        memory.append(before and tree_bytes(os.getpid()) - before)

    peer = open_onnx_runtime(path, cores)  # only now, or its memory would count
    for inputs in map(tasks.tokens, lengths[-CHECKED_LENGTHS:]):
        check(TILERT, run(inputs), peer(inputs), tasks.TRAINED_TOLERANCE)
    pause()
    extra = median(each["new_seconds"] - each["known_seconds"] for each in times)
    print(f"MiniLM: a new length costs {extra * 1e3:.1f} ms more (median of {len(times)})")
    print(f"MiniLM: {len(lengths)} lengths add {show_memory(memory[-1])} MiB")
    return {"extra_seconds": extra, "times": times, "added_bytes": memory}


def median_of_five(image: np.ndarray) -> np.ndarray:
    """Of each cell and its four neighbours, in a Python loop."""
    rows = np.pad(image, 1, "edge").tolist()
    medians = [
        [
            sorted((above[x], row[x - 1], row[x], row[x + 1], below[x]))[2]
            for x in range(1, len(row) - 1)
        ]
        for above, row, below in zip(rows, rows[1:], rows[2:], strict=False)
    ]
    return np.array(medians, image.dtype)


def python_operator(rounds: int) -> dict[str, Any]:
    graph, image = tilert.Graph(), np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    operator = tilert.custom_op(median_of_five, halo=(1, 1))
    graph.output(graph.apply(operator, graph.input("x", image.shape)), "y")
    task = Task(graph, {"x": image}, 0)
    results = contest({n: Entry(TILERT, n) for n in (1, 2)}, task, rounds, [median_of_five(image)])
    one, two = (result.median_seconds for result in results.values())
    print(
        f"A Python loop: {one * 1e3:.1f} ms on 1 worker and {two * 1e3:.1f} ms on 2, "
        f"{one / two:.2f} times as fast, with the untiled result"
    )
    return {"speed_up": one / two, "workers": {n: x._asdict() for n, x in results.items()}}


def draw(figure: Any, rows: list[dict[str, Any]]) -> None:
    panels = sum(2 if row["part"] == "lengths" else 1 for row in rows)
    figure.set_size_inches(4 * panels, 3.6)
    blank = iter(figure.subplots(1, panels, squeeze=False)[0])
    for row in rows:
        axes = next(blank)
        if row["part"] == "custom":
            times = [result["median_seconds"] * 1e3 for result in row["workers"].values()]
            axes.bar_label(axes.bar(list(map(str, row["workers"])), times), fmt="%.0f")
            axes.margins(y=0.1)
            axes.set(title="A Python loop", xlabel="workers", ylabel="median ms")
            continue
        lengths = [each["length"] for each in row["times"]]
        for kind in ("new", "known"):
            times = [each[f"{kind}_seconds"] * 1e3 for each in row["times"]]
            axes.plot(lengths, times, ".", label=f"{kind} length")
        axes.set(title="MiniLM: time", xlabel="tokens", ylabel="ms", ylim=(0, None))
        axes.legend()
        axes = next(blank)
        axes.plot([(added or 0) / 2**20 for added in row["added_bytes"]])
        axes.set(title="MiniLM: memory", xlabel="lengths seen", ylabel="MiB added, all processes")


def main() -> None:
    options = parser(__doc__, ("lengths", "custom"))
    options.add_argument("--lengths", type=count, default=500, help="how many MiniLM is given")
    chosen = options.parse_args()
    report = Report("shapes")
    for part in chosen.only:
        with report.attempt(part):
            is_custom = part == "custom"
            figures = python_operator(chosen.rounds) if is_custom else new_lengths(chosen.lengths)
            report.rows.append({"part": part, **figures})
    report.finish(draw)


if __name__ == "__main__":
    main()
