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
Plugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="MODULE", help="Import your own learners, tasks and sources."),
]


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
    plugins: Plugins = None,
) -> None:
    """Run learners over seeds and a grid. Run it again to resume."""
    out = out or Path("results") / Path(config).stem
    try:
        from jaxrl_transfer.core.runtime import cache_compiled_programs
        from jaxrl_transfer.sweep.api import prepared
        from jaxrl_transfer.sweep.document import parse_assignment
        from jaxrl_transfer.sweep.plugins import Classes
        from jaxrl_transfer.sweep.program import Program

        overrides = dict(map(parse_assignment, assignments or []))
        cache = cache_compiled_programs()
        Program.cache = None if plugins else cache / "traced"  # a plugin may patch the package
        classes = Classes.from_modules(plugins or [])
        with prepared(config, out, overrides, classes, scheduler) as planned:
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
    total = sum(plan.episodes for plan in planned.plans)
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
    from jaxrl_transfer.sweep.plan import count_compiles

    batches = [batch for plan in planned.plans for batch in plan.batches]
    if not batches:
        print(f"{planned.name}: every run is stored, so nothing is left to compute.", flush=True)
        return
    pools = list({batch.pool.platform: batch.pool for batch in batches}.values())
    place = " and ".join(pool.name for pool in pools)
    if (first := planned.workers.pools[0]) not in pools:
        place += f", as its batches are too narrow to pay on the {first.devices[0]}"
    least, most = count_compiles(batches)
    cells = sum(len(plan.cells) for plan in planned.plans)
    lanes = sum(plan.lanes for plan in planned.plans)
    print(
        f"{planned.name}: on {place}; cells {cells:,}, lanes {lanes:,}, "
        f"compiles {least:,}{f' to {most:,} as storage grows' * (most > least)}, "
        f"batch width {max(batch.width for batch in batches):,}, estimated memory "
        f"{max(batch.bytes for batch in batches) / 2**20:,.1f} MB a batch",
        flush=True,
    )
    if any(cell.facts.code is None for cell in planned.plan.cells):
        print("Runs that call back into Python are never reused, since that code may have changed.")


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
        task = bar.add_task("", total=sum(plan.episodes for plan in planned.plans))
        return planned.run(lambda episodes: bar.advance(task, episodes))


def _print_summary(results: "Results") -> None:
    from jaxrl_transfer.report.display import readable

    summary, failed = results.summary, results.summary["failed"].sum()
    table = readable(summary if failed else summary.drop(columns="failed"), results.cell_keys)
    print(table.to_string(index=False, max_rows=MOST_PRINTED_CELLS))
    for label, found in results.description.get("tuning", {}).get("learners", {}).items():
        chosen = ", ".join(f"{key} = {value}" for key, value in found["winner"].items())
        edge = " (at the edge of its range)" * bool(found["at_edge"])
        print(f"Tuned {label} over {found['trials']} candidates: {chosen}{edge}.")
    if failed:
        print(f"{failed} runs failed by turning non-finite. They are left out of every mean.")
