"""Linear maps from labels on rows to a table over states and actions.

Both model a pair's mean label as features times the action's coefficients, plus the pair's own
effect. That effect is summed out, so a table of any size costs no more than its pairs.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import numpy as np

from jaxrl_transfer.core.grouped_ridge import GroupedRidge, updated_variances
from jaxrl_transfer.learners.columns.features import BLOCK, Features

FIRST_VARIANCE, VARIANCE_RANGE = 0.1, 1e10
"""Of a group, as a multiple of the noise's. The least is one over the rows, so that none dies out,
and the most is the second times that, which double precision can solve."""

FIRST_ROUNDS, LATER_ROUNDS = 8, 3
"""Of MacKay's updates: from scratch, and from the variances of similar labels."""


class Rows(NamedTuple):
    """[N] each. States are places in a list of distinct ones.

    Attributes:
        carried: The discount, or 0 if nothing follows.
        count: The visits that a row stands for.
        weight: That, times its inverse propensity, scaled to each action's effective count.
    """

    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    carried: np.ndarray
    count: np.ndarray  # type: ignore[assignment]  # a tuple has a method of this name
    weight: np.ndarray

    def among(self, kept: np.ndarray) -> "Rows":
        return Rows(*(column[kept] for column in self))

    def labels(self, values: np.ndarray) -> np.ndarray:
        """[..., N] from the next step's `values` [..., S]."""
        return self.reward + self.carried * values[..., self.next_state]


@dataclasses.dataclass(frozen=True)
class Design:
    """Attributes:
    x, group: [S, F] the states' features, and [F] the group of each.
    has_pairs: Whether states repeat, and the features cannot tell them all apart.
    """

    x: np.ndarray
    group: np.ndarray
    actions: int
    has_pairs: bool

    @classmethod
    def of(cls, features: Features, cells: np.ndarray, visits: np.ndarray, actions: int) -> Self:
        states = int(np.count_nonzero(visits))
        has_pairs = states <= visits.sum() / 2 and not features.tells_apart(states)
        return cls(features(cells), features.group, actions, bool(has_pairs))

    def at(self, states: np.ndarray | slice) -> Self:
        return dataclasses.replace(self, x=self.x[states])

    def totals(self, rows: Rows, values: np.ndarray) -> np.ndarray:
        """[..., S, A] sums of `values` [..., N] over each pair's rows."""
        pair, shape = rows.state * np.int64(self.actions) + rows.action, (len(self.x), self.actions)
        sums = [np.bincount(pair, x, np.prod(shape)) for x in values.reshape(-1, len(pair))]
        return np.reshape(sums, (*values.shape[:-1], *shape))

    def moments(self, counts: np.ndarray) -> np.ndarray:
        """[A, F, F] the features' second moments under each column of `counts` [S, A]."""
        found = np.zeros((counts.shape[1], *self.group.shape * 2))
        for moment, column in zip(found, counts.T, strict=True):
            seen = np.flatnonzero(column)
            for at in range(0, len(seen), BLOCK):
                rows = seen[at : at + BLOCK]
                scaled = self.x[rows] * np.sqrt(column[rows])[:, None]
                moment += scaled.T @ scaled
        return found

    def project(self, table: np.ndarray) -> np.ndarray:
        """[..., A, F] sums of the features, weighted by `table` [..., S, A]."""
        return (table.swapaxes(-1, -2).astype(self.x.dtype) @ self.x).astype(float)

    def expand(self, coefficients: np.ndarray) -> np.ndarray:
        """[..., S, A] from [..., A, F]."""
        return (self.x @ coefficients.swapaxes(-1, -2).astype(self.x.dtype)).astype(float)

    def variances(self, covariance: np.ndarray) -> np.ndarray:
        """[S, A] from the coefficients' `covariance` [A, F, F]."""
        found = np.empty((len(self.x), len(covariance)))
        for at in range(0, len(self.x), BLOCK):
            x = self.x[at : at + BLOCK]
            for action, matrix in enumerate(covariance.astype(x.dtype)):
                found[at : at + BLOCK, action] = np.einsum("sf,sf->s", x @ matrix, x)
        return found.clip(0)


class Fitted(NamedTuple):
    table: np.ndarray  # [..., S, A]
    coefficients: np.ndarray  # [..., A, F], which give the table of a state that has no rows


