"""The command line. Commands import what they need when they run, so that --help is instant."""

import atexit
import gc
import importlib.metadata
import io
import os
import sys
from typing import Annotated

import typer

from jaxrl_transfer.cli import listing, logs, sweeps
from jaxrl_transfer.core.errors import UserError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(sweeps.sweep)
app.command()(sweeps.report)
app.command("list")(listing.list_names)
app.command()(logs.check)
app.command()(logs.shift)
app.command()(logs.fit)
app.command()(logs.evaluate)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"jaxrl-transfer {importlib.metadata.version('jaxrl-transfer')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Transfer reinforcement learning in JAX."""


def main(arguments: list[str] | None = None) -> None:
    # Imports and tracing make millions of objects that last, and looking them over takes seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # JAX 0.10 logs a harmless error about the CPU's features whenever it reuses a program.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(arguments, prog_name="jaxrl-transfer")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
