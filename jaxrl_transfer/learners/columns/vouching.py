"""Which actions the target can vouch for in each state. A policy takes no other.

A source alone cannot show that an action is still good. Where the target has merely had few rows,
its agreement with the source elsewhere speaks for it. Where it *avoids* an action, nothing does.
"""

import dataclasses
from typing import Self

import numpy as np

from jaxrl_transfer.learners.columns.smoothers import Coverage, Design

EXPECTED = 10.0
"""A region with no row of an action avoids it if the rate elsewhere would give this many."""

AVOIDED, UNKNOWN = 30.0, 0.3
"""So does a state where another action is known this many times better, if its own variance under
a wide prior is at least the second, which is that of about two rows."""


@dataclasses.dataclass(frozen=True)
class Vouching:
    """Attributes:
    is_tried: [A] anywhere.
    covariance: [A, F, F] under the wide prior. It finds regions of any shape, but not their edges.
    least, most: [A, d] the numbers within which each action is not avoided.
    levels: [K, 3] an action, a category's column, and a level at which that action is avoided.
    """

    is_tried: np.ndarray
    covariance: np.ndarray
    least: np.ndarray
    most: np.ndarray
    levels: np.ndarray

    @classmethod
    def of(
        cls, design: Design, counts: np.ndarray, cells: np.ndarray, is_number: np.ndarray
    ) -> Self:
        """From the target's `counts` [S, A] in the states `cells` [S, d]."""
        covariance, seen = Coverage(design, counts).covariance, counts.any(1)
        cells, counts, totals = cells[seen], counts[seen], counts.sum(0)
        visits, levels = counts.sum(1), [np.zeros((0, 3))]

        def is_avoided(rows: np.ndarray, taken: np.ndarray) -> np.ndarray:
            return rows * taken > EXPECTED * (visits.sum() - rows)

        least, most = np.full((2, len(totals), len(is_number)), [[[-np.inf]], [[np.inf]]])
        for action in np.flatnonzero(totals):
            own = cells[counts[:, action] > 0]
            low, high = own.min(0), own.max(0)
            below, above = (
                is_avoided(visits @ x, totals[action]) for x in (cells < low, cells > high)
            )
            least[action] = np.where(below & is_number, low, -np.inf)
            most[action] = np.where(above & is_number, high, np.inf)
        for column in np.flatnonzero(~is_number):
            table = np.stack([np.bincount(cells[:, column].astype(int) + 1, x) for x in counts.T])
            taken, level = np.nonzero((table == 0) & is_avoided(table.sum(0), totals[:, None]))
            levels.append(np.c_[taken, np.full(len(taken), column), level - 1])
        return cls(totals > 0, covariance, least, most, np.concatenate(levels).astype(int))

    def __call__(self, design: Design, cells: np.ndarray) -> np.ndarray:
        """[S, A] for the states that `design` has the features of. Each has some action."""
        variance = np.where(self.is_tried, design.variances(self.covariance), np.inf)
        found = (variance < UNKNOWN) | (variance <= AVOIDED * variance.min(1, keepdims=True))
        for action, column in np.argwhere(np.isfinite(self.least) | np.isfinite(self.most)):
            low, high = self.least[action, column], self.most[action, column]
            found[:, action] &= (low <= cells[:, column]) & (cells[:, column] <= high)
        for action, column in np.unique(self.levels[:, :2], axis=0):
            barred = self.levels[(self.levels[:, :2] == (action, column)).all(1), 2]
            found[:, action] &= ~np.isin(cells[:, column], barred)
        none = ~found.any(1)
        found[none, variance[none].argmin(1)] = True
        return found