class Regression:
    """Coefficients that all actions share, plus each one's own, under fitted prior variances.

    Given the shared ones, the actions are independent, so the cost is in line with their number.

    Attributes:
        variances: Of each shared group, each own group and a pair's effect, over the noise's.
        noise: The variance of a row's label.
    """

    counts: np.ndarray
    variances: np.ndarray
    _moments: Any
    _kept: np.ndarray

    def __init__(
        self, design: Design, rows: Rows, labels: np.ndarray, like: "Regression | None" = None
    ) -> None:
        """Set the variances by the evidence of `labels` [K, N], going on from those of `like`."""
        self.design, self.rows, groups = design, rows, design.group.max() + 1
        self.counts = like.counts if like else design.totals(rows, rows.weight)
        self._moments = like._moments if like else None
        self.variances = like.variances if like else np.full(2 * groups + 1, FIRST_VARIANCE)
        centred, visits = labels - self._mean(labels), rows.count.sum()
        sums, squares = design.totals(rows, rows.weight * centred), centred**2 @ rows.weight
        projected, least = None, 1 / max(visits, 1)
        for _ in range(LATER_ROUNDS if like else FIRST_ROUNDS):
            self._factor()
            if design.has_pairs or projected is None:
                projected = design.project(sums * self._kept)
            shared, own = self._solve(projected)
            explained = ((shared + own) * projected).sum((1, 2))
            effects = np.zeros((len(labels), 1, 1))
            if design.has_pairs:
                effects = self._effects(sums, design.expand(shared + own))
                explained += self.variances[-1] * (self._kept * sums**2).sum((1, 2))
            noise = np.maximum(squares - explained, 1e-9 * squares + 1e-200) / visits
            sizes = [(x**2).sum(1).T @ (1 / noise) / len(noise) for x in (shared, own, effects)]
            self.variances = self._updated(sizes).clip(least, least * VARIANCE_RANGE)
        self._factor()
        self.noise = noise.mean()

    def fit(self, labels: np.ndarray) -> Fitted:
        mean, design = self._mean(labels), self.design
        sums = design.totals(self.rows, self.rows.weight * (labels - mean))
        coefficients = np.add(*self._solve(design.project(sums * self._kept)))
        table = design.expand(coefficients)
        table += mean[..., None] + (self._effects(sums, table) if design.has_pairs else 0)
        coefficients[..., 0] += mean
        return Fitted(table, coefficients)

    @property
    def pair_variance(self) -> float:
        return self.variances[-1] * self.design.has_pairs

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        """[A, F, F] of each action's coefficients."""
        passed = self._passed @ self._shared.root.T
        return self.noise * (self._own + passed @ passed.swapaxes(1, 2))

    @functools.cached_property
    def variance(self) -> np.ndarray:
        """[S, A] of the table."""
        of_features = self._kept**2 * self.design.variances(self.covariance)
        return of_features + self.noise * self.pair_variance * self._kept

    def _mean(self, labels: np.ndarray) -> np.ndarray:
        return labels @ self.rows.weight[:, None] / self.rows.weight.sum()

    def _factor(self) -> None:
        design, zeros = self.design, np.zeros(len(self.design.group))
        shared, self._prior = self.variances[:-1].reshape(2, -1)[:, design.group]
        self._kept = 1 / (1 + self.pair_variance * self.counts) if design.has_pairs else np.ones(())
        if design.has_pairs or self._moments is None:
            self._moments = design.moments(self.counts * self._kept)
        roots = np.stack([GroupedRidge.fit(x, zeros, self._prior).root for x in self._moments])
        self._own = roots.swapaxes(1, 2) @ roots
        self._passed = self._own / self._prior  # how much of the shared part each action keeps
        left = (self._moments @ self._passed).sum(0)
        self._shared = GroupedRidge.fit((left + left.T) / 2, zeros, shared)

    def _solve(self, projected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[..., 1, F] shared coefficients and [..., A, F] own ones."""
        alone, root = (self._own @ projected[..., None])[..., 0], self._shared.root
        shared = ((alone / self._prior).sum(-2, keepdims=True) @ root.T) @ root
        return shared, alone + (self._passed @ shared[..., None])[..., 0] - shared

    def _effects(self, sums: np.ndarray, table: np.ndarray) -> np.ndarray:
        return self.pair_variance * self._kept * (sums - self.counts * table)

    def _updated(self, sizes: list[np.ndarray]) -> np.ndarray:
        group, root = self.design.group, self._shared.root
        through = self._passed @ root.T - root.T
        spread = self._own.diagonal(0, 1, 2) + (through**2).sum(2)
        determined = [self._shared.determined, (1 - spread / self._prior).clip(0).sum(0)]
        # The features take up some of the directions that the pairs' effects would have.
        free = max(1 - np.sum(determined) / np.count_nonzero(self.counts), 0.05)
        size: Any = [*(np.bincount(group, x) for x in sizes[:2]), [sizes[2].sum()]]
        of_pairs = np.array([free * (1 - self._kept).sum()])
        directions = [*(np.bincount(group, x) for x in determined), of_pairs]
        return updated_variances(np.concatenate(size), np.concatenate(directions), 0, 1e-9)


class Coverage:
    """What rows can say of each pair under one wide prior, which no evidence narrows.

    Attributes:
        counts: [S, A] the rows' weight at each pair.
        covariance: [A, F, F] as multiples of the noise's variance.
    """

    def __init__(self, design: Design, counts: np.ndarray, pair_variance: float = 0.0) -> None:
        self.design, self.counts, self.pair_variance = design, counts, pair_variance
        self._kept = 1 / (1 + pair_variance * counts)
        ones = np.ones(len(design.group))
        roots = [GroupedRidge.fit(x, ones, ones).root for x in design.moments(counts * self._kept)]
        self.covariance = np.stack([root.T @ root for root in roots])

    def smooth(self, sums: np.ndarray, shift: np.ndarray | float = 0.0) -> Fitted:
        """The fit to labels with these `sums` [..., S, A], whose prior mean is `shift`.

        The map is symmetric. So given a policy's visits, it gives each row's weight in its value.
        """
        projected = self.design.project(sums * self._kept) + shift
        coefficients = (self.covariance @ projected[..., None])[..., 0]
        table = (self.design.expand(coefficients) + self.pair_variance * sums) * self._kept
        return Fitted(table, coefficients)

    @functools.cached_property
    def variance(self) -> np.ndarray:
        """[S, A] about one over the rows that bear on each pair."""
        of_features = self._kept**2 * self.design.variances(self.covariance)
        return of_features + self.pair_variance * self._kept
