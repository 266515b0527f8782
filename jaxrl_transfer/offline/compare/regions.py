"""Tests of whether a quantity moved, in each region of the states and under each action.

The quantity and the log that a row is from are both regressed on the state and the action. If
nothing moved, what is left of one says nothing of what is left of the other, however much practice
or the mix of states has changed (Robinson, 1988).
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jaxrl_transfer.core.numbers import number
from jaxrl_transfer.core.progress import Tell
from jaxrl_transfer.learners.columns.features import Features
from jaxrl_transfer.learners.columns.smoothers import Design, Regression, Rows
from jaxrl_transfer.offline.dataset import Dataset, independent_units, whole_log

QUANTILES, MOST_LEVELS, MOST_NEXT_LEVELS = 4, 100, 30
MOST_FINDINGS, SLIGHT = 3, 0.02
"""Of one quantity. One that is this share of an earlier one is only what its removal left."""

FALSE_ALARMS = 0.05
"""The chance that any test finds a change between two logs of one system is below this."""


class Quantity(NamedTuple):
    """Attributes:
    kind: "reward", "ending", "step" in a number, or the "level" that a category takes next, which
        is "final" if the task ends there.
    values: [N] on the rows that `has` keeps.
    share: Its part of the chance of a false alarm.
    """

    kind: str
    column: str
    level: Any
    values: np.ndarray
    has: np.ndarray
    share: float = 1.0


class Partition(NamedTuple):
    """Regions, each alone or under each action. `group` [N] is region x actions + action."""

    regions: list[str]
    actions: int
    group: np.ndarray


class Regions:
    """One source beside the target.

    Attributes:
        tests: A row for each quantity, region and action, or -1 for all actions. `p` allows for
            how many tests there are.
        findings: The rows that explain the rest, each found once those before it are taken out.
    """

    def __init__(self, data: Dataset, source: int, tell: Tell) -> None:
        self.data, self.logs = data, (data.logs[0], data.logs[source])
        parts = data.rows[0], data.rows[source]
        self.rows = rows = Rows(*map(np.concatenate, zip(*parts, strict=True)))
        self.is_new = np.arange(len(rows.state)) < len(parts[0].state)
        self.is_whole = np.concatenate(
            [np.arange(sum(map(len, x.parts))) < len(x) for x in self.logs]
        )
        visits = np.bincount(rows.state, rows.count, len(data.cells))
        features = Features.of(data.cells, visits, data.is_number)
        self.design = Design.of(features, data.cells, visits, len(data.actions))
        episodes = [whole_log(log, "episode") for log in self.logs]
        units = [
            np.arange(len(x.state))
            if ids is None
            else independent_units(ids, whole_log(log, "step"))
            for x, ids, log in zip(parts, episodes, self.logs, strict=True)
        ]
        self.unit = pd.factorize(np.append(units[0], -1 - units[1].astype(np.int64)))[0]
        # A row that counts many visits, outside any episode, is that many independent ones.
        is_alone = np.where(self.is_new, episodes[0] is None, episodes[1] is None)
        self.repeats = np.bincount(self.unit, rows.count * is_alone).clip(1)
        self.partitions = list(self._partitions())
        self._testers: dict[bytes, list[_Tester]] = {}
        self.weights = np.array([1 + 4 * (x.actions > 1) for x in self.partitions], float)
        total = sum(quantity.share for quantity in self._quantities()) * self.weights.sum()
        found = []
        for quantity in self._quantities():
            found.append(self._examine(quantity, total))
            tell(f"Compared {len(found)} quantities with {self.logs[1].origin.name}.")
        self.tests, self.findings = (
            pd.concat(x, ignore_index=True) for x in zip(*found, strict=True)
        )

    def _partitions(self) -> Iterator[Partition]:
        data, rows = self.data, self.rows
        ways = [([""], np.zeros(len(rows.state), int))]
        for column, cells in zip(data.space.columns, data.cells.T, strict=True):
            values = cells[rows.state]
            if column.levels is not None:
                counts = np.bincount(values.astype(int), rows.count)
                common = np.argsort(-counts, kind="stable")[:MOST_LEVELS]
                words = [f"{column.name} is {column.levels[level]!r}" for level in common]
                code = pd.Index(common).get_indexer(values) % (len(common) + 1)
                words.append(f"{column.name} is one of its rarer values")
            else:
                cuts = np.unique(
                    np.quantile(values, np.arange(1, QUANTILES) / QUANTILES, method="lower")
                )
                bounds, code = [*map(number, cuts)], np.searchsorted(cuts, values)
                spans = [f"above {x} and at most {y}" for x, y in itertools.pairwise(bounds)]
                words = [
                    f"{column.name} is {x}"
                    for x in (f"at most {bounds[0]}", *spans, f"above {bounds[-1]}")
                ]
            if np.ptp(code):
                ways.append((words, code))
        for words, code in ways:
            yield Partition(words, 1, code)
            if (actions := len(data.actions)) > 1:
                yield Partition(words, actions, code * actions + rows.action)

    def _quantities(self) -> Iterator[Quantity]:
        data, rows = self.data, self.rows
        ended, is_left = rows.carried == 0, np.bincount(rows.state, minlength=len(data.cells)) > 0
        every, going = np.ones_like(ended), self.is_whole & ~ended
        share = len(data.space.columns)  # what is paid counts as much as all of the columns do
        yield Quantity("reward", "", None, rows.reward, every, share)
        is_one_name = data.is_number.tolist() == [False]
        are_named = is_one_name and not is_left[rows.next_state[ended]].any()
        if np.ptp(1 * ended) and not are_named:
            yield Quantity("ending", "", None, 1.0 * ended, every, share)
        for column, cells in zip(data.space.columns, data.cells.T, strict=True):
            has = self.is_whole if are_named else going
            now, then = cells[rows.state[has]], cells[rows.next_state[has]]
            if column.levels is None and has.any():
                yield Quantity("step", column.name, None, then - now, has)
            elif column.levels is not None and (now != then).any():
                counts = np.bincount(then.astype(int))
                common = np.argsort(-counts, kind="stable")[
                    : min(np.count_nonzero(counts), MOST_NEXT_LEVELS)
                ]
                for level in common:
                    kind = "final" if are_named and not (now == level).any() else "level"
                    name = column.levels[level]
                    yield Quantity(
                        kind, column.name, name, 1.0 * (then == level), has, 1 / len(common)
                    )

    def _left(self, has: np.ndarray, values: np.ndarray) -> np.ndarray:
        """What the state and the action leave unexplained."""
        rows = self.rows.among(has)
        fitted = Regression(self.design, rows, values[None]).fit(values).table
        return values - fitted[rows.state, rows.action]

    def _examine(self, quantity: Quantity, total: float) -> tuple[pd.DataFrame, pd.DataFrame]:
        has, values = quantity.has, quantity.values
        if (key := has.tobytes()) not in self._testers:
            year = self._left(has, 1.0 * self.is_new[has])
            self._testers[key] = [
                _Tester(self, partition, has, year) for partition in self.partitions
            ]
        testers, varies = self._testers[key], np.ptp(values) > 1e-9 * np.abs(values).max()
        left = self._left(has, values) if varies else np.zeros(len(values))
        shares = self.weights * quantity.share / total

        def tested() -> pd.DataFrame:
            tables = [x.test(left, values, share) for x, share in zip(testers, shares, strict=True)]
            table = pd.DataFrame({x: np.concatenate([y[x] for y in tables]) for x in tables[0]})
            tester = np.arange(len(tables)).repeat([len(x["p"]) for x in tables])
            facts = {"kind": quantity.kind, "column": quantity.column, "level": quantity.level}
            return table.assign(tester=tester, deviation=values.std() * varies, **facts)

        tests = table = tested()
        findings = [table[:0]]
        while len(findings) <= MOST_FINDINGS and (clear := table[table["p"] < FALSE_ALARMS]).size:
            best = clear.loc[[clear["explained"].idxmax()]]
            if abs(best["shift"].item()) < SLIGHT * pd.concat(findings)["shift"].abs().max():
                break
            findings.append(tests.loc[best.index])
            left = left - best["shift"].item() * testers[best["tester"].item()].signal(
                best["group"].item()
            )
            table = tested()
        return tests, pd.concat(findings).drop_duplicates(["tester", "group"])


class _Tester:
    """One partition, with all that does not depend on the quantity."""

    def __init__(
        self, regions: Regions, partition: Partition, has: np.ndarray, year: np.ndarray
    ) -> None:
        rows, self.partition = regions.rows.among(has), partition
        self.group, self.size = partition.group[has], len(partition.regions) * partition.actions
        self.weight, self.is_new = rows.weight, regions.is_new[has]
        self.squares = rows.weight**2 / rows.count
        self.year = self._centred(year)
        self.cluster, distinct = pd.factorize(regions.unit[has] * np.int64(self.size) + self.group)
        unit, self.owner = np.divmod(distinct, self.size)
        self.repeats = regions.repeats[unit]
        self.lever = np.bincount(self.cluster, self.weight * self.year**2)
        self.scale = np.bincount(self.owner, self.lever, self.size).clip(1e-300)
        is_new = np.bincount(self.cluster, self.is_new) > 0
        units = [np.bincount(self.owner, self.repeats * x, self.size) for x in (is_new, ~is_new)]
        share = (self.lever / self.scale[self.owner]) ** 2 / self.repeats
        # Satterthwaite's count of the episodes that the estimate rests on.
        self.freedom = 1 / np.bincount(self.owner, share, self.size).clip(1e-300) - 1
        self.kept = np.flatnonzero((np.minimum(*units) >= 2) & (self.freedom > 0.5))

    def signal(self, group: int) -> np.ndarray:
        """[N] what a shift of 1 in this group adds to the residuals."""
        return self.year * (self.group == group)

    def test(self, left: np.ndarray, values: np.ndarray, share: float) -> dict[str, np.ndarray]:
        left, kept = self._centred(left), self.kept
        products = np.bincount(self.cluster, self.weight * self.year * left)
        shift = np.bincount(self.owner, products, self.size) / self.scale
        misses = (products - shift[self.owner] * self.lever) ** 2 / self.repeats
        clustered = np.bincount(self.owner, misses, self.size) * (1 + 1 / self.freedom.clip(0.5))
        # A small log that lacks a rare event would look surer than it is, by its own rows alone.
        noise = self._mean((left - shift[self.group] * self.year) ** 2, self.squares)
        pooled = noise * (spread := self._total(self.squares * self.year**2))
        error = np.sqrt(np.maximum(clustered, pooled)) / self.scale + 1e-5 * values.std() + 1e-300
        # A few rows may agree by chance. Measured as if nothing had moved, their noise is not 0.
        if_same = np.sqrt(self._mean(left**2, self.squares) * spread) / self.scale
        # Where the quantity is constant, all that is left of it is the regression's own error.
        shift *= self._total(np.abs(self._centred(values)) > 1e-9 * np.abs(values).max()) > 0
        chance = 2 * special.ndtr(-np.abs(shift) / np.maximum(error, if_same))[kept]
        shift, error, freedom = shift[kept], error[kept], self.freedom[kept]
        region, action = np.divmod(kept, self.partition.actions)
        return {
            "group": kept,
            "region": np.array(self.partition.regions, object)[region],
            "action": action if self.partition.actions > 1 else action - 1,
            "now": self._mean(values, self.weight * self.is_new)[kept],
            "shift": shift,
            "half": special.stdtrit(freedom, 0.975) * error,
            "explained": shift**2 * self.scale[kept],
            "p": np.minimum(chance * len(kept) / share, 1),
        }

    def _total(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.group, values, self.size)

    def _mean(self, values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return self._total(weight * values) / self._total(weight).clip(1e-300)

    def _centred(self, values: np.ndarray) -> np.ndarray:
        return values - self._mean(values, self.weight)[self.group]
