"""One figure for each learner over all cases, after Agarwal et al. (2021).

Scores are arrays [runs, cases]. A stratified bootstrap redraws the runs within each case.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd
import scipy  # which loads `stats` on first use: a report of one case need not wait for it

from jaxrl_transfer.report.scores import LOSSES, LOWER_IS_BETTER
from jaxrl_transfer.report.statistics import arm_name, grouped

LEAST_RESAMPLES, MOST_RESAMPLES = 500, 10_000
REDRAWN_SCORES = 4_000_000
"""About how many scores are redrawn for a table, and the most that are held at once."""
FAILED_SCORE = -1
"""As far below the worst finished run as the best is above it, so that the two never tie."""


@dataclasses.dataclass
class AcrossCases:
    """Attributes:
    table: A row for each learner's setting, with `iqm` and, given a baseline, `improvement`.
    versus: The baseline's setting that `improvement` is over: the one of highest IQM.
    """

    table: pd.DataFrame
    cases: int
    versus: str | None


def across_cases(
    curves: pd.DataFrame, keys: list[str], shared: list[str], baseline: str | None, score: str
) -> AcrossCases | None:
    """None unless there are several cases with a checkpoint at which every learner has a score."""
    own = [key for key in keys if key not in shared]
    arms, scores = _final_scores(curves, own, shared, score)
    if scores.shape[-1] < 2:
        return None
    scores = normalised(scores, score)
    resamples = int(np.clip(REDRAWN_SCORES // scores.size, LEAST_RESAMPLES, MOST_RESAMPLES))
    columns = {"iqm": [interquartile_mean(runs, resamples) for runs in scores]}
    versus = None
    if baseline is not None:
        iqm = np.array(columns["iqm"])[:, 0]
        best = int(np.where(arms["learner"] == baseline, iqm, -np.inf).argmax())
        versus = arm_name(arms.iloc[best].to_dict())
        columns["improvement"] = [
            (np.nan,) * 3 if arm == best else improvement(runs, scores[best], resamples)
            for arm, runs in enumerate(scores)
        ]
    for name, rows in columns.items():
        arms[[name, f"{name}_low", f"{name}_high"]] = np.array(rows)
    return AcrossCases(arms, scores.shape[-1], versus)


def normalised(scores: np.ndarray, score: str) -> np.ndarray:
    """[arms, runs, cases] from 0, a case's worst finished run, to 1: no loss, or its best."""
    gains = -scores if score in LOWER_IS_BETTER else scores
    worst, best = np.nanmin(gains, (0, 1)), 0.0 if score in LOSSES else np.nanmax(gains, (0, 1))
    scaled = 1 - (best - gains) / np.where(best > worst, best - worst, 1)
    return np.nan_to_num(scaled.clip(0, 1), nan=FAILED_SCORE)


def interquartile_mean(scores: np.ndarray, resamples: int) -> tuple[float, float, float]:
    """The mean of the middle half of all runs, and its 95% interval."""
    return _with_interval(
        lambda runs: scipy.stats.trim_mean(runs, 0.25, axis=-1), resamples, scores
    )


def improvement(ours: np.ndarray, theirs: np.ndarray, resamples: int) -> tuple[float, float, float]:
    """The chance that one of our runs beats one of theirs in a random case, and its 95% interval.

    A tie counts as half.
    """
    runs, cases = ours.shape

    def statistic(both: np.ndarray) -> np.ndarray:
        ranks = scipy.stats.rankdata(both.reshape(*both.shape[:-1], cases, 2 * runs), axis=-1)
        return (ranks[..., :runs].mean((-2, -1)) - (runs + 1) / 2) / runs  # Mann and Whitney's U

    return _with_interval(statistic, resamples, np.stack([ours, theirs], -1).reshape(runs, -1))


def _with_interval(
    statistic: Callable[[np.ndarray], np.ndarray], resamples: int, strata: np.ndarray
) -> tuple[float, float, float]:
    """A statistic of the columns of `strata` laid end to end, and its percentile interval."""
    estimate = float(statistic(strata.T.ravel()))
    if len(strata) < 2:
        return estimate, np.nan, np.nan
    found = scipy.stats.bootstrap(
        list(strata.T),
        lambda *drawn, axis: statistic(np.concatenate(drawn, axis)),
        n_resamples=resamples,
        batch=max(1, REDRAWN_SCORES // strata.size),
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return estimate, found.confidence_interval.low, found.confidence_interval.high


def _final_scores(
    curves: pd.DataFrame, own: list[str], shared: list[str], score: str
) -> tuple[pd.DataFrame, np.ndarray]:
    """The arms, and scores [arms, runs, cases] at each case's last checkpoint that all have."""
    arm, case = (grouped(curves, by).ngroup().to_numpy() for by in (own, shared))
    arms = curves[own].iloc[np.unique(arm, return_index=True)[1]].reset_index(drop=True)
    run, seeds = pd.factorize(curves["seed"])
    rows = pd.DataFrame({"arm": arm, "run": run, "case": case})
    rows["episode"] = curves["episode"].to_numpy()
    rows["score"] = curves[score].to_numpy()
    rows["counts"] = rows["score"].notna() | curves["failed"].to_numpy()
    checkpoint = rows.groupby(["case", "episode"])
    whole = checkpoint["counts"].transform("sum") == len(arms) * len(seeds)
    rows = rows[whole & (checkpoint["score"].transform("count") > 0)]
    rows = rows[rows["episode"] == rows.groupby("case")["episode"].transform("max")]
    case, cases = pd.factorize(rows["case"])
    scores = np.full((len(arms), len(seeds), len(cases)), np.nan)
    scores[rows["arm"], rows["run"], case] = rows["score"]
    return arms, scores
