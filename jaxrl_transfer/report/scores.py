"""What each score is called, which way is better, and the range that it can take."""

from typing import Any

import numpy as np
import pandas as pd

LABELS = {
    "episode": "target episodes",
    "samples": "target samples",
    "regret": "cumulative regret",
    "gap": "optimality gap",
    "gap_percent": "optimality gap, % of optimum",
    "return": "training return",
    "value": "value of recommended policy",
    "lower": "certified lower bound",
    "upper": "certified upper bound",
}
LOSSES = ("regret", "gap", "gap_percent", "samples")
"""Scores whose best is 0."""
LOWER_IS_BETTER = (*LOSSES, "upper")
LEAST_GAP = 2e-6
"""Of the optimal value: a smaller gap is float32's rounding."""


def with_every_score(curves: pd.DataFrame) -> pd.DataFrame:
    """With a column for each score, which is NaN where a run failed or does not have it.

    An optimal policy's value and gap are made exact, so that rounding ranks no run.
    """
    optimal = curves["optimal_value"]
    is_optimal = curves["gap"] <= LEAST_GAP * optimal.abs()
    curves = curves.assign(
        value=curves["value"].mask(is_optimal, optimal), gap=curves["gap"].mask(is_optimal, 0.0)
    )
    others = curves.reindex(columns=["samples", "lower", "upper"]).astype(float)
    others = others.mask(curves["failed"], axis=0)
    return curves.assign(gap_percent=curves["gap"] * _percent(curves), **others.to_dict("series"))


def score_range(curves: pd.DataFrame, score: str) -> tuple[Any, Any]:
    """The least and greatest that each row's score can be on average; NaN where not known."""
    if score == "difference":
        return -curves["span"], curves["span"]
    if score == "samples":
        return 0.0, np.nan
    unknown = pd.Series(np.nan, curves.index)
    least, greatest, optimal = (
        curves.get(name, unknown) for name in ("least_value", "greatest_value", "optimal_value")
    )
    if score in LOSSES:
        scale = _percent(curves) if score == "gap_percent" else 1
        return 0.0, (optimal - least) * (curves["episode"] if score == "regret" else scale)
    return least, np.fmin(greatest, optimal) if score == "value" else greatest


def _percent(curves: pd.DataFrame) -> pd.Series:
    return 100 / curves["optimal_value"].abs().replace(0, np.nan)
