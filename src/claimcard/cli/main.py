"""The `claimcard` command. Exit status: 0 done, 1 the gate failed, 2 bad input, 3 a crash, 130 interrupted."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from claimcard.cli import (
    audit,
    calibrate,
    circuit,
    compare,
    demo,
    diff,
    geometry,
    lab,
    monitor,
    pairs,
    repair,
    report,
    scan,
    screen,
    sites,
    steer,
    view,
)
from claimcard.cli.exits import pipe_safe_output, report_error, with_exit_status
from claimcard.core.constants import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    screen.screen,
    audit.audit,
    repair.repair,
    monitor.monitor,
    pairs.pairs,
    report.report,
    diff.diff,
    demo.demo,
    lab.lab,
    sites.sites,
    calibrate.calibrate,
    geometry.geometry,
    scan.scan,
    circuit.circuit,
    steer.steer,
    view.view,
    compare.compare,
):
    app.command()(with_exit_status(command))


def _show_version(requested: bool) -> None:
    if requested:
        print(f"claimcard {__version__}")
        raise typer.Exit


@app.callback()
def _claimcard(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find what a model relies on, test it by intervention, remove it, and certify the result."""


def main(arguments: Sequence[str] | None = None) -> None:
    # Importing rich would double the time of `claimcard --help`, and only a subcommand's help needs rich's panels.
    if set(sys.argv[1:] if arguments is None else arguments) <= {"--help"}:
        app.rich_markup_mode = None
    with pipe_safe_output():
        try:
            app(args=arguments, prog_name="claimcard")
        except Exception as error:
            sys.exit(report_error(error))
