"""The sweep as one function."""

import concurrent.futures
import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxrl_transfer.core import files, settings
from jaxrl_transfer.core.runtime import at_this_precision, tune_cpu
from jaxrl_transfer.report import folder
from jaxrl_transfer.sweep import document
from jaxrl_transfer.sweep.config import Config, Expansion
from jaxrl_transfer.sweep.ledger import Ledger
from jaxrl_transfer.sweep.plan import Batch, SweepPlan, make_plan
from jaxrl_transfer.sweep.plugins import Classes
from jaxrl_transfer.sweep.program import forget_traces
from jaxrl_transfer.sweep.scheduler import Scheduler
from jaxrl_transfer.sweep.store import Record, RunStore, Shelf
from jaxrl_transfer.sweep.tuning import Tuning
from jaxrl_transfer.sweep.workers import DaskWorkers, LocalWorkers, Workers

if TYPE_CHECKING:
    import pandas as pd

    from jaxrl_transfer.sweep.agents import SweepResults

Callback = Callable[["pd.DataFrame"], None]


def run_sweep(
    config: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    learners: Mapping[str, type] | None = None,
    tasks: Mapping[str, type] | None = None,
    sources: Mapping[str, type] | None = None,
    scheduler: str | None = None,
    callback: Callback | None = None,
) -> "SweepResults":
    """Run a sweep, giving its `curves` and `summary` as DataFrames. It calls `tune_cpu`.

    Args:
        config: A preset's name, a TOML file, or such a file's content as a dict.
        out: The results folder, which lets a later call resume. With None, nothing is written.
        overrides: Dotted keys and their values, as for `--set`.
        learners: Your own `Learner` classes, by the names that the config uses.
        tasks, sources: Your own `Task` and `Source` classes, likewise.
        scheduler: The address of a Dask cluster to run on.
        callback: Called on this thread with new rows of `curves`, as they are computed.
    """
    classes = Classes(learners or {}, tasks or {}, sources or {})
    callback = callback and at_this_precision(callback)
    with prepared(config, out, overrides, classes, scheduler) as sweep:
        return sweep.run(callback=callback)


def load_results(folder: str | Path) -> "SweepResults":
    """The last sweep that finished in a results folder, of this or any earlier release."""
    from jaxrl_transfer.sweep.agents import SweepResults  # which imports pandas

    path = Path(folder).expanduser()
    return dataclasses.replace(SweepResults.read(path), folder=path)


class Sweep:
    """A checked sweep that has not yet compiled or written anything.

    Attributes:
        plan: Of the reported runs. Until tuning is done, it holds each first candidate.
        trial_plan: Of the tuning runs, if there are any.
    """

    def __init__(
        self, name: str, config: Config, expansion: Expansion, workers: Workers, out: Path | None
    ) -> None:
        self.name, self.config, self.workers, self.out = name, config, workers, out
        self._expansion, self._store = expansion, out and folder.store_in(out)
        self._runs = RunStore(self._store and self._store / "runs")
        self._sources = Shelf(self._store and self._store / "sources")
        self.computed_episodes, self.tuning, self.trial_plan = 0, Tuning.of(config), None
        if self.tuning:
            self.trial_plan = self._plan(self.tuning.trials())
            has_model = all(cell.facts.most_edges for cell in self.trial_plan.cells)
            self.tuning = self.tuning.with_metric(has_model)
            config = self.tuning.final({key: x[0] for key, x in self.tuning.candidates.items()})
        self.plan = self._plan(config)

    @property
    def plans(self) -> list[SweepPlan]:
        return [plan for plan in (self.trial_plan, self.plan) if plan]

    def run(
        self, progress: Callable[[int], None] = lambda _: None, callback: Callback | None = None
    ) -> "SweepResults":
        """`progress` is told of each number of episodes that is done or found in the store."""
        # pandas and matplotlib take seconds to import, which the first episode need not wait for.
        with concurrent.futures.ThreadPoolExecutor(1) as spare:
            imported = spare.submit(_import_reporting, draws=self.out is not None)
            more: dict[str, Any] = {}
            if self.tuning and self.trial_plan:
                ledger = self.compute(self.trial_plan, progress)
                curves = imported.result().curves(self.trial_plan, ledger)
                more["trials"], winners, account = self.tuning.choose(curves)
                self.plan = self._plan(self.tuning.final(winners))
            if callback:
                imported.result()
            ledger = self.compute(self.plan, progress, callback)
        results = imported.result().gather(self.plan, ledger, self.name, self.workers.pools)
        results = dataclasses.replace(results, folder=self.out, **more)
        results.description["config"] = settings.plain(self.config)
        if more:
            results.description["tuning"] = settings.plain(account)
        if self.out:
            from jaxrl_transfer.report.page import write_report

            with folder.locked(self.out):
                results.write(self.out)
                write_report(results, self.out)
        return results

    def compute(
        self, plan: SweepPlan, progress: Callable[[int], None], callback: Callback | None = None
    ) -> Ledger:
        ledger = Ledger(plan)
        progress(sum(len(x.lanes) * x.first_episode for x in (*plan.batches, *plan.finished)))
        for batch in plan.finished:
            ledger.add(batch, self._runs.finished(*batch.stored))  # type: ignore[misc]

        def listen(batch: Batch, record: Record, since: int) -> None:
            episodes = len(batch.lanes) * (record.episode - since)
            self.computed_episodes += episodes
            progress(episodes)
            if record.finished:
                ledger.add(batch, record)
            if callback:
                from jaxrl_transfer.sweep.frames import new_rows

                if len(rows := new_rows(plan, batch, record, since)):
                    callback(rows)

        if self._store:
            files.make_folder(self._store)
            for shelf in ("runs", "sources"):  # even if every run is stored, and none is written
                files.clear_partials(self._store / shelf)
        Scheduler(plan, self.workers, self._runs, self._sources).run(listen)
        return ledger

    def _plan(self, config: Config) -> SweepPlan:
        return make_plan(config, self._expansion.cells(config), self.workers.pools, self._runs)


def _import_reporting(draws: bool) -> Any:
    frames = importlib.import_module("jaxrl_transfer.sweep.frames")
    if draws:
        importlib.import_module("jaxrl_transfer.report.page")
        importlib.import_module("matplotlib.backends.backend_pdf")
    return frames


@contextlib.contextmanager
def prepared(
    config: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    classes: Classes | None = None,
    scheduler: str | None = None,
) -> Iterator[Sweep]:
    """Check everything, then hold the workers open. Arguments are as for `run_sweep`."""
    tune_cpu()
    classes = classes or Classes()
    if out is not None or classes != Classes():  # results must be of the code as it is now
        forget_traces()
    name, home = "sweep", Path()
    if not isinstance(config, Mapping):
        path = document.locate(config)
        name, home, config = path.stem, path.parent, document.read(path)
    checked = settings.build(Config, document.apply_overrides(config, overrides or {}), "")
    out = None if out is None else Path(out).expanduser()
    workers: Workers = LocalWorkers() if scheduler is None else DaskWorkers(scheduler)
    with contextlib.closing(workers), jax.enable_x64(False):  # see `in_32_bits`
        yield Sweep(name, checked, Expansion(home, classes), workers, out)
