"""Check a sweep's settings and expand them into cells."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from jaxrl_transfer.core import catalog, settings
from jaxrl_transfer.core.errors import UserError, unknown
from jaxrl_transfer.core.protocols import Learner, Source, Task
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.sweep.document import split_key, with_value
from jaxrl_transfer.sweep.plugins import Classes

MOST_CELLS = 20_000
MOST_LANES = 1_000_000
MOST_ROWS = 50_000_000

Table = dict[str, Any]
Score = Literal["regret", "gap", "gap_percent", "return", "value", "samples", "lower", "upper"]


class ReportSettings(PyTree):
    x: Literal["episode", "samples"] = setting("episode", doc="The curves' horizontal axis.")
    log_x: bool = setting(False, doc="Draw that axis in logs.")
    metrics: tuple[Score, ...] = setting(
        ("regret", "gap", "return"), doc="Scores to draw. The first is the one compared."
    )
    gap: float = setting(0.1, doc="Report the episodes taken to stay within this gap.", least=0)
    level: float | None = setting(
        None, doc="Report the episodes taken to reach this value instead."
    )


class Config(PyTree):
    """The keys of a sweep file."""

    learners: Table = setting(doc="Add a table such as [learners.adaptive].")
    episodes: int = setting(1000, doc="Target episodes in each run.", least=1)
    seeds: int | tuple[int, ...] = setting(8, doc="A count, from seed 0, or a list.", least=0)
    checkpoints: int | tuple[int, ...] = setting(50, doc="A count or a list of episodes.", least=1)
    baseline: str | None = setting(None, doc="The label that paired differences are taken from.")
    batch_width: int | None = setting(
        None, doc="Lanes in one compiled call.", least=1, most=MOST_LANES
    )
    task: Table | None = setting(None, doc="The target and its sources.")
    source: Table | None = setting(None, doc="Where source data comes from.")
    cases: Table | None = setting(None, doc="Named tables, each with its own task or source.")
    grid: Table | None = setting(None, doc="Dotted keys, each with a list of values.")
    tune: Table | None = setting(None, doc="seeds, metric, and learners' keys with candidates.")
    report: ReportSettings = setting(ReportSettings(), doc="What the report draws.")

    def validate(self) -> None:
        if not self.learners:
            raise UserError("There are no learners. Add a table such as [learners.adaptive].")
        if not self.seeds:
            raise UserError("seeds must be a count of at least 1, or a list that is not empty.")
        if isinstance(self.seeds, tuple) and len(set(self.seeds)) < len(self.seeds):
            raise UserError("seeds lists a seed twice, which would count its run twice.")
        if self.baseline is not None and self.baseline not in self.learners:
            raise unknown("baseline", self.baseline, self.learners)

    @property
    def seed_list(self) -> range | tuple[int, ...]:
        return range(self.seeds) if isinstance(self.seeds, int) else self.seeds


class Case(PyTree):
    task: Table | None = setting(None, doc="Replaces [task].")
    source: Table | None = setting(None, doc="Replaces [source].")


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One learner at one point of the grid. Its task and source are loaded.

    Attributes:
        coordinates: Its case and its value of each grid key that applies to it.
        resolved: Every setting, defaults included, as JSON values.
    """

    label: str
    coordinates: dict[str, Any]
    learner: Learner
    task: Task
    source: Source | None
    episodes: int
    resolved: dict[str, Any]


