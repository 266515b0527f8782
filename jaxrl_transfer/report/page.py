"""The report: its figures and tables as files, and one page that needs nothing else."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from jaxrl_transfer.core import files
from jaxrl_transfer.core.tables import csv_bytes
from jaxrl_transfer.report import html, latex, statistics, style
from jaxrl_transfer.report.across_cases import FAILED_SCORE, AcrossCases, across_cases
from jaxrl_transfer.report.display import readable
from jaxrl_transfer.report.figures import Chart, Charts
from jaxrl_transfer.report.folder import keep_earlier_format
from jaxrl_transfer.report.results import Results
from jaxrl_transfer.report.scores import LABELS, LOSSES, with_every_score

_CHARTS = rf"curves-({'|'.join(LABELS)})|paired|grid-\d+|shift-map|across-cases|tuning"
_OPTIONAL = re.compile(rf"({_CHARTS})(-part\d+)?(\.new\d*)?\.(png|pdf|csv|tex)")
"""The files that one config has and another may not."""


def write_report(results: Results, folder: Path) -> Path:
    """Write `figures/`, the LaTeX tables and `report.html`, and give the page's path."""
    report, pictures = _Report(results), []
    contents = dict(report.tables())
    with style.applied():
        for chart in report.charts():
            parts = []
            for number, figure in enumerate(chart.figures, 1):
                name = f"figures/{chart.name}" + f"-part{number}" * (number > 1)
                parts.append(png := style.png_bytes(figure))
                contents |= {f"{name}.png": png, f"{name}.pdf": style.pdf_bytes(figure)}
            pictures.append((parts, chart.caption))
    contents["report.html"] = html.render("report/sweep.html", pictures=pictures, **report.page())
    keep_earlier_format(folder)
    written = [files.write_beside(folder, name, content) for name, content in contents.items()]
    for path in {*folder.iterdir(), *folder.glob("figures/*")}.difference(written):
        if _OPTIONAL.fullmatch(path.name):  # an earlier config's would mislead
            files.remove(folder, str(path.relative_to(folder)))
    return written[-1]


