"""Zarr to Zarr on two Dask worker processes, beside a local Session with two workers."""

import threading
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep
from typing import Any

import dask
import dask.array as da
import numpy as np
import psutil
import zarr
from distributed import Client, LocalCluster

import tilert
import tilert.dask
from bench import command, tasks
from bench.contest import Failure
from bench.workloads import WORKLOADS
from tilert.dask.cluster import write_zarr

MODELS: dict[str, Callable[[], Any]] = {
    "unet": WORKLOADS["unet"],
    "ppocr_detector": tasks.text_detector_path,
}
WORKERS = 2
CHUNK = (1, 3, 1024, 1024)
HUGE_SIDE = 100_000


def seconds_of(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def peak_resident_bytes() -> int:
    """Of the process that calls it, over its whole life. Linux only."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def kill_a_worker(client: Client, cluster: LocalCluster, after: float) -> list[str]:
    """Once `after` seconds have passed, one that has tasks. The list then holds its address."""
    killed: list[str] = []

    def kill() -> None:
        sleep(after)
        busy = client.processing()
        for nanny in cluster.workers.values():
            if busy.get(nanny.worker_address) and not killed:
                killed.append(nanny.worker_address)
                psutil.Process(nanny.pid).kill()

    threading.Thread(target=kill).start()
    return killed


def compare(session: tilert.Session, folder: Path, rounds: int) -> dict[str, Any]:
    source, local, remote = folder / "x.zarr", folder / "local.zarr", folder / "dask.zarr"
    cluster = LocalCluster(
        n_workers=WORKERS, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:

        def on_dask() -> None:
            (y,) = tilert.dask.run(session, source).values()
            write_zarr({remote: y}, client)

        def check() -> None:
            if zarr.open_array(local)[:].tobytes() != zarr.open_array(remote)[:].tobytes():
                raise Failure("Dask's bits differ from the local Session's")

        pairs = [
            (seconds_of(lambda: session.run(source, into=local)), seconds_of(on_dask))
            for _ in range(1 + rounds)
        ]
        check()
        here, there = map(median, zip(*pairs[1:], strict=True))
        peak = max(client.run(peak_resident_bytes).values())
        killed = kill_a_worker(client, cluster, there / 2)
        with_a_kill = seconds_of(on_dask)
        if not killed:
            raise Failure("the run ended before a worker could be killed")
        check()
    return {"local": here, "dask": there, "with_a_kill": with_a_kill, "worker_bytes": peak}


def build_lazily(session: tilert.Session) -> dict[str, Any]:
    """The input has no data that could be read. A slice's tasks are counted, not run."""
    x = da.empty((1, 3, HUGE_SIDE, HUGE_SIDE), dtype=np.float32, chunks=CHUNK)
    start = perf_counter()
    (y,) = tilert.dask.run(session, x).values()
    seconds, middle = perf_counter() - start, slice(HUGE_SIDE // 2, HUGE_SIDE // 2 + 100)
    chains = [layer for name, layer in y.dask.layers.items() if name.startswith("tilert_")]
    row = {"build": seconds, "chains": len(chains), "tasks": sum(map(len, chains))}
    if len(chains) == 1:  # after a global operator, any slice needs the whole input
        row["slice_tasks"] = len(dask.optimize(y[..., middle, middle])[0].dask)
    return row


def draw(figure: Any, rows: list[dict[str, Any]]) -> None:
    for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows, strict=True):
        axes.bar(["local", "Dask", "one killed"], [row["local"], row["dask"], row["with_a_kill"]])
        axes.set(title=row["model"], ylabel="seconds")


def main() -> None:
    parser = command.parser(__doc__, MODELS)
    parser.add_argument("--side", type=command.count, default=4096, help="of the input")
    options, report = parser.parse_args(), command.Report("cluster")
    with TemporaryDirectory() as folder:
        zarr.create_array(Path(folder, "x.zarr"), data=tasks.page(options.side), chunks=CHUNK)
        for name in options.only:
            with report.attempt(name), tilert.Session(MODELS[name](), workers=WORKERS) as session:
                row = compare(session, Path(folder), options.rounds) | build_lazily(session)
                report.rows.append({"model": name, **row})
                print(
                    f"{name}: the same bits; local {row['local']:.2f} s, Dask {row['dask']:.2f} s "
                    f"({row['dask'] / row['local']:.2f}x), {row['with_a_kill']:.2f} s with a kill; "
                    f"a worker peaks at {command.show_memory(row['worker_bytes'])} MiB\n"
                    f"  at {HUGE_SIDE:,} a side: built in {row['build']:.2f} s; chains "
                    f"{row['chains']}, tasks {row['tasks']:,}, "
                    f"for a slice {row.get('slice_tasks', '-')}"
                )
    report.finish(draw)


if __name__ == "__main__":
    main()
