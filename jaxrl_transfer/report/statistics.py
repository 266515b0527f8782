"""Means, intervals and comparisons over seeds. A failed run has no scores to count."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special


def grouped(table: pd.DataFrame, keys: list[str]) -> Any:
    """Groups in the config's order, keeping the cells that a learner's grid key leaves empty."""
    return table.groupby(keys, sort=False, dropna=False)


def mean_interval(table: pd.DataFrame, keys: list[str], column: str) -> pd.DataFrame:
    """`column`'s mean in each group, with Student's 95% interval as `_low` and `_high`."""
    stats = grouped(table, keys)[column].agg(["mean", "sem", "count"])
    half = stats["sem"] * special.stdtrit(stats["count"] - 1, 0.975)
    mean = stats["mean"]
    return pd.DataFrame({column: mean, f"{column}_low": mean - half, f"{column}_high": mean + half})


def final_rows(curves: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return curves[curves["episode"] == grouped(curves, keys)["episode"].transform("max")]


def summarise(curves: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    final = final_rows(curves, keys)
    final = final.assign(
        seeds=~final["failed"], optimal_value=final["optimal_value"].mask(final["failed"])
    )
    cells = grouped(final, keys)
    columns = [cells["seeds"].sum(), cells["optimal_value"].mean()]
    columns += [mean_interval(final, keys, score) for score in ("value", "regret", "gap")]
    return _side_by_side([*columns, cells["failed"].sum()])


def pair_with_baseline(
    curves: pd.DataFrame, keys: list[str], shared: list[str], baseline: str, score: str
) -> pd.DataFrame:
    """Each other learner's rows beside the baseline's at the same task, seed and episode.

    Adds `reference` (the baseline's score), `difference`, and `versus`, which names the baseline's
    cell where it has grid keys of its own. A seed that failed on either side is left out of both.
    """
    on = [*shared, "seed", "episode"]
    is_baseline = curves["learner"] == baseline
    reference = curves[is_baseline].dropna(subset=score)
    own = [key for key in keys[1:] if key not in shared]
    names = reference[["learner", *own]].drop_duplicates()
    names["versus"] = [arm_name(row) for row in names.to_dict("records")]
    reference = reference.merge(names)[[*on, "versus", score]].rename(columns={score: "reference"})
    others = curves.loc[~is_baseline, list(dict.fromkeys([*keys, *on, "samples", score]))]
    paired = others.dropna(subset=score).merge(reference, on=on)
    return paired.assign(difference=paired[score] - paired["reference"])


def final_differences(paired: pd.DataFrame, keys: list[str], score: str) -> pd.DataFrame:
    """At the last shared checkpoint: the paired difference and, for regret, ratios."""
    keys = [*keys, "versus"]
    final = final_rows(paired, keys)
    cells = grouped(final, keys)
    columns = [cells["episode"].max(), mean_interval(final, keys, "difference")]
    if score == "regret":
        for name, statistic in (("mean_ratio", "mean"), ("worst_seed_ratio", "max")):
            both = cells[[score, "reference"]].agg(statistic)
            columns.append((both[score] / both["reference"]).rename(name))
    return _side_by_side(columns)


def episodes_to_gap(curves: pd.DataFrame, keys: list[str], gap: float) -> pd.DataFrame:
    """The checkpoint from which the gap stays within `gap`: for the mean curve and the median seed.

    It is infinite where that never happens.
    """

    def settled(table: pd.DataFrame, by: list[str]) -> pd.Series:
        outside = table["episode"].where(table["gap"] > gap, 0)
        last_outside = grouped(table.assign(outside=outside), by)["outside"].transform("max")
        inside = table["episode"].where(table["episode"] > last_outside, np.inf)
        return grouped(table.assign(inside=inside), by)["inside"].min()

    scored = curves[[*keys, "seed", "episode", "gap"]].dropna(subset="gap")
    mean_curve = grouped(scored, [*keys, "episode"])["gap"].mean().reset_index()
    seeds = settled(scored, [*keys, "seed"]).reset_index()
    cells = grouped(seeds.assign(reached=np.isfinite(seeds["inside"])), keys)
    return _side_by_side(
        [
            settled(mean_curve, keys).rename("mean_curve"),
            cells["inside"].median().rename("median_seed"),
            cells["reached"].sum().rename("seeds_that_reach_it"),
        ]
    )


def arm_name(coordinates: dict[Any, Any]) -> str:
    """Such as "pooled, source_weight = 0.01". Keys that do not apply are left out."""
    parts = [
        value if key in ("learner", "case") else f"{short_key(key)} = {format_value(value)}"
        for key, value in coordinates.items()
        if pd.notna(value)
    ]
    return ", ".join(parts)


def short_key(key: str) -> str:
    return key.split(".", 2)[-1] if key.startswith("learners.") else key


def format_value(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _side_by_side(columns: list[Any]) -> pd.DataFrame:
    """Joined by position: the groups are the same, and labels with gaps do not align reliably."""
    labels = columns[0].index.to_frame(index=False)
    return pd.concat([labels, *(column.reset_index(drop=True) for column in columns)], axis=1)
