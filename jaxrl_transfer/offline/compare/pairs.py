"""Two logs' counts side by side: which pairs surely moved, and where a change is ruled out."""

import numpy as np
import pandas as pd
from scipy import special

from jaxrl_transfer.learners.columns.smoothers import Rows

FALSE_ALARM_SHARE = 0.2
"""Of the chance of a false alarm that a p-value stands for, the part that the pairs may use."""

MOST_POINTS = 0.1
"""A change matters if an outcome's chance moves by this much, or doubles, or halves."""

RARE, UNSEEN = 0.01, 0.05
"""Outcomes rarer than the first are judged together. A new one matters from the second on."""

MOST_DEVIATIONS = 0.5
"""A change in a mean reward matters from this many deviations, or if it doubles or halves it."""

OUTLYING, MOST_OUTLYING_SHARE = 2.0, 0.6
"""Rewards this many deviations out are events if they make this share of the variance."""

ONE_SIDED = 1.645
"""Standard errors within which a change is ruled out with 95% confidence."""


class Pairs:
    """An outcome is a next state, and whether the task ended there. Axis 0 is (target, source).

    Attributes:
        pair, outcome: [E] of each edge of a pair that both logs hold.
        counts: [2, E] its visits.
        visits, tries: [2, P] each pair's visits, and those of them whose outcome is known.
        reward, variance: [2, P]
    """

    def __init__(
        self, rows: Rows, is_new: np.ndarray, is_whole: np.ndarray, shape: tuple[int, int]
    ) -> None:
        (states, actions), self.size = shape, shape[0] * shape[1]
        self.rows, self.sides = rows, np.stack([is_new, ~is_new])
        self.of_row = rows.state * np.int64(actions) + rows.action
        self.visits, self.tries = self._sums(1), self._sums(is_whole)
        self.reward = self._sums(rows.reward) / self.visits.clip(1e-300)
        misses = rows.reward - self.reward[1 * ~is_new, self.of_row]
        self.variance = self._sums(misses**2) / self.visits.clip(1e-300)
        self.compared = (self.visits > 0).all(0)
        known = is_whole & (self.tries.min(0) > 0)[self.of_row]
        outcome = 2 * rows.next_state.astype(np.int64) + (rows.carried == 0)
        edge, distinct = pd.factorize((self.of_row * 2 * states + outcome)[known], sort=True)
        self.pair, self.outcome = np.divmod(distinct, 2 * states)
        self.counts = np.stack(
            [np.bincount(edge, (rows.weight * x)[known], len(distinct)) for x in self.sides]
        )

    def distance(self) -> np.ndarray:
        """[P] total variation; NaN where a log lacks the pair."""
        shares = self.counts / self.tries[:, self.pair]
        moved = self._total(np.abs(shares[0] - shares[1])) / 2
        return np.where((self.tries > 0).all(0), moved.round(12), np.nan)

    def p_values(self, shared: np.ndarray | float = 0.0) -> np.ndarray:
        """[P] that a pair is as it was, allowing for their number, but for a `shared` [N] shift."""
        share = (self.tries[0] / self.tries.sum(0).clip(1e-300))[self.pair]
        new, old = self.counts
        # Given how often an outcome came at all, its rows fall into the two logs by chance.
        tails = special.betainc(new, old + 1, share), special.betainc(old, new + 1, 1 - share)
        least = np.ones(self.size)
        np.minimum.at(least, self.pair, 2 * np.minimum(*np.where(self.counts > 0, tails, 1)))
        outcomes = self._total(np.ones(len(share))).clip(1)
        # Many outcomes may each move a little. Tables this rare have at most its chance each.
        ways, fewer = self._total(_log_ways(new, old)), self.tries.min(0)
        whole = ways - _log_ways(*self.tries) + _log_ways(fewer, outcomes - 1)
        chances = least * outcomes, np.exp(whole.clip(max=0)), self._reward_chance(shared)
        found = len(chances) * np.min(chances, 0)
        return np.minimum(found * self.compared.sum() / FALSE_ALARM_SHARE, 1)

    def rule_out_change(self) -> np.ndarray:
        """[P] whether every change that matters is ruled out."""
        visits = np.where(self.compared, self.visits, 1)
        rare = self.counts.sum(0) < RARE * self.tries.sum(0)[self.pair]
        is_open = self._total(~rare & _may_matter(self.counts, self.tries[:, self.pair])) > 0
        for ended in (0, 1):
            counts = np.stack(
                [self._total(x * rare * (self.outcome % 2 == ended)) for x in self.counts]
            )
            is_open |= counts.any(0) & _may_matter(counts, self.tries.clip(1))
        is_open |= (1 - UNSEEN) ** self.tries.min(0) > 0.05
        variance, size = self.variance.max(0), np.abs(self.reward[1])
        most = np.abs(self.reward[0] - self.reward[1]) + ONE_SIDED * np.sqrt(
            (variance / visits).sum(0)
        )
        # A mean that is small beside its deviation is that of a rare payment, or is simply zero.
        rarely = size > 3 * np.sqrt(variance / visits.max(0))
        limit = np.minimum(MOST_DEVIATIONS * np.sqrt(variance), np.where(rarely, size / 2, np.inf))
        is_open |= (most > limit + 1e-6 * size) | self._rare_payments_may_differ()
        return self.compared & ~is_open

    def _reward_chance(self, shared: np.ndarray | float) -> np.ndarray:
        """Of so large a difference if rows fell into the logs by chance, by Bennett's inequality.

        It holds however skewed the rewards are, so one rare payment in a small log is no change.
        """
        misses, variance = self._about_mean(self.rows.reward - shared * self.sides[0])
        largest = np.zeros(self.size)
        np.maximum.at(largest, self.of_row, np.abs(misses))
        is_noise = largest <= 1e-6 * np.abs(self.reward).max(0)
        spread = np.where(is_noise, 1, self.visits.min(0) * variance).clip(1e-300)
        size = largest * np.abs(self._sums(misses)[0]) / spread
        exponent = (
            spread / np.where(is_noise, np.inf, largest**2) * ((1 + size) * np.log1p(size) - size)
        )
        return np.where(self.compared, 2 * np.exp(-exponent), 1)

    def _rare_payments_may_differ(self) -> np.ndarray:
        """Where a few outlying rewards make most of the variance, whether their rate may matter."""
        misses, variance = self._about_mean(self.rows.reward)
        outlying = misses**2 > OUTLYING**2 * variance[self.of_row] + 1e-20 * self.rows.reward**2
        carried = self._sums(outlying * misses**2).sum(0)
        rare = carried > MOST_OUTLYING_SHARE * variance * self.visits.sum(0)
        return rare & _may_matter(self._sums(outlying), self.visits.clip(1))

    def _about_mean(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[N] less each pair's mean over both logs, and [P] their variance."""
        visits = self.visits.sum(0).clip(1e-300)
        misses = values - (self._sums(values).sum(0) / visits)[self.of_row]
        return misses, self._sums(misses**2).sum(0) / visits

    def _sums(self, values: np.ndarray | int) -> np.ndarray:
        weighted = self.rows.weight * values
        return np.stack(
            [np.bincount(self.of_row, weighted * side, self.size) for side in self.sides]
        )

    def _total(self, on_edges: np.ndarray) -> np.ndarray:
        return np.bincount(self.pair, on_edges, self.size)


def _log_ways(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The logarithm of the ways to order so many rows of two kinds."""
    return -np.log1p(some + others) - special.betaln(some + 1, others + 1)


def _may_matter(counts: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """Whether an outcome's chance may have changed by an amount that matters."""
    # Counts set the precision of a ratio: 3 failures are few, however many rows hold them.
    chance = (counts + 0.5) / (visits + 0.5)
    ratio = np.abs(np.log(chance[0] / chance[1]))
    ratio += ONE_SIDED * np.sqrt(((1 - chance) / (counts + 0.5)).sum(0).clip(0))
    error = np.sqrt((chance * (1 - chance) / visits).sum(0).clip(0))
    return (ratio > np.log(2)) | (np.abs(chance[0] - chance[1]) + ONE_SIDED * error > MOST_POINTS)
