"""Checks on the posterior against the rows themselves, for a decision that gets no second try.

A learner that errs soon finds out. A plan made from logs does not, and it seeks out whatever the
posterior gets wrong. Tables over pairs are [T, A, S]. `scripts/log_figures.py decisions` measures
what these checks and their constants are worth.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl_transfer.offline.valuation import Course

CONFIRMING_ROWS = 3
"""So many target rows confirm the shift that is believed at a pair."""
RARE = 2.0
"""Events are rare if one reward deviates by this many times as much as pairs' means do."""
MOST_RATIO = 5.0
"""A target row speaks for at most this many times its share of a policy's steps."""
SAMPLING, RESIDUAL, UNCONFIRMED = 1.15, 0.7, 0.3
"""A value's deviation takes in these multiples of its three kinds of error: see `Caution.doubt`."""


class Residuals(NamedTuple):
    """How the target's rows depart from the model, along one policy's course.

    Attributes:
        table: [H, A, S] what to add to each reward to make a value doubly robust.
        effect, weight: [N] what one visit of each merged row adds to that value, and its weight.
    """

    table: np.ndarray
    effect: np.ndarray
    weight: np.ndarray


class Caution:
    """Attributes:
    hidden: What a rare reward that a pair has yet to show adds to the variance of its mean.
    unconfirmed: How wrong each pair's reward may be, in the same direction at all of them.
    """

    def __init__(
        self, model: Any, believed: np.ndarray, shared: np.ndarray, rows: Any, discount: float
    ) -> None:
        """From the counts, the `believed` rewards, their `shared` shift and the target's rows."""
        visits, reward, variance, believed = (
            np.asarray(x, float).swapaxes(-1, -2)
            for x in (model.visits, model.reward, model.reward_variance, believed)
        )
        new, old = visits[0], visits[1:].sum(0)
        self.rows, self.discount, self.visits = rows, discount, new
        squares, freedom = (visits * variance).sum(0), np.maximum(visits - 1, 0).sum(0)
        of_pair = squares / freedom.clip(1)
        of_action = (squares.sum((0, 2)) / freedom.sum((0, 2)).clip(1))[:, None]
        self.hidden = np.maximum(of_action - of_pair, 0) / (new + old + 1)
        self.unseen_noise = np.maximum(of_pair - variance[0], 0) + of_action / (new + 1)

        # A shift that differs from pair to pair may differ as much where the target has not been.
        confirmed = shared[(new >= min(CONFIRMING_ROWS, new.max())) & (old > 0)]
        confirmed = confirmed if confirmed.size else np.zeros(1)
        beyond = np.abs(shared - np.clip(shared, confirmed.min(), confirmed.max()))
        self.unconfirmed = (confirmed.std() + beyond) / (1 + new)

        # Where rare events drown the differences between pairs, one row or its absence can set a
        # belief. A rise that rests on a row or two is then unconfirmed, and so is a clean record.
        if old.any():
            before = (visits * reward)[1:].sum(0) / old.clip(1e-30)
            rare = of_action > RARE**2 * np.cov(before.ravel(), aweights=old.ravel(), ddof=0)
            rise = np.maximum(believed - before - shared, 0) * (old > 0) * (new > 0)
            self.unconfirmed += rare * (rise / np.maximum(new / 2, 1) + np.sqrt(self.hidden))

    def penalty(self, variance: np.ndarray, practice: Course) -> np.ndarray:
        """How much more doubtful each pair is than those of current practice, as a deviation.

        Args:
            variance: The posterior's, of each pair's reward and next value.
        """
        deviation = np.sqrt(variance + self.hidden)
        usual = np.average(deviation, weights=self._totals(practice))
        return np.maximum(deviation - usual, 0) + self.unconfirmed

    def risk(self, variance: np.ndarray, course: Course) -> float:
        """What a policy's value is marked down by, in choosing among plans."""
        visits = self._totals(course)
        deviation = np.sqrt((visits**2 * (variance + self.hidden)).sum())
        return deviation / 2 + (visits * self.unconfirmed).sum()

    def residuals(self, course: Course) -> Residuals:
        rows, totals = self.rows, self._totals(course)
        least = totals * self.visits.sum() / totals.sum() / MOST_RATIO
        share = 1 / np.maximum(self.visits, least).clip(1e-30)
        later = np.pad(course.values[1:], [(0, 1), (0, 0)]) if self.discount == 1 else course.values
        table, (effect, weight) = np.zeros(course.q.shape), np.zeros((2, len(rows.weight)))
        pair = np.ravel_multi_index((rows.action, rows.obs), table.shape[1:])
        for h, (q, visits) in enumerate(zip(course.q, course.visits, strict=True)):
            part = share[h % len(share)].ravel()[pair] * (rows.step is None or rows.step == h)
            label = rows.reward + self.discount * later[h, rows.next_obs] * ~rows.terminated
            miss, reached = part * (label - q.ravel()[pair]), visits.ravel()[pair]
            table[h] = np.bincount(pair, rows.weight * miss, q.size).reshape(q.shape)
            effect, weight = effect + reached * miss, weight + reached * part
        return Residuals(table, effect, weight)

    def trust(self, residuals: Residuals) -> float:
        """The share of a correction to make. Lucky rows made the plan: good news must be clear."""
        total, variance = (x.item() for x in self._sums([residuals.effect], [residuals.weight]))
        ratio = variance / max(total**2, 1e-60)
        return 1 / (1 + ratio / 2) if total <= 0 else max(1 - 4 * ratio, 0)

    def doubt(
        self, courses: Sequence[Course], residuals: Sequence[Residuals], draws: np.ndarray
    ) -> np.ndarray:
        """[2, 2] covariance to add to the posterior's `draws` [D, 2] of a policy and a baseline.

        It is that of the first value and of the gain. The posterior may trust a source that is
        slightly wrong everywhere, so a value is no surer than the target's rows alone make it, nor
        than those rows agree with it, nor than the shift is confirmed.
        """

        def value_and_gain(own: np.ndarray, baseline: np.ndarray) -> np.ndarray:
            return np.stack([own.ravel(), (own - baseline).ravel()])

        effect, weight = (value_and_gain(*(x[i] for x in residuals)) for i in (1, 2))
        total, sampling = self._sums(effect, weight)
        sizes, axes = np.linalg.eigh(SAMPLING**2 * sampling - np.cov(value_and_gain(*draws.T)))
        visits = value_and_gain(*map(self._totals, courses))
        alike = np.stack([RESIDUAL * total, UNCONFIRMED * visits @ self.unconfirmed.ravel()], 1)
        hidden = visits * self.hidden.ravel() @ visits.T
        return axes * sizes.clip(0) @ axes.T + alike @ alike.T + hidden

    def _sums(self, effect: Any, weight: Any) -> tuple[np.ndarray, np.ndarray]:
        """[K] totals of effects [K, N] over the target's rows, and their covariance."""
        rows, effect, weight = self.rows, np.asarray(effect), np.asarray(weight)
        pair = 0 if rows.step is None else rows.step, rows.action, rows.obs
        noise = rows.weight * (rows.reward_variance + self.unseen_noise[pair])
        return effect @ rows.weight, effect * rows.weight @ effect.T + weight * noise @ weight.T

    def _totals(self, course: Course) -> np.ndarray:
        """A policy's visits to each pair."""
        visits = course.visits.astype(float).clip(0)
        return visits.sum(0, keepdims=True) if len(self.visits) == 1 else visits
