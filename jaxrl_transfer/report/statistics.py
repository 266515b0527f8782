"""Means, intervals and comparisons over seeds. A failed run has no scores to count."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxrl_transfer.report.scores import LOSSES, score_range


def grouped(table: pd.DataFrame, keys: list[str]) -> Any:
    """Groups in the config's order, keeping the cells that a learner's grid key leaves empty."""
    return table.groupby(keys, sort=False, dropna=False)


def mean_interval(table: pd.DataFrame, keys: list[str], score: str) -> pd.DataFrame:
    """The score's mean in each group, with Student's 95% interval as `_low` and `_high`.

    The interval is cut to the score's range, which cannot lower its coverage.
    """
    least, greatest = score_range(table, score)
    table = table[[*keys, score]].assign(least=least, greatest=greatest)
    table.loc[table[score].isna(), ["least", "greatest"]] = np.nan
    groups = grouped(table, keys)
    mean, least, greatest = (groups[name].mean() for name in (score, "least", "greatest"))
    half = groups[score].sem() * special.stdtrit(groups[score].count() - 1, 0.975)
    low = np.maximum(mean - half, np.minimum(least.fillna(-np.inf), mean))
    high = np.minimum(mean + half, np.maximum(greatest.fillna(np.inf), mean))
    return pd.DataFrame({score: mean, f"{score}_low": low, f"{score}_high": high})


def final_rows(curves: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return curves[curves["episode"] == grouped(curves, keys)["episode"].transform("max")]


def summarise(curves: pd.DataFrame, keys: list[str], also: str = "value") -> pd.DataFrame:
    """Each cell's final value, regret and gap, and `also` if that is another score."""
    scores = dict.fromkeys(("value", "regret", "gap", also))
    final = final_rows(curves, keys)
    final = final.assign(
        seeds=~final["failed"], optimal_value=final["optimal_value"].mask(final["failed"])
    )
    cells = grouped(final, keys)
    columns = [cells["seeds"].sum(), cells["optimal_value"].mean()]
    columns += [mean_interval(final, keys, score) for score in scores]
    return _side_by_side([*columns, cells["failed"].sum()])


def pair_with_baseline(
    curves: pd.DataFrame, keys: list[str], shared: list[str], baseline: str, score: str
) -> pd.DataFrame:
    """Each other learner's rows beside the baseline's at the same task, seed and episode.

    Adds `reference` (the baseline's score), `difference`, `span` (the most that can be), and
    `versus`, which names the baseline's cell where it has grid keys of its own. A seed that failed
    on either side is left out of both.
    """
    on = [*shared, "seed", "episode"]
    least, greatest = score_range(curves, score)
    scored = curves[[*keys, "seed", "episode", "samples"]]
    scored = scored.assign(**{score: curves[score]}, span=greatest - least)
    scored = scored[scored[score].notna()]
    is_baseline = scored["learner"] == baseline
    reference = scored[is_baseline]
    names = reference[[key for key in keys if key not in shared]].drop_duplicates()
    names["versus"] = [arm_name(row) for row in names.to_dict("records")]
    reference = reference.merge(names)[[*on, "versus", score]].rename(columns={score: "reference"})
    paired = scored[~is_baseline].merge(reference, on=on)
    return paired.assign(difference=paired[score] - paired["reference"])


def final_differences(paired: pd.DataFrame, keys: list[str], score: str) -> pd.DataFrame:
    """At the last shared checkpoint: the paired difference and, for regret or samples, ratios."""
    keys = [*keys, "versus"]
    final = final_rows(paired, keys)
    cells = grouped(final, keys)
    columns = [cells["episode"].max(), mean_interval(final, keys, "difference")]
    if score in ("regret", "samples"):
        for name, statistic in (("mean_ratio", "mean"), ("worst_seed_ratio", "max")):
            both = cells[[score, "reference"]].agg(statistic)
            columns.append((both[score] / both["reference"]).rename(name))
    return _side_by_side(columns)


def start_advantage(paired: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """The paired difference at the first shared checkpoint."""
    keys = [*keys, "versus"]
    first = paired[paired["episode"] == grouped(paired, keys)["episode"].transform("min")]
    advantage = mean_interval(first, keys, "difference")
    advantage.columns = advantage.columns.str.replace("difference", "advantage")
    return _side_by_side([grouped(first, keys)["episode"].min(), advantage])


def episodes_to_level(
    curves: pd.DataFrame, keys: list[str], score: str, level: float
) -> pd.DataFrame:
    """The checkpoint from which the score stays as good as `level`: for the mean curve and the
    median seed. It is infinite where that never happens.
    """

    def settled(table: pd.DataFrame, by: list[str]) -> pd.Series:
        short = table[score] > level if score in LOSSES else table[score] < level
        episode, groups = table["episode"], grouped(table, by)
        run = groups.ngroup()
        last_short = episode.where(short, 0).groupby(run).transform("max")
        first = episode.where(episode > last_short, np.inf).groupby(run).min()
        return pd.Series(first.to_numpy(), groups.size().index, name="inside")

    scored = curves[[*keys, "seed", "episode", score]].dropna(subset=score)
    mean_curve = grouped(scored, [*keys, "episode"])[score].mean().reset_index()
    seeds = settled(scored, [*keys, "seed"]).reset_index()
    cells = grouped(seeds.assign(reached=np.isfinite(seeds["inside"])), keys)
    return _side_by_side(
        [
            settled(mean_curve, keys).rename("mean_curve"),
            cells["inside"].median().rename("median_seed"),
            cells["reached"].sum().rename("seeds_that_reach_it"),
        ]
    )


def trial_scores(
    runs: pd.DataFrame, settings: list[str], cases: list[str], scaled: bool
) -> pd.DataFrame:
    """One learner's trials with their mean `score`, as tuning ranks them; NaN if a run failed.

    Args:
        scaled: Whether each case's means first go from 0 to 1, so that all cases count alike.
    """
    runs = runs.assign(failed=runs["score"].isna())
    runs["score"] = runs["score"].mask(grouped(runs, settings)["failed"].transform("any"))
    means = grouped(runs, [*cases, *settings])["score"].mean().reset_index()
    if scaled:
        least, greatest = (grouped(means, cases)["score"].transform(x) for x in ("min", "max"))
        means["score"] = (means["score"] - least) / (greatest - least).replace(0, 1)
    return grouped(means, settings)["score"].mean().reset_index()


def arm_name(coordinates: dict[Any, Any]) -> str:
    """Such as "pooled, source_weight = 0.01". Keys that do not apply are left out."""
    parts = [
        value if key in ("learner", "case") else f"{short_key(key)} = {format_value(value)}"
        for key, value in coordinates.items()
        if pd.notna(value)
    ]
    return ", ".join(map(str, parts))


def short_key(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("learners.") else key


def format_value(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _side_by_side(columns: list[Any]) -> pd.DataFrame:
    """Joined by position: the groups are the same, and labels with gaps do not align reliably."""
    labels = columns[0].index.to_frame(index=False)
    return pd.concat([labels, *(column.reset_index(drop=True) for column in columns)], axis=1)
