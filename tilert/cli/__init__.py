"""The `tilert` command. Each subcommand is a module with a function of its name."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

import tilert
from tilert.cli import bench, demo, inspect, profile, run, verify
from tilert.cli.console import BAD_CALL, FAILED, say, show
from tilert.cli.options import with_groups
from tilert.errors import InputError, ModelError, TilertError, UnsupportedError

app = typer.Typer(
    help="Runs ONNX and TFLite models on the CPU, cut into tiles across worker processes.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (run.run, inspect.inspect, profile.profile, verify.verify, bench.bench, demo.demo):
    app.command()(with_groups(_command))


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        show(f"tilert {tilert.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Those before the subcommand."""


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that unfinished output files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def main(arguments: Sequence[str] | None = None) -> None:
    """Always ends in SystemExit."""
    with warnings.catch_warnings(), _unwinding_on_sigterm():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            app(arguments, prog_name="tilert")
        except (TilertError, MemoryError, OSError) as error:
            say(f"error: {str(error) or 'out of memory'}")
            is_bad_call = isinstance(error, InputError | ModelError | UnsupportedError | OSError)
            sys.exit(BAD_CALL if is_bad_call else FAILED)
