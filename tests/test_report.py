import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from jaxrl_transfer.core import numbers
from jaxrl_transfer.core.tables import csv_bytes
from jaxrl_transfer.report import across_cases, latex, page, statistics, style
from jaxrl_transfer.report.display import readable
from jaxrl_transfer.report.results import Results
from jaxrl_transfer.report.scores import with_every_score

HOSTILE = "_<b>$\\x$"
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
            summary.loc[row, ["regret_low", "regret_high"]].tolist(), np.clip(interval, 0, None)
        )


def test_no_interval_leaves_its_scores_range():
    value = np.array([-9.0, -2.0, -2.0, -10.0])
    curves = pd.DataFrame({"learner": list("aabb"), "seed": [0, 1, 0, 1], "value": value})
    curves = curves.assign(episode=3, samples=3, optimal_value=-2.0, failed=False)
    curves = curves.assign(gap=-2 - value, regret=-2 - value)
    ends = [f"{score}_{end}" for score in ("value", "regret", "gap") for end in ("low", "high")]
    half = 3.5 * stats.t.ppf(0.975, 1)
    unbounded = statistics.summarise(curves, ["learner"]).loc[0, ends].tolist()
    assert unbounded == pytest.approx([-5.5 - half, -2, 0, 3.5 + half, 0, 3.5 + half])

    curves = curves.assign(least_value=-10.0, greatest_value=0.0)
    summary = statistics.summarise(curves, ["learner"])
    assert summary.loc[0, ends].tolist() == [-10, -2, 0, 24, 0, 8]
    assert readable(summary, ["learner"]).loc[0, "gap"] == "3.5 [0.0, 8.0]"
    paired = statistics.pair_with_baseline(curves, ["learner"], [], "b", "value")
    start = statistics.start_advantage(paired, ["learner"])
    assert start.loc[0].tolist() == ["a", "b", 3, 0.5, -8, 8]


def test_small_scores_keep_their_digits_and_rounding_is_not_shown():
    table = pd.DataFrame({"optimal_value": [3e-7, 2.0], "gap": [1.25e-7, 2e-7]})
    table = table.assign(gap_low=[1e-7, 1e-7], gap_high=[1.5e-7, 6e-6])
    assert readable(table, [])["gap"].tolist() == ["0.000000125 ± 0.000000025", "0 ± 0"]


@pytest.mark.parametrize(
    ("written", "values", "text"),
    [
        (numbers.number, [1234567.8], "1,234,568"),
        (numbers.number, [-0.0123449], "-0.01234"),
        (numbers.number, [100.0], "100"),
        (numbers.number, [-3e-17], "0"),
        (numbers.number, [np.nan], ""),
        (numbers.number, [-np.inf], "-∞"),
        (numbers.share, [-1e-9], "0%"),
        (numbers.share, [0.004], "0.4%"),
        (numbers.share, [0.996], "99.6%"),
        (numbers.estimate, [3.14159, -0.01, 8.123], "3.1 (95% interval 0.0 to 8.1)"),
        (
            numbers.estimate,
            [1000.1234, 1000.1, 1000.15],
            "1,000.123 (95% interval 1,000.100 to 1,000.150)",
        ),
        (numbers.estimate, [2.5, -np.inf, np.inf], "2.5 (95% interval -∞ to ∞)"),
        (numbers.plus_minus, [4356.4, 4344, 4368.8], "4,356 ± 12"),
        (numbers.plus_minus, [2.0, np.nan, np.nan], "2"),
        (numbers.bracketed, [2.0, 2.0, 2.0], "2"),
    ],
)
def test_number_formats(written, values, text):
    assert written(*values) == text


