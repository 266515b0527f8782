"""The lanes' scores, gathered by cell as they arrive."""

import collections
from typing import Any

import numpy as np

from jaxrl_transfer.sweep.plan import Batch, PlannedCell, SweepPlan
from jaxrl_transfer.sweep.scheduler import merged_versions
from jaxrl_transfer.sweep.store import Arrays, Record


class Ledger:
    """Each cell's scores [seeds, checkpoints], filled in as its lanes finish."""

    def __init__(self, plan: SweepPlan) -> None:
        self._rows = {seed: row for row, seed in enumerate(plan.config.seed_list)}
        self._scores: dict[Any, Arrays] = collections.defaultdict(dict)
        self._changed: dict[Any, np.ndarray] = {}
        self._widths: dict[Any, int] = collections.defaultdict(int)
        self._versions: list[dict[str, str]] = []
        self.platforms: set[str] = set()

    def add(self, batch: Batch, record: Record) -> None:
        """A finished batch, whose lanes are the record's first."""
        columns = np.searchsorted(record.scores["episode"][0], batch.checkpoints)
        for cell, (lanes, seeds) in by_cell(batch).items():
            key, rows = _key(cell), [self._rows[seed] for seed in seeds]
            for name, found in record.scores.items():
                if name not in self._scores[key]:
                    self._scores[key][name] = np.zeros((len(self._rows), len(columns)), found.dtype)
                self._scores[key][name][rows] = found[lanes][:, columns]
            if record.changed is not None and 0 in rows:
                self._changed[key] = np.array(record.changed)[lanes[rows.index(0)]].copy()
            self._widths[key] = max(self._widths[key], record.width)
        self.platforms.add(record.platform)
        if record.versions not in self._versions:
            self._versions.append(record.versions)

    def scores(self, cell: PlannedCell) -> Arrays:
        return self._scores[_key(cell)]

    def changed(self, cell: PlannedCell) -> np.ndarray | None:
        """The first seed's belief in each pair's change, if the learner looks for the shift."""
        return self._changed.get(_key(cell))

    def width(self, cell: PlannedCell) -> int:
        return self._widths[_key(cell)]

    @property
    def versions(self) -> dict[str, str]:
        """Of every library that any lane came from."""
        return merged_versions(self._versions)


def by_cell(batch: Batch) -> dict[PlannedCell, tuple[list[int], list[int]]]:
    """The places in the batch, and the seeds, of each cell's lanes."""
    found: dict[PlannedCell, Any] = collections.defaultdict(lambda: ([], []))
    for place, (cell, seed) in enumerate(batch.lanes):
        found[cell][0].append(place)
        found[cell][1].append(seed)
    return found


def _key(cell: PlannedCell) -> tuple[str, tuple[int, ...]]:
    return cell.key, cell.checkpoints
