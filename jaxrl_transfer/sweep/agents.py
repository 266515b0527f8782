"""A sweep's results with the runs behind them, from which agents are made."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxrl_transfer.agent.agent import Agent
from jaxrl_transfer.agent.saving import absent, stored_learner
from jaxrl_transfer.compat import format1
from jaxrl_transfer.core import catalog, storage
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError, unknown
from jaxrl_transfer.core.protocols import Learner, Task
from jaxrl_transfer.core.simulator import checked_ranges
from jaxrl_transfer.report.folder import STORE
from jaxrl_transfer.report.results import Results
from jaxrl_transfer.sweep.config import coordinate
from jaxrl_transfer.sweep.store import Arrays, RunStore


@dataclasses.dataclass
class SweepResults(Results):
    folder: Path | None = None

    def agent(
        self,
        label: str,
        seed: int,
        where: dict[str, Any] | None = None,
        *,
        learner: Learner | None = None,
        task: Task | None = None,
        **more: Any,
    ) -> Agent:
        """One run's learner as it ended, ready to act and to go on learning.

        Args:
            where: Its value of each grid key, if the label has several cells. A key that is a
                plain word, such as `case`, may be given as a keyword instead.
            learner: The learner, if its class is your own. It takes the run's plain settings.
            task: The task, if its class is your own and the folder has format 1.
        """
        if self.folder is None:
            raise UserError("Trained runs are kept in a results folder. Give run_sweep one.")
        cell, version = self._cell(label, (where or {}) | more), self.description["format"]
        table = dict(cell["learner"])
        name = table.pop("name")
        if learner is None:
            if name not in catalog.LEARNERS or cell.get("own_class"):
                raise UserError(f"{name!r} is a learner of your own. Pass it as `learner`.")
            learner = stored_learner(version, name, table)
        else:  # its numbers and words are those that the run had, which tuning may have chosen
            plain = int | float | str | None
            stored = {k: x for k, x in table.items() if isinstance(x, plain)}
            own = {k: x for k, x in stored.items() if isinstance(getattr(learner, k, ()), plain)}
            learner = learner.replace(**own)
        # The tables of an earlier format are moved into a folder of their own; its runs stay.
        moved = self.folder.name == f"format-{version}" and not (self.folder / STORE).exists()
        store = (self.folder.parent if moved else self.folder) / STORE
        if (found := (format1.run if version == 1 else _run)(store, cell, seed)) is None:
            raise UserError(f"The store holds no finished run of {label!r} with seed {seed}.")
        arrays, capacity = found
        arrays, tables = storage.section(arrays, ".state"), storage.section(arrays, ".spec.")
        if version == 1:
            spec, sources = format1.run_task(cell, seed, learner.uses_known_ratio, task)
        else:
            tables |= storage.section(arrays, ".spec.")
            spec, sources = Spec.from_stored(cell["spec"], tables), cell["source_rows"]
        rows = Transitions.shapes(spec, **sources)
        when = {"version": version, "seed": seed, "episodes": cell["episodes"]}
        if any(name.startswith(".memory.simulated") for name in arrays):
            when["simulation"] = absent(checked_ranges(cell["source"]["ranges"] or {}))
        return Agent.from_stored(learner, spec.replace(capacity=capacity), rows, arrays, **when)

    def _cell(self, label: str, where: dict[str, Any]) -> dict[str, Any]:
        cells = [cell for cell in self.description["cells"] if cell["label"] == label]
        if not cells:
            raise unknown("label", label, self.description["config"]["learners"])
        for key, value in where.items():
            if key not in cells[0]["coordinates"]:
                raise unknown("grid key", key, cells[0]["coordinates"])
            known = [str(cell["coordinates"][key]) for cell in cells]
            cells = [cell for cell in cells if cell["coordinates"][key] == coordinate(value)]
            if not cells:
                raise unknown(f"value of {key}:", value, set(known))
        if len(cells) > 1:
            raise UserError(
                f"{label!r} has {len(cells)} cells here. Choose one, as with "
                f"where={cells[0]['coordinates']}."
            )
        return cells[0]


def _run(store: Path, cell: dict[str, Any], seed: int) -> tuple[Arrays, int] | None:
    """The run's arrays, and its capacity."""
    runs = RunStore(store / "runs")
    for entry, row in runs.places.get((cell["stored_as"], seed), ()):
        if entry.header["episode"] == cell["episodes"] and (record := runs.record(entry)):
            return {name: array[row] for name, array in record.state.items()}, record.capacity
    return None
