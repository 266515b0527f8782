"""The `sweep` and `report` commands."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from jaxrl_transfer.report.results import Results
    from jaxrl_transfer.sweep.api import Sweep

MOST_PRINTED_CELLS = 150


def sweep(
    config: Annotated[str, typer.Argument(help="A preset's name or a TOML file.")] = "quickstart",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The results folder; results/NAME if not given."),
    ] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change one setting.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the sweep and print its size; run nothing.")
    ] = False,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
) -> None:
    """Run learners over seeds and a grid. Run it again to resume."""
    out = out or Path("results") / Path(config).stem
    try:
        from jaxrl_transfer.core.runtime import cache_compiled_programs
        from jaxrl_transfer.sweep.api import prepared
        from jaxrl_transfer.sweep.document import parse_assignment

        overrides = dict(map(parse_assignment, assignments or []))
        cache_compiled_programs()
        with prepared(config, out, overrides, scheduler=scheduler) as planned:
            _print_plan(planned)
            if dry_run:
                return
            results = _run_with_progress(planned)
    except KeyboardInterrupt:
        print(f"\nStopped. Run the same command to go on from what is in {out}.", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(130)  # a normal exit would wait for any compile or job that is under way
    _print_summary(results)
    total = planned.plan.episodes
    print(f"Computed {planned.computed_episodes:,} of {total:,} episodes", end="")
    print("." if planned.computed_episodes == total else "; the rest were stored.")
    print(f"Report: {out / 'report.html'}")


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A results folder.")],
) -> None:
    """Draw the report again from stored results."""
    from jaxrl_transfer.report.folder import locked
    from jaxrl_transfer.report.page import write_report
    from jaxrl_transfer.report.results import Results

    results = Results.read(folder)
    with locked(folder):
        page = write_report(results, folder)
    _print_summary(results)
    print(f"Report: {page}")


def _print_plan(planned: "Sweep") -> None:
    plan, workers = planned.plan, planned.workers.count()
    print(
        f"{planned.name}: cells {len(plan.cells):,}, lanes {plan.lanes:,}, "
        f"compiles {plan.compiles:,}, workers {workers} ({plan.machine.devices[0]}), "
        f"batch width {max(cell.width for cell in plan.cells):,}, "
        f"estimated memory {plan.batch_bytes / 2**20:,.1f} MB a worker",
        flush=True,
    )


def _run_with_progress(planned: "Sweep") -> "Results":
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        "elapsed,",
        progress.TimeRemainingColumn(),
        "left",
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), refresh_per_second=2
    ) as bar:
        task = bar.add_task("", total=planned.plan.episodes)
        return planned.run(lambda episodes: bar.advance(task, episodes))


def _print_summary(results: "Results") -> None:
    from jaxrl_transfer.report.display import readable

    summary, failed = results.summary, results.summary["failed"].sum()
    table = readable(summary if failed else summary.drop(columns="failed"), results.cell_keys)
    print(table.to_string(index=False, max_rows=MOST_PRINTED_CELLS))
    if failed:
        print(f"{failed} runs failed by turning non-finite. They are left out of every mean.")
