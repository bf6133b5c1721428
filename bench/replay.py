"""Modelled scaling to more workers than this machine has cores.

For each worker count, the scheduler's own plan is run on one core with every tile timed. The times
are replayed through the claim order and the stage barriers, with the measured cost of a stage, of
a run, and of copying inputs and outputs. Memory bandwidth, and the moving of data between cores,
are left out.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from contextlib import ExitStack, closing
from functools import partial
from statistics import median, median_low
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import tilert
from bench.command import KERNELS, Report, count, parser
from bench.contest import Contender, Entry, Task, check, contest
from bench.engines import TILERT
from bench.rounds import alternate, on_cores, seconds, take_turn
from bench.simulation import Overheads, stage_times
from bench.tasks import SIZED
from tilert.host import usable_cores
from tilert.runtime.context import RunContext, TimedPlan
from tilert.runtime.inline import InlineRunner
from tilert.scheduler.plan import Call, printable, show_shape

WORKERS = (1, 2, 4, 8, 16, 32, 64)
EXAMINED_WORKERS = 16
"""The count whose worst stages are listed."""
LISTED_STAGES = 6
MANY_STAGES, MANY_WORKERS = 201, 8

NETWORKS = [name for name in SIZED if name != "join"]
"""Each runs as one plan."""


class Recording(NamedTuple):
    tiles: np.ndarray
    """The seconds of each tile, by its number in the run."""
    calls: dict[Hashable, float]
    """The seconds of each piece of the model, under a key that all plans share."""


class Rehearsal:
    """Runs the plan for some number of workers in this thread."""

    def __init__(self, task: Task, workers: int, settings: dict[str, Any]) -> None:
        self._task, self._inline = task, InlineRunner()
        self._observations: list[TimedPlan] = []
        self._session = tilert.Session(task.model, workers=workers, **settings)
        engine = self._session._engine
        engine.execute, engine.target = self._execute, engine.target._replace(cores=workers)
        self.plan = self._session.plan(task.inputs)
        self.outputs = list(self._session.run(task.inputs).values())

    def record(self) -> Recording:
        self._observations.clear()
        self._session.run(self._task.inputs)
        (observation,) = self._observations
        keys = [list(map(_key, job.calls)) for job, _, _ in self.plan.numbered()]
        recording = Recording(np.zeros(self.plan.tiles), defaultdict(float))
        for timing in observation.timings[0]:
            duration = (timing.stop - timing.start) / 1e9
            recording.tiles[timing.tile] += duration
            recording.calls[keys[timing.job][timing.call]] += duration
        return recording

    def stages(self, recordings: list[Recording]) -> list[np.ndarray]:
        """For each stage, the median time of each of its tiles."""
        tiles = np.quantile([each.tiles for each in recordings], 0.5, axis=0, method="lower")
        counts = [sum(job.tiles for job in stage) for stage in self.plan.stages]
        return np.split(tiles, np.cumsum(counts)[:-1])

    def close(self) -> None:
        self._session.close()

    def _execute(self, program: Any, inputs: Any, *_: object) -> list[np.ndarray]:
        return self._inline.run(program, inputs, RunContext(timed_plans=self._observations))


def _key(call: Call) -> Hashable:
    return call.label, type(call.op), call.places[0].spec


def measure_overheads(kernels: str, rounds: int) -> Overheads:
    """From real runs of stages with next to no work, two tiles each."""

    def entry(workers: int) -> Entry:
        return Entry(TILERT, workers, {"kernels": kernels, "max_tile_elements": 16})

    def trifle(stages: int) -> Task:
        graph = tilert.Graph()
        x = graph.input("x", (2, 16))
        for _ in range(stages):
            x = graph.softmax(x)
        graph.output(x, "y")
        return Task(graph, {"x": np.ones((2, 16), np.float32)}, 1e-4)

    short = contest({n: entry(n) for n in (1, 2, MANY_WORKERS)}, trifle(1), rounds)
    long = contest({n: entry(n) for n in (1, 2)}, trifle(MANY_STAGES), rounds)
    run, many = short[1].median_seconds, short[MANY_WORKERS].median_seconds
    alone, shared = (
        (long[n].median_seconds - short[n].median_seconds) / (MANY_STAGES - 1) for n in (1, 2)
    )
    # One worker computes both tiles and never waits, so half of its time is a tile's.
    return Overheads(run, max(many - run, 0) / (MANY_WORKERS - 1), max(shared - alone / 2, 0))


def measure(task: Task, settings: dict[str, Any], overheads: Overheads, rounds: int) -> dict:
    with ExitStack() as stack:
        real = {
            n: stack.enter_context(closing(Contender(Entry(TILERT, n, settings), task)))
            for n in WORKERS
            if n <= usable_cores()
        }
        stack.enter_context(threadpool_limits(1))
        stack.enter_context(on_cores(1))
        played = {n: stack.enter_context(closing(Rehearsal(task, n, settings))) for n in WORKERS}
        for n, rehearsal in played.items():
            check(f"the plan for {n} workers", rehearsal.outputs, real[1].outputs, task.tolerance)
        ports = [*task.inputs.values(), *real[1].outputs]
        turns = {("real", n): contender.turn for n, contender in real.items()}
        turns |= {n: partial(take_turn, rehearsal.record) for n, rehearsal in played.items()}
        turns["copies"] = partial(take_turn, lambda: sum(seconds(np.copy, x) for x in ports))
        samples = alternate(turns, rounds)

    stages = {n: played[n].stages(samples[n]) for n in WORKERS}
    walls = {n: stage_times(stages[n], n, overheads) for n in WORKERS}
    copies = median(samples["copies"])
    times = {n: overheads.run + copies + sum(walls[n]) for n in WORKERS}
    work = {n: sum(map(np.sum, stages[n])) for n in WORKERS}
    points = [
        {
            "workers": n,
            "tiles": played[n].plan.tiles,
            "work": work[n] / work[1],
            "modelled_seconds": times[n],
            "modelled_speed_up": times[1] / times[n],
            "modelled_efficiency": times[1] / times[n] / n,
            "measured_seconds": median(samples["real", n]) if n in real else None,
        }
        for n in WORKERS
    ]
    n = EXAMINED_WORKERS
    losses = _losses(played[n], stages[n], walls[n], samples[1])
    return {"copy_seconds": copies, "points": points, "stages": losses}


def _losses(
    rehearsal: Rehearsal, stages: list[np.ndarray], walls: list[float], serial: list[Recording]
) -> list[dict[str, Any]]:
    """Each stage against an equal share of its time in the plan for one worker; the worst first."""
    plan, losses = rehearsal.plan, []
    uses = Counter(map(_key, plan.calls()))
    for number, (jobs, tiles, wall) in enumerate(zip(plan.stages, stages, walls, strict=True)):
        keys = [_key(call) for job in jobs for call in job.calls]
        alone = sum(median_low(each.calls[key] for each in serial) / uses[key] for key in keys)
        call = jobs[0].calls[-1]
        losses.append(
            {
                "stage": number,
                "node": next(iter(call.label.names), call.label.op),
                "kernel": type(call.launch.kernel).__name__ if call.launch else "NumPy",
                "output": call.places[0].spec.shape,
                "grid": jobs[0].grid,
                "tiles": len(tiles),
                "work": tiles.sum() / alone if alone else None,
                "seconds": wall,
                "lost_seconds": wall - alone / plan.workers,
            }
        )
    return sorted(losses, key=lambda loss: -loss["lost_seconds"])


def show(row: dict[str, Any]) -> None:
    print(f"\n{row['workload']}, {row['size']}; copies take {row['copy_seconds'] * 1e6:.0f} us")
    print(f"{'':20}{'modelled':^30}{'measured':^20}".rstrip())
    print(f"workers  tiles  work{'ms':>9}  speed-up efficiency{'ms':>10}  speed-up")
    serial = row["points"][0]["measured_seconds"]
    for point in row["points"]:
        real = point["measured_seconds"]
        print(
            f"{point['workers']:7}{point['tiles']:7}{point['work']:6.2f}"
            f"{point['modelled_seconds'] * 1e3:9.2f}{point['modelled_speed_up']:10.2f}"
            f"{point['modelled_efficiency']:11.0%}"
            + (f"{real * 1e3:10.2f}{serial / real:10.2f}" if real else "")
        )
    print(f"The stages that lose most at {EXAMINED_WORKERS} workers, modelled:")
    print(f"  stage {'node':21}{'kernel':12}{'output':18}{'grid':12}tiles  work      us    lost")
    for stage in row["stages"][:LISTED_STAGES]:
        work = f"{stage['work']:.2f}" if stage["work"] else "-"
        print(
            f"{stage['stage']:7} {printable(stage['node']):21.20}{stage['kernel']:12}"
            f"{show_shape(stage['output']):18}{show_shape(stage['grid']):12}{stage['tiles']:5}"
            f"{work:>6}{stage['seconds'] * 1e6:8.0f}{stage['lost_seconds'] * 1e6:8.0f}"
        )


def draw(figure: Any, rows: list[dict[str, Any]]) -> None:
    figure.set_size_inches(8, 5)
    axes = figure.subplots()
    for row in rows:
        points, label = row["points"], f"{row['workload']}, {row['size']}"
        (line,) = axes.plot(WORKERS, [100 * x["modelled_efficiency"] for x in points], label=label)
        for point in points[1:]:
            if real := point["measured_seconds"]:
                efficiency = 100 * points[0]["measured_seconds"] / real / point["workers"]
                axes.plot(point["workers"], efficiency, "o", color=line.get_color())
    axes.set_xscale("log", base=2)
    axes.set_xticks(WORKERS, WORKERS)
    axes.set(xlabel="workers", ylabel="efficiency, %", ylim=(0, None))
    axes.set_title("Lines are modelled, without memory bandwidth; dots are measured")
    axes.legend(fontsize="small")


def main() -> None:
    options = parser(__doc__, NETWORKS)
    options.add_argument("--kernels", choices=KERNELS, default="native")
    options.add_argument("--size", type=count, help="a batch or a side")
    options.add_argument("--direct", action="store_true", help="set winograd=False")
    chosen = options.parse_args()
    settings = {"kernels": chosen.kernels} | ({"winograd": False} if chosen.direct else {})
    report, overheads = Report("replay"), measure_overheads(chosen.kernels, chosen.rounds)
    print("Modelled from tiles timed on one core. Memory bandwidth is left out.")
    print('"work" is the sum of the tiles\' times, over that in the plan for one worker.')
    costs = (f"{cost * 1e6:.1f} us a {unit}" for unit, cost in overheads._asdict().items())
    print(f"Measured overheads: {', '.join(costs)}.")
    for name in chosen.only:
        make, unit, sizes = SIZED[name]
        size = chosen.size or sizes[0 if unit == "batch" else -1]
        with report.attempt(name):
            figures = measure(make(size), settings, overheads, chosen.rounds)
            report.rows.append({"workload": name, "size": f"{unit} {size}", **figures})
            show(report.rows[-1])
    report.finish(draw, overheads=overheads._asdict(), left_out="memory bandwidth")


if __name__ == "__main__":
    main()