def test_pages_and_files_need_no_jax():
    code = """
import sys
from jaxrl_transfer.core import files
from jaxrl_transfer.core import numbers
from jaxrl_transfer.report import html, style
assert not {"jax", "pandas"} & set(sys.modules)
from jaxrl_transfer.report import page
assert not {"jax", "scipy.stats"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rounding_does_not_tell_optimal_policies_apart(curves):
    gaps = [0, 2e-7, 1e-3]
    exact = with_every_score(curves[:3].assign(gap=gaps, value=np.subtract(1, gaps)))
    assert (exact["gap"].tolist(), exact["value"].tolist()) == ([0, 0, 1e-3], [1, 1, 0.999])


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
    table["value"] = 1 - table["gap"]
    for score, level in (("gap", 0.1), ("value", 0.9)):
        found = statistics.episodes_to_level(table, ["learner"], score, level)
        assert found.loc[0].tolist() == ["a", 4, 3, 2]


def test_the_starts_advantage_is_at_the_first_checkpoint(curves):
    paired = statistics.pair_with_baseline(curves, KEYS, ["task.success"], HOSTILE, "value")
    first = curves[(curves["episode"] == 10) & (curves["task.success"] == 0.5)]["value"].to_numpy()
    row = statistics.start_advantage(paired, KEYS).loc[0]
    assert (row["episode"], row["advantage"]) == (10, pytest.approx((first[:4] - first[8:]).mean()))


def test_figures_across_cases_match_rliable():
    """The numbers are rliable 1.2.0's, from 20,000 and 5,000 resamples of the same scores."""
    run, case = np.indices((9, 5))
    ours = ((7 * run + 3 * case**2) % 11 + case) / 15
    theirs = ((5 * run**2 + case) % 9 + 0.5 * case) / 15
    for found, (estimate, *interval) in (
        (across_cases.interquartile_mean(ours, 10_000), (0.4637681159, 0.3826, 0.5449)),
        (across_cases.improvement(ours, theirs, 10_000), (0.737037037, 0.6333, 0.837)),
    ):
        assert found[0] == pytest.approx(estimate, abs=1e-9)
        assert found[1:] == pytest.approx(interval, abs=0.008)


def test_cases_count_alike_whatever_their_units():
    regret = {
        ("a", "x"): [0, 2],
        ("b", "x"): [4, 2],
        ("a", "y"): [np.nan, 1e3],
        ("b", "y"): [2e3, 4e3],
    }
    rows = [(*cell, seed, 5, x) for cell, runs in regret.items() for seed, x in enumerate(runs)]
    rows += [("a", case, seed, 9, 1e9) for case in "xy" for seed in (0, 1)]  # only "a" runs longer
    curves = pd.DataFrame(rows, columns=["learner", "case", "seed", "episode", "regret"])
    curves["failed"] = curves["regret"].isna()
    found = across_cases.across_cases(curves, ["learner", "case"], ["case"], "b", "regret")
    # Normalised, a has (1, 0.5) and (failed, 0.75); b has (0, 0.5) and (0.5, 0).
    assert found.table["iqm"].tolist() == [0.625, 0.25]
    assert found.table.loc[0, "improvement"] == (3.5 / 4 + 2 / 4) / 2


@pytest.mark.parametrize("score", ["regret", "value"])
def test_a_failed_run_is_worse_than_the_worst_finished_one(score):
    finished, failed = np.full((4, 2), 5.0), np.full((4, 2), np.nan)
    for others in ([], [finished + 1], [finished - 1]):
        ours, theirs, *_ = across_cases.normalised(np.array([finished, failed, *others]), score)
        assert across_cases.improvement(ours, theirs, 10) == (1, 1, 1)
        assert across_cases.improvement(theirs, theirs, 10)[0] == 0.5
        iqm = [across_cases.interquartile_mean(runs, 10)[0] for runs in (ours, theirs)]
        assert iqm[0] > iqm[1]


def results_of(curves, pairs=None, **report):
    report = {"x": "samples", "log_x": True, "metrics": ["regret"], "gap": 0.1} | report
    description = {
        "name": "test",
        "config": {"learners": {"a": {}, HOSTILE: {}}, "baseline": HOSTILE, "report": report},
        "grid_keys": {"task.success": None, "learners.a.rate": "a"},
        "cells": [],
        "versions": {"jax": "9.8, 9.9"},
    }
    return Results(curves, pd.DataFrame() if pairs is None else pairs, description)


@pytest.fixture
def drawn(monkeypatch):
    """The figures by name, kept and not drawn."""
    figures, charts = {}, page._Report.charts

    def kept(report):
        for chart in charts(report):
            figures[chart.name] = chart.figures[0]
            yield chart

    monkeypatch.setattr(page._Report, "charts", kept)
    monkeypatch.setattr(style, "png_bytes", lambda figure: b"png")
    monkeypatch.setattr(style, "pdf_bytes", lambda figure: b"pdf")
    return figures


