"""Two logs' counts side by side: how far each pair moved, and what change they rule out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.ops.moments import group_moments

MOST_POINTS = 0.1
"""A change matters if an outcome's chance moves by this much, or doubles, or halves."""
RARE, UNSEEN = 0.01, 0.05
"""Outcomes rarer than the first are judged together. A new one matters from the second on."""
MOST_DEVIATIONS = 0.5
"""A change in a mean reward matters from this many deviations, or if it doubles or halves it."""
OUTLYING, MOST_OUTLYING_SHARE = 2.0, 0.6
"""Rewards this many deviations out are events if they make this share of the variance."""
SURE = 1.645
"""Standard errors within which a change is ruled out with 95% confidence."""


class Outcomes:
    """An outcome is a next state, and whether the task ended there. Axis 0 is (target, source).

    Attributes:
        pair, outcome: [E] of each edge of a pair that both logs hold.
        counts, shares: [2, E] its visits, and their part of its pair's.
        visits, reward, variance: [2, P] for every pair.
    """

    def __init__(self, target: Any, source: Any, states: int, actions: int) -> None:
        self.pairs, both = states * actions, (target, source)
        pairs = [rows.obs.astype(np.int64) * actions + rows.action for rows in both]
        moments = [
            group_moments(
                rows.weight,
                rows.reward.astype(float),
                rows.reward_variance,
                lambda x, pair=pair: np.bincount(pair, x, self.pairs),  # type: ignore[misc]
                lambda x, pair=pair: x[pair],  # type: ignore[misc]
            )
            for rows, pair in zip(both, pairs, strict=True)
        ]
        self.visits, self.reward, self.variance = np.stack(moments, 1)
        self.compared = (self.visits > 0).all(0)

        pair = np.concatenate(pairs)
        outcome = np.concatenate([2 * x.next_obs.astype(np.int64) + x.terminated for x in both])
        edge, distinct = pd.factorize(pair * 2 * states + outcome, sort=True)
        parts = np.split(edge, [len(target.weight)])
        counts = [
            np.bincount(x, rows.weight, len(distinct)) for x, rows in zip(parts, both, strict=True)
        ]
        kept = self.compared[distinct // (2 * states)]
        self.pair, self.outcome = np.divmod(distinct[kept], 2 * states)
        self.counts = np.stack(counts)[:, kept]
        self.shares = self.counts / self.visits[:, self.pair]

    def total(self, on_edges: np.ndarray) -> np.ndarray:
        return np.bincount(self.pair, on_edges, self.pairs)

    def distance(self) -> np.ndarray:
        """[P] total variation; NaN where a log lacks the pair."""
        moved = self.total(np.abs(self.shares[0] - self.shares[1])) / 2
        return np.where(self.compared, moved.round(12), np.nan)

    def rule_out_change(self) -> np.ndarray:
        """[P] whether every change that matters is ruled out."""
        visits = np.where(self.compared, self.visits, 1)
        rare = self.counts.sum(0) < RARE * visits.sum(0)[self.pair]
        open_ = self.total(~rare & _may_matter(self.counts, visits[:, self.pair])) > 0
        for ended in (0, 1):
            counts = np.stack(
                [self.total(x * rare * (self.outcome % 2 == ended)) for x in self.counts]
            )
            open_ |= counts.any(0) & _may_matter(counts, visits)
        open_ |= (1 - UNSEEN) ** visits.min(0) > 0.05

        variance = self.variance.max(0)
        most = np.abs(self.reward[0] - self.reward[1]) + SURE * np.sqrt((variance / visits).sum(0))
        size = np.abs(self.reward[1])
        # A mean that is small beside its deviation is that of a rare payment, or is simply zero.
        rarely = size > 3 * np.sqrt(variance / visits.max(0))
        limit = np.minimum(MOST_DEVIATIONS * np.sqrt(variance), np.where(rarely, size / 2, np.inf))
        return self.compared & ~open_ & (most <= limit + 1e-6 * size)


def rare_payments_may_differ(
    outcomes: Outcomes, logs: Sequence[tuple[Any, Any, Any]]
) -> np.ndarray:
    """[P] where a few outlying rewards make most of the variance, whether their rate may matter.

    Args:
        logs: The pair, reward and weight of each row of the target, and of the source.
    """
    _, mean, variance = group_moments(outcomes.visits, outcomes.reward, outcomes.variance)
    counts, carried = [], np.zeros(outcomes.pairs)
    for pair, reward, weight in logs:
        squares = (reward - mean[pair]) ** 2
        outlying = (squares > OUTLYING**2 * variance[pair]) * (1.0 if weight is None else weight)
        counts.append(np.bincount(pair, outlying, outcomes.pairs))
        carried += np.bincount(pair, outlying * squares, outcomes.pairs)
    rare = carried > MOST_OUTLYING_SHARE * variance * outcomes.visits.sum(0)
    return rare & _may_matter(np.stack(counts), outcomes.visits.clip(1))


def _may_matter(counts: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """Whether an outcome's chance may have changed by an amount that matters."""
    # Counts set the precision of a ratio: 3 failures are few, however many rows hold them.
    chance = (counts + 0.5) / (visits + 0.5)
    ratio = np.abs(np.log(chance[0] / chance[1]))
    ratio += SURE * np.sqrt(((1 - chance) / (counts + 0.5)).sum(0).clip(0))
    points = np.abs(chance[0] - chance[1]) + SURE * np.sqrt(
        (chance * (1 - chance) / visits).sum(0).clip(0)
    )
    return (ratio > np.log(2)) | (points > MOST_POINTS)
