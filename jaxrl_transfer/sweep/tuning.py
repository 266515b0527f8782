"""The [tune] table: try each learner's candidates on other seeds, and keep its best."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxrl_transfer.core import settings
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.sweep.config import MOST_LANES, Config, axis, coordinate, owner
from jaxrl_transfer.sweep.document import flatten, split_key, with_value

if TYPE_CHECKING:
    import pandas as pd

Metric = Literal["regret", "gap", "return", "value"]
NEED_A_MODEL = ("regret", "gap")
FIRST_SEED = MOST_LANES
"""A count of tuning seeds starts here, past any count of reported ones."""


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Attributes:
    metric: None until it is known whether every task has a model.
    candidates: Dotted keys of learners' settings, each with its values.
    """

    config: Config
    seeds: tuple[int, ...]
    metric: str | None
    candidates: dict[str, list[Any]]

    @classmethod
    def of(cls, config: Config) -> "Tuning | None":
        if not config.tune:
            return None
        table = dict(config.tune)
        if "seeds" not in table:
            raise UserError("tune.seeds is required: a count, or a list of seeds to tune on.")
        limits = {"least": 0}
        seeds = settings.checked(
            table.pop("seeds"), int | tuple[int, ...], "tune.seeds", limits=limits
        )
        if isinstance(seeds, int):
            settings.checked(seeds, int, "tune.seeds", limits={"most": MOST_LANES})
            seeds = tuple(range(FIRST_SEED, FIRST_SEED + seeds))
        if not seeds or len(set(seeds)) < len(seeds):
            raise UserError("tune.seeds must hold at least one seed, and none twice.")
        if shared := sorted(seed for seed in seeds if seed in config.seed_list):
            raise UserError(
                f"tune.seeds overlap the reported seeds, at {shared[0]}. A setting must not be "
                "chosen on the runs that report it."
            )
        metric = settings.checked(table.pop("metric", None), Metric | None, "tune.metric")
        candidates = flatten(table, "tune")
        if not candidates:
            raise UserError('[tune] needs a key such as "learners.psrl.optimism" = [0.1, 0.5].')
        for key in candidates:
            _check_key(key, config)
            candidates[key] = list(axis(key, candidates[key], config))
        return cls(config, seeds, metric, candidates)

    @property
    def labels(self) -> list[str]:
        return [label for label in self.config.learners if label in map(owner, self.candidates)]

    def trials(self) -> Config:
        """The sweep of all candidates, scored once, at its end."""
        grid = self.config.grid or {}
        return self.config.replace(
            learners={label: self.config.learners[label] for label in self.labels},
            grid={k: x for k, x in grid.items() if owner(k) in (None, *self.labels)}
            | self.candidates,
            seeds=self.seeds,
            checkpoints=1,
            baseline=None,
        )

    def final(self, winners: Mapping[str, Any]) -> Config:
        """The reported sweep, with this value of each tuned key."""
        tables = {"learners": self.config.learners}
        for key, value in winners.items():
            tables = with_value(tables, split_key(key), value)
        return self.config.replace(learners=tables["learners"])

    def with_metric(self, has_model: bool) -> "Tuning":
        """By default, the report's first metric that these tasks have."""
        if self.metric in NEED_A_MODEL and not has_model:
            raise UserError(
                f'tune.metric = "{self.metric}" needs tabular tasks. Choose "return" or "value".'
            )
        wanted = [name.removesuffix("_percent") for name in self.config.report.metrics]
        known = ("return", "value", *NEED_A_MODEL * has_model)
        usable = [name for name in (*wanted, "value") if name in known]
        return dataclasses.replace(self, metric=self.metric or usable[0])

    def choose(self, curves: "pd.DataFrame") -> tuple["pd.DataFrame", dict[str, Any], Any]:
        """From the trials' curves: their scores, each key's winner, and the report's account."""
        keys = list(curves.columns[: curves.columns.get_loc("seed")])
        trials = curves[[*keys, "seed"]].assign(score=curves[self.metric])
        winners: dict[str, Any] = {}
        learners = {}
        for label in self.labels:
            own = {key: list(x) for key, x in self.candidates.items() if owner(key) == label}
            points = list(itertools.product(*own.values()))
            scores = trials.loc[trials["learner"] == label, "score"].to_numpy(float)
            # Cells come in the order case, other grid keys, candidates; rows then by seed.
            scores = scores.reshape(-1, len(points), len(self.seeds))
            winner = dict(zip(own, points[self._best(label, scores)], strict=True))
            winners |= winner
            learners[label] = {
                "trials": len(points),
                "candidates": {key: list(map(coordinate, x)) for key, x in own.items()},
                "winner": {key: coordinate(value) for key, value in winner.items()},
                "at_edge": [key for key in own if _at_edge(winner[key], own[key])],
            }
        return trials, winners, {"metric": self.metric, "seeds": self.seeds, "learners": learners}

    def _best(self, label: str, scores: np.ndarray) -> int:
        """Of scores [tasks, candidates, seeds]. Each task counts equally, whatever its units."""
        means = scores.mean(2) * (-1 if self.metric in NEED_A_MODEL else 1)
        sound = np.isfinite(means).all(0)
        if not sound.any():
            raise UserError(f"Every candidate of learners.{label} had a run that failed.")
        means = means[:, sound]
        spread = np.ptp(means, 1, keepdims=True)
        scaled = (means - means.min(1, keepdims=True)) / np.where(spread > 0, spread, 1)
        return int(np.flatnonzero(sound)[scaled.mean(0).argmax()])


def _check_key(key: str, config: Config) -> None:
    parts = split_key(key)
    if parts[0] != "learners" or len(parts) < 3 or parts[2] in ("name", "episodes"):
        raise UserError(
            f"Unknown key {key!r} in [tune], which takes seeds, metric, and learners' settings "
            'such as "learners.psrl.optimism".'
        )
    for other in map(split_key, config.grid or {}):
        if other[: len(parts)] == parts[: len(other)]:
            raise UserError(f"{key} is both tuned and on the grid. Keep it in one of them.")


def _at_edge(winner: Any, values: list[Any]) -> bool:
    numeric = all(isinstance(x, int | float) and not isinstance(x, bool) for x in values)
    return numeric and len(values) > 1 and winner in (min(values), max(values))