class Expansion:
    """Makes configs' cells, reading each file once. Paths are relative to `folder`."""

    def __init__(self, folder: Path = Path(), own: Classes | None = None) -> None:
        self.folder, own = folder, own or Classes()
        self.learner_names: dict[str, Any] = {**catalog.LEARNERS, **own.learners}
        self.task_names: dict[str, Any] = {**catalog.TASKS, **own.tasks}
        self.source_names: dict[str, Any] = {**catalog.SOURCES, **own.sources}
        self._loaded: dict[Any, Any] = {}

    def cells(self, config: Config) -> list[Cell]:
        self.config = config
        self.cases = {
            name: settings.checked(case, Case, f"cases.{name}")
            for name, case in (config.cases or {}).items()
        }
        self.grid = {key: axis(key, values, config) for key, values in (config.grid or {}).items()}
        for name in ("task", "source"):
            replaced = [getattr(case, name) is not None for case in self.cases.values()]
            if getattr(config, name) and replaced and all(replaced):
                raise UserError(f"Every case has its own {name}. Set cases.NAME.{name} instead.")
        self._check_size()
        return [
            self._cell(label, case, point)
            for case in self.cases or [None]
            for label in self.config.learners
            for point in self._points(label)
        ]

    def _keys(self, label: str) -> list[str]:
        return [key for key in self.grid if owner(key) in (None, label)]

    def _points(self, label: str) -> Iterator[dict[str, Any]]:
        keys = self._keys(label)
        for values in itertools.product(*(self.grid[key] for key in keys)):
            yield dict(zip(keys, values, strict=True))

    def _check_size(self) -> None:
        config = self.config
        cells = max(len(self.cases), 1) * sum(
            math.prod(len(self.grid[key]) for key in self._keys(label)) for label in config.learners
        )
        lanes = cells * len(config.seed_list)
        each = (
            config.checkpoints if isinstance(config.checkpoints, int) else len(config.checkpoints)
        )
        for size, limit, what in (
            (cells, MOST_CELLS, "cells"),
            (lanes, MOST_LANES, "runs (cells x seeds)"),
            (lanes * each, MOST_ROWS, "rows (runs x checkpoints)"),
        ):
            if size > limit:
                raise UserError(f"This sweep has {size:,} {what}; the limit is {limit:,}.")
        for key, values in self.grid.items():
            if len(set(map(coordinate, values))) < len(values):
                raise UserError(f"Grid key {key!r} lists a value twice.")

    def _cell(self, label: str, case: str | None, point: dict[str, Any]) -> Cell:
        config, own = self.config, self.cases[case] if case is not None else Case()
        where = f"learners.{label}"
        tables: Table = {
            "episodes": config.episodes,
            "task": (config.task if own.task is None else own.task) or {},
            "source": (config.source if own.source is None else own.source) or {},
            "learners": {label: settings.checked(config.learners[label], Table, where)},
        }
        for key, value in point.items():
            tables = with_value(tables, split_key(key), value)

        table = dict(tables["learners"][label])
        if "episodes" in point and "episodes" in table:
            raise UserError(f"episodes is on the grid, so {where} cannot have its own.")
        name, episodes = table.pop("name", label), table.pop("episodes", tables["episodes"])
        episodes = settings.checked(episodes, int, f"{where}.episodes", limits={"least": 1})
        kind = catalog.find(f"learner in [{where}]:", name, self.learner_names)
        learner = settings.build(kind, table, where, self.folder)
        task, source, resolved = self._load(tables["task"], tables["source"])
        if source:
            source.check(learner, task)
        resolved = {"learner": {"name": name, **settings.plain(learner)}, **resolved}
        coordinates = {key: coordinate(value) for key, value in point.items()}
        if case is not None:
            coordinates = {"case": case, **coordinates}
        return Cell(label, coordinates, learner, task, source, episodes, resolved)

    def _load(self, task_table: Table, source_table: Table) -> tuple[Task, Source | None, Table]:
        """The loaded task and source, and their settings."""
        task_key, both_key = _identity(task_table), _identity([task_table, source_table])
        if task_key not in self._loaded:
            table = dict(task_table)
            if "name" not in table:
                raise UserError('task.name is required, such as name = "trap-grid" under [task].')
            name = table.pop("name")
            kind = catalog.find("task", name, self.task_names)
            task = settings.build(kind, table, "task", self.folder)
            self._loaded[task_key] = task.load(), {"name": name, **settings.plain(task)}
        task, resolved = self._loaded[task_key]
        if not source_table:
            return task, None, {"task": resolved, "source": None}
        if both_key not in self._loaded:
            table = dict(source_table)
            if ("collect" in table) == ("logs" in table):
                raise UserError("[source] needs either collect or logs, and not both.")
            name = table.pop("collect", "logs")
            kind = catalog.find("source.collect", name, self.source_names)
            source = settings.build(kind, table, "source", self.folder)
            self._loaded[both_key] = source.load(task), {"collect": name, **settings.plain(source)}
        source, source_resolved = self._loaded[both_key]
        return task, source, {"task": resolved, "source": source_resolved}


def axis(key: str, values: Any, config: Config) -> list[Any]:
    """The values of a key that is on the grid, or tuned."""
    first, *rest = split_key(key)
    if first not in ("task", "source", "learners", "episodes"):
        raise unknown("start of a key:", first, ("task", "source", "learners", "episodes"))
    if len(rest) < {"learners": 2, "episodes": 0}.get(first, 1):
        raise UserError(f"The key {key!r} must name one setting, such as task.success.")
    if first == "learners" and rest[0] not in config.learners:
        raise unknown(f"learner in the key {key!r}:", rest[0], config.learners)
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range) or not values:
        raise UserError(f"{key!r} needs a list of values, not {values!r}.")
    return values  # type: ignore[return-value]


def _identity(value: Any) -> Any:
    """Equal only for the same settings. An object, whose text may leave data out, is itself."""
    if isinstance(value, Mapping):
        return frozenset((key, _identity(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    plain = value is None or isinstance(value, int | float | str | Path)
    return type(value), value if plain else id(value)


def owner(key: str) -> str | None:
    """The label whose cells a grid key multiplies; None if it multiplies every learner's."""
    parts = split_key(key)
    return parts[1] if parts[0] == "learners" else None


def coordinate(value: Any) -> Any:
    """A grid value as it appears in a table: a number or text."""
    value = settings.plain(value)
    return value if isinstance(value, int | float | str) else json.dumps(value)
