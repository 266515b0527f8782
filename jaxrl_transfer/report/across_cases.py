"""One figure for each learner over all cases, after Agarwal et al. (2021).

Scores are arrays [runs, cases]. A stratified bootstrap redraws the runs within each case.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxrl_transfer.report.scores import LOSSES, LOWER_IS_BETTER
from jaxrl_transfer.report.statistics import arm_name, grouped

LEAST_RESAMPLES, MOST_RESAMPLES = 500, 10_000
DRAWS = 4_000_000
"""About how many scores are redrawn for a table, and the most that are held at once."""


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
    resamples = int(np.clip(DRAWS // scores.size, LEAST_RESAMPLES, MOST_RESAMPLES))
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
    """[arms, runs, cases] from 0, a case's worst or a failed run, to 1: no loss, or its best."""
    gains = -scores if score in LOWER_IS_BETTER else scores
    worst, best = np.nanmin(gains, (0, 1)), 0.0 if score in LOSSES else np.nanmax(gains, (0, 1))
    return np.nan_to_num(1 - (best - gains) / np.where(best > worst, best - worst, 1)).clip(0, 1)


def interquartile_mean(scores: np.ndarray, resamples: int) -> tuple[float, float, float]:
    """The mean of the middle half of all runs, and its 95% interval."""
    cut, cases = scores.size // 4, np.arange(scores.shape[1])

    def statistic(runs: np.ndarray) -> np.ndarray:
        drawn = np.sort(scores[runs, cases].reshape(len(runs), -1))
        return drawn[:, cut : scores.size - cut].mean(1)

    return _bootstrap(statistic, resamples, scores)


def improvement(ours: np.ndarray, theirs: np.ndarray, resamples: int) -> tuple[float, float, float]:
    """The chance that one of our runs beats one of theirs in a random case, and its 95% interval.

    A tie counts as half.
    """
    runs, cases = theirs.shape
    ranked = np.sort(theirs, 0)
    below, not_above = (
        np.stack([ranked[:, c].searchsorted(ours[:, c], side) for c in range(cases)], 1)
        for side in ("left", "right")
    )

    def statistic(our_runs: np.ndarray, their_ranks: np.ndarray) -> np.ndarray:
        # Running counts of their draws by rank, so that no pair of runs is formed.
        block = np.arange(len(our_runs))[:, None, None] * cases + np.arange(cases)
        slot = block * (runs + 1)
        counts = np.bincount((slot + their_ranks + 1).ravel(), minlength=block.size * (runs + 1))
        beaten = counts.reshape(-1, runs + 1).cumsum(1).ravel()
        wins = sum(beaten[slot + rank[our_runs, np.arange(cases)]] for rank in (below, not_above))
        return np.mean(wins, (1, 2)) / (2 * runs)

    return _bootstrap(statistic, resamples, ours, theirs)


def _bootstrap(
    statistic: Callable[..., np.ndarray], resamples: int, *samples: np.ndarray
) -> tuple[float, float, float]:
    """The estimate and its percentile interval. `statistic` takes row numbers [R, runs, cases]."""
    estimate = statistic(*(np.indices(x.shape)[:1] for x in samples)).item()
    if len(samples[0]) < 2:
        return estimate, np.nan, np.nan
    rng, batch = np.random.default_rng(0), max(1, DRAWS // samples[0].size)
    drawn = [
        statistic(*(rng.integers(len(x), size=(min(batch, left), *x.shape)) for x in samples))
        for left in range(resamples, 0, -batch)
    ]
    low, high = np.percentile(np.concatenate(drawn), [2.5, 97.5])
    return estimate, low, high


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
