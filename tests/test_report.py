import io

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxrl_transfer.core.tables import csv_bytes
from jaxrl_transfer.report import statistics
from jaxrl_transfer.report.page import write_report
from jaxrl_transfer.report.results import Results

HOSTILE = "<b>$\\x$"
KEYS = ["learner", "task.success", "learners.a.rate"]


@pytest.fixture
def curves():
    """Learner "a" has its own grid key. Its seed 3 fails at success 0.9 and rate 2."""
    rng, rows = np.random.default_rng(0), []
    for learner, rate in [("a", 1.0), ("a", 2.0), (HOSTILE, np.nan)]:
        for success, seed, episode in np.ndindex(2, 4, 3):
            failed = (rate, success, seed) == (2, 1, 3)
            score = np.nan if failed else rng.random()
            labels = dict(zip(KEYS, (learner, [0.5, 0.9][success], rate), strict=True))
            scores = {"return": score, "value": score, "regret": score, "gap": 1 - score}
            place = {"seed": seed, "episode": 10 * episode + 10, "samples": 50 * episode + 50}
            rows.append(labels | place | scores | {"optimal_value": 1.0, "failed": failed})
    return pd.DataFrame(rows)


def final(curves, learner, success, rate=None):
    rows = curves[(curves["learner"] == learner) & (curves["task.success"] == success)]
    rows = rows if rate is None else rows[rows["learners.a.rate"] == rate]
    return rows.query("episode == 30")["regret"].to_numpy()


def test_intervals_match_scipy_and_leave_failed_runs_out(curves):
    summary = statistics.summarise(curves, KEYS)
    assert summary["seeds"].tolist() == [4, 4, 4, 3, 4, 4]
    for row, scores in [(3, final(curves, "a", 0.9, 2)[:3]), (4, final(curves, HOSTILE, 0.5))]:
        interval = stats.ttest_1samp(scores, 0).confidence_interval()
        np.testing.assert_allclose(
            summary.loc[row, ["regret_low", "regret_high"]].tolist(), interval
        )


def test_differences_are_paired_by_seed(curves):
    paired = statistics.pair_with_baseline(curves, KEYS, ["task.success"], HOSTILE, "regret")
    row = statistics.final_differences(paired, KEYS, "regret").loc[3]
    ours, theirs = final(curves, "a", 0.9, 2)[:3], final(curves, HOSTILE, 0.9)[:3]
    interval = stats.ttest_rel(ours, theirs).confidence_interval()
    assert (row["difference_low"], row["difference_high"]) == pytest.approx(tuple(interval))
    assert row["mean_ratio"] == pytest.approx(ours.mean() / theirs.mean())
    assert row["worst_seed_ratio"] == pytest.approx(ours.max() / theirs.max())


def test_a_baseline_with_its_own_grid_is_compared_cell_by_cell(curves):
    paired = statistics.pair_with_baseline(curves, KEYS, ["task.success"], "a", "regret")
    versus = statistics.final_differences(paired, KEYS, "regret")["versus"]
    assert versus.tolist() == ["a, rate = 1", "a, rate = 2"] * 2


def test_a_gap_counts_as_reached_only_once_it_stays():
    gaps = {0: [0.0, 0.5, 0.1, 0.0], 1: [0.5, 0.0, 0.0, 0.0], 2: [0.0, 0.0, 0.3, 0.2]}
    rows = [("a", seed, at, gap) for seed in gaps for at, gap in enumerate(gaps[seed], 1)]
    table = pd.DataFrame(rows, columns=["learner", "seed", "episode", "gap"])
    assert statistics.episodes_to_gap(table, ["learner"], 0.1).loc[0].tolist() == ["a", 4, 3, 2]


def test_the_page_is_whole_offline_and_keeps_labels_as_text(curves, tmp_path):
    report = {"x": "samples", "log_x": True, "metrics": ["regret"], "gap": 0.1}
    description = {
        "name": "test",
        "config": {"learners": {"a": {}, HOSTILE: {}}, "baseline": HOSTILE, "report": report},
        "grid_keys": {"task.success": None, "learners.a.rate": "a"},
        "cells": [],
        "versions": {"jax": "9.9"},
    }
    pairs = curves[KEYS].iloc[[0] * 4].assign(state=[0, 0, 1, 1], action=[0, 1] * 2)
    pairs = pairs.assign(p_changed=0.5, differs=1.0, row=np.nan, column=np.nan)
    (tmp_path / "figures").mkdir()
    for name in ("curves-gap.png", "mine.png"):
        (tmp_path / "figures" / name).touch()
    page = write_report(Results(curves, pairs, description), tmp_path).read_text()
    assert "<b>" not in page and "&lt;b&gt;" in page and "http" not in page.split("base64")[0]
    assert page.count('src="data:image/png') == page.count("src=") == 5
    assert "Failed runs" in page and "jax 9.9" in page
    drawn = {path.stem for path in (tmp_path / "figures").glob("*.png")}
    assert drawn == {"curves-regret", "grid-1", "grid-2", "paired", "shift-map", "mine"}


def test_formulas_stay_text_in_csv():
    table = pd.DataFrame({"=name": ["=1+1", "-a", "@x", "-3", "plain"], "number": -1.5})
    back = pd.read_csv(io.BytesIO(csv_bytes(table)))
    assert back["'=name"].tolist() == ["'=1+1", "'-a", "'@x", "-3", "plain"]
    assert (back["number"] == -1.5).all()
