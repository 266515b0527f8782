"""The two stages of RWT (Chai et al., 2026): the sources' baseline, and the target's correction."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from jaxrl_transfer.learners.columns.features import Features
from jaxrl_transfer.learners.columns.precision import precision, weighted
from jaxrl_transfer.learners.columns.smoothers import Design, Regression, Rows
from jaxrl_transfer.learners.columns.sweeps import Span, fixed_point
from jaxrl_transfer.learners.columns.vouching import Vouching

CAUTION = 1.0
"""Posterior deviations that an action's value is marked down by, in choosing and in backups."""

SHARE_PRECISION = 16.0
"""Of the prior on how much a baseline counts, whose mean is 1 for the pool and 0 for the others."""

MOST_CREEP = 1 / 3
"""Where the state counts the steps, one table serves them all, and true values stop rising after as
many backups as there are steps. If they rise by this many deviations more, the regression has
blurred the steps, so that waiting seems to pay for ever. Each step then keeps its own table."""

MOST_APART = 4
"""Of several sources, the largest that each get a baseline of their own, beside their pool's."""


class Advice(NamedTuple):
    """[S, A] each, at one step."""

    mean: np.ndarray
    deviation: np.ndarray
    is_vouched: np.ndarray

    @property
    def scores(self) -> np.ndarray:
        """The policy is greedy in these."""
        return np.where(self.is_vouched, self.mean - CAUTION * self.deviation, -np.inf)


@dataclasses.dataclass(frozen=True)
class Policy:
    """Action values for any state, with T steps, or one for all, and K fits of the variances.

    Attributes:
        coefficients: [T, A, F]
        fit_of: [T] which fit serves each step.
        covariance, pair_variance: [K, A, F, F] and [K].
        known: [S, d] the states whose pairs have effects of their own; often none.
        known_mean, known_deviation: [T, S, A] and [K, S, A].
    """

    features: Features
    vouching: Vouching
    coefficients: np.ndarray
    fit_of: np.ndarray
    covariance: np.ndarray
    pair_variance: np.ndarray
    known: np.ndarray
    known_mean: np.ndarray
    known_deviation: np.ndarray

    def advice(self, cells: np.ndarray, step: int) -> Advice:
        step = min(step, len(self.fit_of) - 1)
        fit, design = self.fit_of[step], Design(self.features(cells), self.features.group, 0, False)
        advice = Advice(
            design.expand(self.coefficients[step]),
            np.sqrt(design.variances(self.covariance[fit]) + self.pair_variance[fit]),
            self.vouching(design, cells),
        )
        if len(self.known):
            place = self._places.get_indexer(_index(cells[:, self.features.columns]))
            tables = self.known_mean[step], self.known_deviation[fit]
            for column, table in zip(advice[:2], tables, strict=True):
                column[place >= 0] = table[place[place >= 0]]
        return advice

    def arrays(self) -> dict[str, np.ndarray]:
        found = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        for part in ("features", "vouching"):
            found |= {f"{part}.{name}": x for name, x in vars(found.pop(part)).items()}
        return found

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        parts: Any = (
            kind(*(arrays[f"{part}.{field.name}"] for field in dataclasses.fields(kind)))
            for part, kind in (("features", Features), ("vouching", Vouching))
        )
        return cls(*parts, *(arrays[field.name] for field in dataclasses.fields(cls)[2:]))

    @functools.cached_property
    def _places(self) -> pd.Index:
        return _index(self.known)


