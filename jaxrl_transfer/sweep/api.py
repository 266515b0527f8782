"""The sweep as one function."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl_transfer.core import settings
from jaxrl_transfer.core.runtime import tune_cpu
from jaxrl_transfer.report import folder
from jaxrl_transfer.sweep import document
from jaxrl_transfer.sweep.config import Config, Expansion
from jaxrl_transfer.sweep.plan import Plan, make_plan
from jaxrl_transfer.sweep.program import forget_programs
from jaxrl_transfer.sweep.scheduler import Scheduler
from jaxrl_transfer.sweep.workers import DaskWorkers, LocalWorkers, Workers

if TYPE_CHECKING:
    from jaxrl_transfer.report.results import Results


def run_sweep(
    config: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    learners: Mapping[str, type] | None = None,
    tasks: Mapping[str, type] | None = None,
    scheduler: str | None = None,
) -> "Results":
    """Run a sweep, giving its `curves` and `summary` as DataFrames. It calls `tune_cpu`.

    Args:
        config: A preset's name, a TOML file, or such a file's content as a dict.
        out: The results folder, which lets a later call resume. With None, nothing is written.
        overrides: Dotted keys and their values, as for `--set`.
        learners: Your own `Learner` classes, by the names that the config uses.
        tasks: Your own `Task` classes, likewise.
        scheduler: The address of a Dask cluster to run on.
    """
    with prepared(config, out, overrides, learners, tasks, scheduler) as sweep:
        return sweep.run()


class Sweep:
    """A checked sweep that has not yet compiled or written anything."""

    def __init__(self, name: str, plan: Plan, workers: Workers, out: Path | None) -> None:
        self.name, self.plan, self.workers, self.out = name, plan, workers, out
        self.computed_episodes = 0

    def run(self, report: Callable[[int], None] = lambda episodes: None) -> "Results":
        for cell in self.plan.cells:
            cell.store.create(cell.cell.resolved, self.plan.machine.platform, cell.width)
        scheduler = Scheduler(self.plan, self.workers, report)
        scheduler.run()
        self.computed_episodes = scheduler.computed_episodes

        # pandas and matplotlib take seconds to import, which the first episode need not wait for.
        from jaxrl_transfer.sweep.results import gather

        results = gather(self.plan, scheduler.lanes, self.name)
        if self.out:
            from jaxrl_transfer.report.page import write_report

            with folder.locked(self.out):
                results.write(self.out)
                write_report(results, self.out)
        return results


@contextlib.contextmanager
def prepared(
    config: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    learners: Mapping[str, type] | None = None,
    tasks: Mapping[str, type] | None = None,
    scheduler: str | None = None,
) -> Iterator[Sweep]:
    """Check everything, then hold the workers open. Arguments are as for `run_sweep`."""
    tune_cpu()
    if learners or tasks:
        forget_programs()
    name, home = "sweep", Path()
    if not isinstance(config, Mapping):
        path = document.locate(config)
        name, home, config = path.stem, path.parent, document.read(path)
    checked = settings.build(Config, document.apply_overrides(config, overrides or {}), "")
    out = None if out is None else Path(out).expanduser()
    store = out and folder.store_in(out)
    cells = Expansion(checked, home, learners or {}, tasks or {}).cells()
    workers: Workers = LocalWorkers() if scheduler is None else DaskWorkers(scheduler)
    with contextlib.closing(workers):
        plan = make_plan(checked, cells, workers.machine, workers.count(), store)
        yield Sweep(name, plan, workers, out)
