"""Weights for states whose labels are not equally noisy, as where amounts grow with a column."""

import numpy as np

from jaxrl_transfer.learners.columns.smoothers import Design, Regression, Rows

MOST_UNEVEN = 3.0
"""A state's weight is within this factor of the usual one. Any weights are valid."""

BACKUPS = 3
"""Of the labels whose noise is measured, so that it is of rewards and of moves."""


def precision(design: Design, rows: Rows) -> np.ndarray:
    """[S] one over the mean miss of each state's labels, where that of these rows averages 1.

    It is that of the quietest action, and it is not squared: a rare disaster is noise too, and it
    must be learned where it is common, not muted.
    """
    values, regression = np.zeros(len(design.x)), None
    for _ in range(BACKUPS if rows.carried.any() else 1):
        labels = rows.labels(values)
        regression = Regression(design, rows, labels[None], regression)
        q, is_tried = regression.fit(labels).table, regression.counts.any(0)
        values = q[:, is_tried].max(1)
    misses = np.abs(labels - q[rows.state, rows.action])
    usual = np.average(misses, weights=rows.count) + 1e-6 * labels.std() + 1e-200
    spread = Regression(design, rows, misses[None]).fit(misses).table[:, is_tried].min(1) / usual
    spread = spread.clip(1 / MOST_UNEVEN, MOST_UNEVEN)
    return np.average(spread[rows.state], weights=rows.count) / spread


def weighted(rows: Rows, precision: np.ndarray) -> Rows:
    return rows._replace(weight=rows.weight * precision[rows.state])
