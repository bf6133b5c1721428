"""What the benchmark commands share: their options, and how they print and keep results."""

import json
import platform
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from bench.contest import Failure
from bench.tasks import Missing
from tilert.errors import TilertError
from tilert.host import usable_cores

OUT = Path(__file__).parent / "out"
ROUNDS = 5
KERNELS = ("native", "numpy")
PACKAGES = ("tilert", "numpy", "llvmlite", "onnxruntime", "openvino", "ai-edge-litert")


def parser(description: str, names: Collection[str]) -> ArgumentParser:
    options = ArgumentParser(description=description)
    options.add_argument("--only", type=some_of(names), default=list(names), help=", ".join(names))
    options.add_argument("--rounds", type=count, default=ROUNDS, help="turns for each contender")
    return options


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in choices]:
            raise ArgumentTypeError(f"{unknown[0]} is not one of {', '.join(choices)}")
        return text.split(",")

    return names


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(text)


def counts(text: str) -> list[int]:
    return sorted(set(map(count, text.split(","))))


def show_memory(nbytes: int | None) -> str:
    """In MiB."""
    return "-" if nbytes is None else f"{nbytes / 2**20:.0f}"


class Report:
    """Collects rows, and saves them as `out/<name>.json` and `out/<name>.png`."""

    def __init__(self, name: str) -> None:
        sys.stdout.reconfigure(line_buffering=True)
        self.name = name
        self.machine = f"{_cpu()}, {usable_cores()} usable cores"
        self.rows: list[dict[str, Any]] = []
        self.problems: dict[str, dict[str, str]] = {"skipped": {}, "failed": {}}
        print(self.machine)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A model that is missing or fails is noted, and the others still run."""
        try:
            yield
        except (Missing, Failure, TilertError) as problem:
            outcome = "skipped" if isinstance(problem, Missing) else "failed"
            self.problems[outcome][what] = str(problem)
            print(f"{what} {outcome}: {problem}")

    def finish(
        self, draw: Callable[[Any, list[dict[str, Any]]], None] | None, **extras: Any
    ) -> None:
        """`draw` fills a matplotlib Figure from the rows. Exits with 1 if anything failed."""
        from matplotlib.figure import Figure

        OUT.mkdir(exist_ok=True)
        record = {
            "command": " ".join(["python -m", f"bench.{self.name}", *sys.argv[1:]]),
            "machine": self.machine,
            "versions": _versions(),
            **extras,
            "rows": self.rows,
            **self.problems,
        }
        path = OUT / f"{self.name}.json"
        path.write_text(json.dumps(record, indent=2) + "\n")
        path.with_suffix(".png").unlink(missing_ok=True)
        if draw and self.rows:
            figure = Figure(layout="constrained")
            draw(figure, self.rows)
            figure.supxlabel(self.machine, fontsize="small", color="dimgray")
            figure.savefig(path.with_suffix(".png"), dpi=120)
        print(f"\nSaved {path}{' and its plot' * bool(draw and self.rows)}")
        sys.exit(1 if self.problems["failed"] else 0)


def _cpu() -> str:
    from tilert.jit.compiler import host_isa

    name = platform.processor() or platform.machine()
    with suppress(OSError):
        facts = dict(re.findall(r"^(.+?)\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.M))
        name = facts.get("model name", name)
        if "cpu family" in facts:  # a virtual machine often hides the rest of the name
            name += f", family {facts['cpu family']} model {facts['model']}"
    with suppress(TilertError):
        name += f", {host_isa().name}"
    return name


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