def test_the_page_is_whole_offline_and_keeps_labels_as_text(curves, tmp_path):
    pairs = curves[KEYS].iloc[[0] * 4].assign(state=[0, 0, 1, 1], action=[0, 1] * 2)
    pairs = pairs.assign(p_changed=0.5, differs=1.0, row=np.nan, column=np.nan)
    text = page.write_report(results_of(curves, pairs), tmp_path).read_text()
    assert "<b>" not in text and "&lt;b&gt;" in text and "http" not in text.split("base64")[0]
    assert text.count('src="data:image/png') == text.count("src=") == 6
    assert "Failed runs" in text and "jax 9.8, 9.9" in text and "instead of" not in text
    names = {path.stem for path in (tmp_path / "figures").glob("*.png")}
    assert names == {"across-cases", "curves-regret", "grid-1", "grid-2", "paired", "shift-map"}
    assert (tmp_path / "summary.tex").read_text().count(r"\textless{}b") == 2
    assert len(pd.read_csv(tmp_path / "across-cases.csv")) == 3


def test_a_report_replaces_and_deletes_only_its_own_files(curves, drawn, tmp_path, caplog):
    page.write_report(results_of(curves, metrics=["regret", "gap"]), tmp_path)
    mine = ["summary.tex", "report.html", "figures/curves-gap.pdf", "figures/tuning.pdf"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    shutil.copy(tmp_path / "figures/curves-gap.png", tmp_path / "figures/for-the-talk.png")
    assert page.write_report(results_of(curves), tmp_path) == tmp_path / "report.new.html"
    assert all((tmp_path / name).read_text() == "mine" for name in mine)
    assert "tabular" in (tmp_path / "summary.new.tex").read_text()
    assert "summary.new.tex" in caplog.text
    assert not (tmp_path / "figures/curves-gap.png").exists()
    assert (tmp_path / "figures/for-the-talk.png").exists()


@pytest.mark.parametrize("version", ["format-1", "format-2"])
def test_a_report_in_an_earlier_folder_loses_no_edit(version, drawn, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "stored" / version / "sweep", tmp_path / "old")
    (folder / "figures").mkdir()
    mine = ["summary.tex", "figures/curves-regret.pdf", "figures/grid-9.png"]
    for name in mine:
        (folder / name).write_text("mine")
    page.write_report(Results.read(folder), folder)
    assert "tabular" in (folder / "summary.tex").read_text() and not list(folder.rglob("*.new.*"))
    (folder / "summary.tex").write_text("mine again")
    page.write_report(Results.read(folder), folder)
    assert (folder / "summary.tex").read_text() == "mine again"
    assert all((folder / version / name).read_text() == "mine" for name in mine)


def test_a_change_of_metric_is_announced(curves, drawn, tmp_path):
    def text(regret, **report):
        results = results_of(curves.assign(regret=regret, gap=regret), **report)
        return page.write_report(results, tmp_path).read_text()

    assert "compared on return instead of regret" in text(np.nan, metrics=["regret", "return"])
    assert "compared on return instead of regret" in (tmp_path / "across-cases.tex").read_text()
    partly = text(curves["regret"].where(curves["task.success"] == 0.5), level=0.3)
    assert "having no regret: task.success = 0.9" in partly and "a value of 0.3" in partly
    assert not (tmp_path / "across-cases.tex").exists()


def test_samples_can_be_compared_and_bounds_drawn(curves, drawn, tmp_path):
    ours = curves["learner"] == "a"
    curves = curves.assign(
        samples=curves["samples"].mask(ours, 2), lower=np.where(ours, 0.4, np.nan)
    )
    results = results_of(curves, metrics=["samples", "lower", "upper"])
    assert "No run has a score for upper" in page.write_report(results, tmp_path).read_text()
    assert pd.read_csv(tmp_path / "across-cases.csv").loc[0, "improvement"] == 1
    assert r"$150 \pm 0$" in (tmp_path / "summary.tex").read_text()
    levels = [line.get_ydata()[0] for line in drawn["curves-lower"].axes[0].lines]
    assert levels == [0.4, 0.4, 1] and drawn["grid-1"].axes[0].get_yscale() == "log"


def test_a_sweep_in_which_every_run_failed_has_a_report(curves, drawn, tmp_path):
    curves = curves.assign(failed=True, **dict.fromkeys(("value", "regret", "gap"), np.nan))
    assert "Failed runs" in page.write_report(results_of(curves), tmp_path).read_text()


def test_tuning_is_stated_and_drawn(curves, drawn, tmp_path):
    results, key = results_of(curves), "learners.a.bonus"
    trials = [(bonus, seed, 10 - bonus + seed) for bonus in (1, 2, 4) for seed in (0, 2)]
    results.trials = pd.DataFrame(trials, columns=[key, "seed", "score"]).assign(learner="a")
    tuned = {"trials": 3, "candidates": {key: [1, 2, 4]}, "winner": {key: 4}, "at_edge": [key]}
    results.description["tuning"] = {"metric": "regret", "seeds": [0, 2], "learners": {"a": tuned}}
    text = page.write_report(results, tmp_path).read_text()
    assert "<td>3</td><td>bonus</td><td>1, 2, 4</td><td>4</td><td>at the edge" in text
    assert text.count("not tuned") == 1
    means, _, winner = (line.get_xydata().tolist() for line in drawn["tuning"].axes[0].lines)
    assert (means, winner) == ([[1, 10], [2, 9], [4, 7]], [[4, 7]])


def test_trials_are_scaled_within_each_case():
    scores = {"x": [1, 3, 5, 0], "y": [400, 0, 100, np.nan]}
    rows = [(case, rate, x) for case in scores for rate, x in enumerate(scores[case])]
    runs = pd.DataFrame(rows, columns=["case", "rate", "score"])
    found = statistics.trial_scores(runs, ["rate"], ["case"], scaled=True)["score"]
    np.testing.assert_array_equal(found, [0.5, 0.25, 0.625, np.nan])


def test_thirty_settings_fit_one_column_with_the_best_named(curves, drawn, tmp_path):
    ours, theirs = curves[curves["learners.a.rate"] == 1], curves[curves["learner"] == HOSTILE]
    many = [
        ours.assign(**{"learners.a.rate": rate, "regret": ours["regret"] + abs(rate - 7)})
        for rate in range(30)
    ]
    text = page.write_report(results_of(pd.concat([*many, theirs], ignore_index=True)), tmp_path)
    assert "is bold: a, rate = 7" in text.read_text()
    legend = [entry.get_text() for entry in drawn["curves-regret"].legends[0].get_texts()]
    assert legend == ["a, best of 30", HOSTILE]
    with style.applied():
        for figure in drawn.values():
            figure.draw_without_rendering()
            box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
            assert width == 3.3 and min(box.x0, box.y0, width - box.x1, height - box.y1) > -0.02


LABELS = [
    "".join(map(chr, range(1, 128))),
    "[a]",
    "*",
    r"\input{/x} \end{tabular} ^^5c",
    "\u03b5-greedy, \u039b \u2264 2 \u00b5m, na\u00efve \u00c5\u00df\u00e7 \u4e2d \U0001f600",
    "".join(latex._SYMBOLS) + "".join("a" + mark for mark in latex._ACCENTS),
    "x" * 5000,
]


def test_latex_is_ascii_and_runs_no_label():
    assert latex.escaped(r"a_1 & 5% \x{--}") == r"a\_1 \& 5\% \textbackslash{}x\{-{}-\}"
    assert latex.escaped("\u03b5 \u00e9\n\u4e2d") == r"$\epsilon$ \'{e} {[}U+4E2D{]}"
    assert all(latex.escaped(label).isascii() for label in LABELS)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_latex_compiles(tmp_path):
    cells = ["-1,234 ± 5", "0.00000012 [0, 3,000]", "∞", ""]
    table = pd.DataFrame([(label, *cells) for label in LABELS * 7], columns=LABELS[:5])
    (tmp_path / "summary.tex").write_text(latex.tabular(table, 1, " ".join(LABELS)))
    paper = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{summary}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(paper)
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "-draftmode", "paper.tex"]
    status = subprocess.run(command, cwd=tmp_path, timeout=60, check=False).returncode
    log = (tmp_path / "paper.log").read_text("latin-1")
    assert status == 0 and "Missing character" not in log, log[-1500:]


def test_formulas_stay_text_in_csv():
    table = pd.DataFrame({"=name": ["=1+1", "-a", "@x", "-3", "plain"], "number": -1.5})
    back = pd.read_csv(io.BytesIO(csv_bytes(table)))
    assert back["'=name"].tolist() == ["'=1+1", "'-a", "'@x", "-3", "plain"]
    assert (back["number"] == -1.5).all()
