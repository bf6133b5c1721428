"""What a new input shape costs, and how a custom operator that holds the GIL scales."""

from functools import partial
from itertools import product
from statistics import median
from typing import Any

import numpy as np
import psutil

import tilert
from bench import tasks
from bench.command import Report, count, parser, show_memory
from bench.contest import Entry, Task, check, contest
from bench.engines import TILERT, open_onnx_runtime, open_tilert
from bench.rounds import pause, seconds
from bench.sampler import tree_bytes
from tilert.host import usable_cores
from tilert.jit import compiler

LONGEST = 200
WARM_UP_LENGTHS, CHECKED_LENGTHS = 3, 5
SIDE = 512


def new_lengths(total: int) -> dict[str, Any]:
    """Runs MiniLM at lengths that it has not seen, and at each of them again."""
    path, cores = tasks.minilm_path(), usable_cores()
    run, times = open_tilert(path, cores), []
    order = np.random.default_rng(0).permutation(np.arange(5, LONGEST + 1)).tolist()
    for length in order[:WARM_UP_LENGTHS]:
        run(tasks.tokens(length))
    lengths, kernels = order[WARM_UP_LENGTHS:][:total], len(compiler._compiled)
    for length in lengths:
        inputs = tasks.tokens(length)
        new = seconds(run, inputs)
        times.append({"length": length, "new_seconds": new, "known_seconds": seconds(run, inputs)})
    kernels = len(compiler._compiled) - kernels

    peer = open_onnx_runtime(path, cores)
    for inputs in map(tasks.tokens, lengths[-CHECKED_LENGTHS:]):
        check(TILERT, run(inputs), peer(inputs), tasks.TRAINED_TOLERANCE)
    pause()
    extra = median(each["new_seconds"] - each["known_seconds"] for each in times)
    known = median(each["known_seconds"] for each in times)
    print(
        f"MiniLM: a new length costs {extra * 1e3:.2f} ms more than {known * 1e3:.1f} ms "
        f"(medians of {len(times)}), and {kernels} kernels were compiled"
    )
    return {"extra_seconds": extra, "kernels": kernels, "times": times}


def many_shapes(total: int) -> dict[str, Any]:
    """Runs an LSTM at `total` pairs of batch and length, after a tenth as many to warm up."""
    run = open_tilert(tasks.trained_path("exported/lstm.onnx"), usable_cores())
    pairs = list(product(range(1, 21), range(2, 2 + total // 18 + 1)))
    order = np.random.default_rng(0).permutation(pairs)[: total + total // 10]
    process, memory, descriptors = psutil.Process(), [], []
    for number, (batch, length) in enumerate(order):
        run({"x": tasks.noise((batch, length, 64))})
        if number >= total // 10 and number % 100 == 99:
            memory.append(tree_bytes(process.pid) or 0)
            descriptors.append(sum(x.num_fds() for x in (process, *process.children())))
    added = [nbytes - memory[0] for nbytes in memory]
    print(
        f"An LSTM: {total} shapes add {show_memory(added[-1])} MiB "
        f"and {descriptors[-1] - descriptors[0]} descriptors"
    )
    return {"added_bytes": added, "descriptors": descriptors}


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
    figure.set_size_inches(4 * len(rows), 3.6)
    for row, axes in zip(rows, figure.subplots(1, len(rows), squeeze=False)[0], strict=True):
        if row["part"] == "many":
            axes.plot([added / 2**20 for added in row["added_bytes"]])
            axes.set(title="An LSTM: memory", xlabel="hundreds of shapes", ylabel="MiB added")
            continue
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


def main() -> None:
    options = parser(__doc__, ("lengths", "many", "custom"))
    options.add_argument("--lengths", type=count, default=150, help="how many MiniLM is given")
    options.add_argument("--shapes", type=count, default=5000, help="how many the LSTM is given")
    chosen = options.parse_args()
    parts = {
        "lengths": partial(new_lengths, chosen.lengths),
        "many": partial(many_shapes, max(chosen.shapes, 200)),
        "custom": partial(python_operator, chosen.rounds),
    }
    report = Report("shapes")
    for part in chosen.only:
        with report.attempt(part):
            report.rows.append({"part": part, **parts[part]()})
    report.finish(draw)


if __name__ == "__main__":
    main()
