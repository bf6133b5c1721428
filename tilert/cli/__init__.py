"""The `tilert` command. Each subcommand is a module with a function of its name."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

import tilert
from tilert.cli.commands import bench, demo, inspect, profile, run, verify
from tilert.cli.console import BAD_CALL, FAILED, say, show
from tilert.cli.options import with_groups
from tilert.cli.signals import unwinding_on_signals
from tilert.errors import InputError, ModelError, TilertError, UnsupportedError
from tilert.prediction.scans import DataLossWarning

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
    """The options that come before the subcommand."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command line, by default that of this process. It always ends in SystemExit."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Python sets this for stderr only.
    with warnings.catch_warnings(), unwinding_on_signals():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        # Each file of a series reports its losses, whatever Python's warning filters say.
        warnings.simplefilter("always", DataLossWarning)
        try:
            app(arguments, prog_name="tilert")
        except (TilertError, MemoryError, OSError) as error:
            say(f"error: {str(error) or 'out of memory'}")
            is_bad_call = isinstance(error, InputError | ModelError | UnsupportedError | OSError)
            sys.exit(BAD_CALL if is_bad_call else FAILED)
