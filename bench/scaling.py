"""Time, speed-up, efficiency and memory of the whole process tree, by workers and input size."""

from itertools import groupby
from pathlib import Path
from typing import Any

from bench.command import KERNELS, Report, counts, parser, show_memory, some_of
from bench.contest import Entry, Task, contest
from bench.engines import ONNX_RUNTIME, TILERT
from bench.tasks import SIZED
from tilert.host import usable_cores

HEADING = f"""
{"workload":14}{"size":15}{"engine":14}workers{"ms":>10}{"p90":>10}  speed-up  efficiency   MiB"""


def measure(task: Task, workers: list[int], kernels: list[str], rounds: int) -> list[dict]:
    """Efficiency is the speed-up for each core in use, since workers may outnumber the cores."""
    cores, entries = usable_cores(), {}
    if isinstance(task.model, Path):
        entries = {(ONNX_RUNTIME, n): Entry(ONNX_RUNTIME, n) for n in workers if n <= cores}
    for each in kernels:
        entries |= {(each, n): Entry(TILERT, n, {"kernels": each}) for n in workers}
    results, rows = contest(entries, task, rounds), []
    for (engine, count), result in results.items():
        speed_up = results[engine, 1].median_seconds / result.median_seconds
        gains = {"speed_up": speed_up, "efficiency": speed_up / min(count, cores)}
        rows.append({"engine": engine, "workers": count, **result._asdict(), **gains})
    return rows


def show(row: dict[str, Any]) -> str:
    return (
        f"{row['workload']:14}{row['size']:15}{row['engine']:14}{row['workers']:7}"
        f"{row['median_seconds'] * 1e3:10.2f}{row['p90_seconds'] * 1e3:10.2f}"
        f"{row['speed_up']:10.2f}{row['efficiency']:12.0%}{show_memory(row['peak_bytes']):>6}"
    )


def draw(figure: Any, rows: list[dict[str, Any]]) -> None:
    """A row of panels for each workload. Colour is the engine, and the line's style the size."""
    measures = {
        "median ms": lambda row: row["median_seconds"] * 1e3,
        "speed-up": lambda row: row["speed_up"],
        "MiB, all processes": lambda row: (row["peak_bytes"] or 0) / 2**20,
    }
    colours = {"native": "C0", "numpy": "C1", ONNX_RUNTIME: "gray"}
    names = list(dict.fromkeys(row["workload"] for row in rows))
    workers = sorted({row["workers"] for row in rows})
    figure.set_size_inches(12, 0.6 + 2.2 * len(names))
    for name, panels in zip(names, figure.subplots(len(names), 3, squeeze=False), strict=True):
        own = [row for row in rows if row["workload"] == name]
        sizes = list(dict.fromkeys(row["size"] for row in own))
        for (size, engine), group in groupby(own, lambda row: (row["size"], row["engine"])):
            line, style = list(group), ("o-", "s--", "^:")[sizes.index(size) % 3]
            places = [workers.index(row["workers"]) for row in line]
            for axes, value in zip(panels, measures.values(), strict=True):
                values, label = list(map(value, line)), f"{engine}, {size}"
                axes.plot(places, values, style, color=colours[engine], markersize=4, label=label)
        for axes, title in zip(panels, measures, strict=True):
            axes.set(title=f"{name}: {title}", xlabel="workers or threads", ylim=(0, None))
            axes.set_xticks(range(len(workers)), workers)
        panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")


def main() -> None:
    options = parser(__doc__, SIZED)
    options.add_argument("--workers", type=counts, default=[1, 2, 8], help="1 is always included")
    options.add_argument("--kernels", type=some_of(KERNELS), default=list(KERNELS))
    options.add_argument("--sizes", type=counts, help="batches, sides or words; default: two each")
    chosen = options.parse_args()
    report, workers = Report("scaling"), sorted({1, *chosen.workers})
    print(HEADING)
    for name in chosen.only:
        make, unit, sizes = SIZED[name]
        for size in chosen.sizes or sizes:
            with report.attempt(f"{name}, {unit} {size}"):
                for row in measure(make(size), workers, chosen.kernels, chosen.rounds):
                    report.rows.append({"workload": name, "size": f"{unit} {size}", **row})
                    print(show(report.rows[-1]))
            print()
    report.finish(draw)


if __name__ == "__main__":
    main()