class Logs:
    """Rows on one list of distinct states, with their features. Policies are learned from it.

    Attributes:
        cells: [S, d] the states.
        sources: Their pool, and then the largest of them if there are several.
        given: The target's rows and the sources', before any were weighted by their precision.
    """

    def __init__(
        self,
        cells: np.ndarray,
        is_number: np.ndarray,
        actions: int,
        target: Rows,
        sources: Sequence[Rows],
    ) -> None:
        self.cells, self.is_number, self.target, self.sources = cells, is_number, target, sources
        self.given = target, *sources
        visits = np.sum(
            [np.bincount(x.state, x.count, len(cells)) for x in (target, *sources[:1])], 0
        )
        self.features = Features.of(cells, visits, is_number)
        self.design = Design.of(self.features, cells, visits, actions)
        self._baselines: list[list[Regression]] = []
        if sources:  # weights from a target's own rows would favour those that were lucky
            found = precision(self.design, sources[0])
            self.target, *self.sources = (weighted(rows, found) for rows in (target, *sources))

    @staticmethod
    def pooled(sources: Sequence[Rows]) -> list[Rows]:
        """What the constructor takes as `sources`."""
        if len(sources) < 2:
            return list(sources)
        largest = sorted(sources, key=lambda rows: -rows.count.sum())[:MOST_APART]
        return [Rows(*map(np.concatenate, zip(*sources, strict=True))), *largest]

    def learn(self, span: Span, target: Rows | None = None) -> tuple[Policy, np.ndarray]:
        """The policy and its actions [T, S], from all the target's rows or from these."""
        target = self.target if target is None else target
        if not self.sources:
            target = weighted(target, precision(self.design, target))
        counts = self.design.totals(target, target.count)
        vouching = Vouching.of(self.design, counts, self.cells, self.is_number)
        is_vouched, known = vouching(self.design, self.cells), self._known
        values, stages = np.zeros(len(counts)), None
        fits: list[tuple[Any, ...]] = []
        steps: list[tuple[Any, ...]] = []

        def backup(values: np.ndarray) -> np.ndarray:
            assert stages
            mean, coefficients = stages.fit(values)
            scores = Advice(mean, stages.deviation, is_vouched).scores
            del steps[0 if span.is_discounted else span.steps :]
            actions = scores.argmax(1).astype(np.int16)
            steps.insert(0, (coefficients, len(fits) - 1, mean[known], actions))
            return span.bounded(scores.max(1))

        for refits in span.backups:
            if refits:
                stages = _Stages(self, target, values, stages)
                fits.append((stages.covariance, stages.pair_variance, stages.deviation[known]))
            values = backup(values)
        if span.is_stationary:
            by_step, settled = steps.copy(), fixed_point(backup, values)
            rise, spread = (settled - values)[target.state].mean(), values[target.state].std()
            if span.is_discounted or rise <= MOST_CREEP * spread:
                backup(settled)
                steps, fits = [(steps[0][0], 0, *steps[0][2:])], fits[-1:]
            else:
                steps = by_step
        coefficients, fit_of, means, actions = map(np.array, zip(*steps, strict=True))
        covariance, pair_variance, deviations = map(np.array, zip(*fits, strict=True))
        tables = self.cells[known][:, self.features.columns], means, deviations
        parts = coefficients, fit_of, covariance, pair_variance, *tables
        return Policy(self.features, vouching, *parts), actions

    def baselines(self, number: int, values: np.ndarray) -> list[Regression]:
        """The sources' regressions at a fit of the variances, which all of the folds share."""
        if number == len(self._baselines):
            before: Any = self._baselines[-1] if number else [None] * len(self.sources)
            both = zip(self.sources, before, strict=True)
            fits = [Regression(self.design, x, x.labels(values)[None], like) for x, like in both]
            self._baselines.append(fits)
        return self._baselines[number]

    @functools.cached_property
    def _known(self) -> np.ndarray:
        """The states that some log acts in, if pairs have effects of their own."""
        acted = np.concatenate([rows.state for rows in (self.target, *self.sources[:1])])
        return np.flatnonzero(np.bincount(acted) * self.design.has_pairs)


class _Stages:
    """The baselines, how much each counts, and the correction, for labels like these."""

    def __init__(self, logs: Logs, target: Rows, values: np.ndarray, like: Self | None) -> None:
        self.number: int = like.number + 1 if like else 0
        self.target, self.baselines = target, logs.baselines(self.number, values)
        labels, at = target.labels(values), (target.state, target.action)
        told = np.array([x.fit(x.rows.labels(values)).table[at] for x in self.baselines])
        self.shares = _shares(told.reshape(-1, len(labels)), labels, target.weight)
        left = labels - self.shares @ told.reshape(-1, len(labels))
        self.correction: Regression = Regression(
            logs.design, target, left[None], like.correction if like else None
        )
        parts = [*zip(self.shares**2, self.baselines, strict=True), (1.0, self.correction)]
        self.covariance = sum(share * x.covariance for share, x in parts)
        self.pair_variance = sum(share * x.noise * x.pair_variance for share, x in parts)
        self.deviation = np.sqrt(sum(share * x.variance for share, x in parts if share))

    def fit(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[S, A] action values given the next step's `values`, and their coefficients [A, F]."""
        table, coefficients, target = np.zeros_like(self.deviation), 0, self.target
        for share, baseline in zip(self.shares, self.baselines, strict=True):
            if share:
                found = baseline.fit(baseline.rows.labels(values))
                table += share * found.table
                coefficients += share * found.coefficients
        found = self.correction.fit(target.labels(values) - table[target.state, target.action])
        return table + found.table, coefficients + found.coefficients


def _shares(told: np.ndarray, labels: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """[M] how much each baseline counts, by how well what it `told` [M, N] fits the target."""
    first = 1.0 * (np.arange(len(told)) == 0)
    if not len(told):
        return first
    told, labels = (x - x @ weight[:, None] / weight.sum() for x in (told, labels))
    noise = ((labels - told) ** 2 @ weight).min() / weight.sum() + 1e-9 * labels.var() + 1e-200
    moment = told * weight @ told.T / noise + SHARE_PRECISION * np.eye(len(told))
    sums, shares = told * weight @ labels / noise + SHARE_PRECISION * first, first.copy()
    for at in np.tile(np.arange(len(told)), 100 * len(told) - 99):  # least squares, none below 0
        shares[at] = max(shares[at] + (sums[at] - moment[at] @ shares) / moment[at, at], 0)
    return shares / max(shares.sum(), 1)


def _index(cells: np.ndarray) -> pd.Index:
    return pd.MultiIndex.from_arrays(cells.T)