class _Report:
    """What a sweep's report says, worked out once for the page, the figures and the files."""

    def __init__(self, results: Results) -> None:
        self.results, self.config = results, results.description["config"]
        self.keys, self.shared = results.cell_keys, results.shared_keys
        self.curves, self.baseline = with_every_score(results.curves), self.config["baseline"]
        self.asked = self.config["report"]["metrics"]
        self.metrics = [x for x in self.asked if self.curves[x].notna().any()] or ["value"]
        self.metric = self.metrics[0]
        self.summary = statistics.summarise(self.curves, self.keys, self.metric)
        self.paired = self._paired(self.metric)
        self.across = None
        if self.shared:
            arguments = self.keys, self.shared, self.baseline, self.metric
            self.across = across_cases(self.curves, *arguments)

    def tables(self) -> Iterator[tuple[str, bytes]]:
        summary = self.summary
        note = "Final scores: means over seeds, with 95% intervals."
        if not summary["failed"].any():
            note = f"Final scores: means over {summary['seeds'].max()} seeds, with 95% intervals."
            summary = summary.drop(columns=["seeds", "failed"])
        yield "summary.tex", _latex(summary, self.keys, note)
        if self.across:
            note = " ".join([self._across_note(self.across), *self._notices()])
            yield "across-cases.tex", _latex(self.across.table, self.keys, note)
            yield "across-cases.csv", csv_bytes(self.across.table.assign(metric=self.metric))

    def charts(self) -> Iterator[Chart]:
        charts = Charts(self.results, self.curves, self.metric)
        if self.across:
            yield charts.across_cases(self.across.table, self.across.versus)
        yield from map(charts.learning_curve, self.metrics)
        yield from charts.grid_axes()
        if self.paired is not None:
            yield charts.differences(self.paired, self.baseline)
        tuning = self.results.description.get("tuning")
        if tuning and (chart := charts.tuning(self.results.trials, tuning)):
            yield chart
        if len(self.results.pairs):
            yield charts.shift_map()

    def page(self) -> dict[str, Any]:
        """The page's content, apart from its figures."""
        run, keys, curves = self.results.description, self.keys, self.curves
        failed = curves.loc[curves["failed"], [*keys, "seed"]].drop_duplicates()
        level = self.config["report"].get("level")
        score, level = ("gap", self.config["report"]["gap"]) if level is None else ("value", level)
        tables = {"summary": self.summary, "failed": failed.astype({"seed": str})}
        if self.across:
            tables["across"] = self.across.table
        if self.paired is not None:
            tables["differences"] = statistics.final_differences(self.paired, keys, self.metric)
        if (values := self.paired if self.metric == "value" else self._paired("value")) is not None:
            tables["start"] = statistics.start_advantage(values, keys)
        if curves[score].notna().any():
            tables["to_level"] = statistics.episodes_to_level(curves, keys, score, level)
        config = {name: value for name, value in self.config.items() if value}
        return {name: readable(table, keys) for name, table in tables.items()} | {
            "run": run,
            "metric": LABELS[self.metric],
            "notices": self._notices(),
            "across_note": self.across and self._across_note(self.across),
            "level_score": score,
            "level": level,
            "tuned": run.get("tuning") and _tuning_table(run["tuning"], self.config["learners"]),
            "config": json.dumps(config, indent=2, ensure_ascii=False),
            "cells": [json.dumps(cell, ensure_ascii=False) for cell in run["cells"]],
        }

    def _paired(self, score: str) -> pd.DataFrame | None:
        if self.baseline is None:
            return None
        arguments = self.keys, self.shared, self.baseline, score
        paired = statistics.pair_with_baseline(self.curves, *arguments)
        return paired if len(paired) else None

    def _across_note(self, across: AcrossCases) -> str:
        best = f"no {self.metric.split('_')[0]} at all" if self.metric in LOSSES else "the best run"
        note = (
            f"In each of {across.cases} cases, {LABELS[self.metric]} at the last shared checkpoint "
            f"is normalised so that 0 is the worst finished run there, and 1 is {best}. "
            f"A failed run counts as {FAILED_SCORE}. "
            "IQM is the mean of the middle half of all runs."
        )
        if across.versus is not None:
            note += (
                f" P(improvement) is the chance that a run beats one of {across.versus} in a "
                "random case, with a tie as half."
            )
        return note + " Intervals are 95%, by stratified bootstrap."

    def _notices(self) -> list[str]:
        """Each way in which the comparison differs from the one that was asked for."""
        notices = []
        if missing := [name for name in self.asked if name not in self.metrics]:
            notices.append(f"No run has a score for {' or '.join(missing)}.")
        if self.asked and self.metric != self.asked[0]:
            notices.append(f"Learners are compared on {self.metric} instead of {self.asked[0]}.")
        if self.shared:
            scored = statistics.grouped(self.curves, self.shared)[self.metric].count()
            empty = scored[scored == 0].index.to_frame(index=False).to_dict("records")
            if empty:
                names = "; ".join(map(statistics.arm_name, empty))
                notices.append(f"Left out of comparisons, having no {self.metric}: {names}.")
            used = self.across.cases if self.across else 0
            if used < (cases := len(scored) - len(empty)) and cases > 1:
                notices.append(
                    f"Some of the {cases} cases have no checkpoint at which every learner has a "
                    "score, and are left out of the figures across cases. List the checkpoints."
                )
        return notices


def _tuning_table(tuning: dict[str, Any], labels: Iterable[str]) -> dict[str, Any]:
    rows = [
        {
            "learner": label,
            "trials": learner["trials"],
            "setting": statistics.short_key(key),
            "candidates": ", ".join(map(statistics.format_value, values)),
            "winner": statistics.format_value(learner["winner"][key]),
            "note": "at the edge of its range" * (key in learner["at_edge"]),
        }
        for label, learner in tuning["learners"].items()
        for key, values in learner["candidates"].items()
    ]
    untuned = [label for label in labels if label not in tuning["learners"]]
    rows += [{"learner": label, "trials": 0, "note": "not tuned"} for label in untuned]
    edges = any(learner["at_edge"] for learner in tuning["learners"].values())
    return {"table": pd.DataFrame(rows).fillna(""), "at_edge": edges}


def _latex(table: pd.DataFrame, keys: list[str], note: str) -> bytes:
    labels = sum(key in table and bool(table[key].notna().any()) for key in keys)
    return latex.tabular(readable(table, keys), labels, note).encode()
