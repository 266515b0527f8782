"""The report's figures."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxrl_transfer.report import statistics
from jaxrl_transfer.report.layout import Sheets, wrapped
from jaxrl_transfer.report.results import Results
from jaxrl_transfer.report.scores import LABELS, LOWER_IS_BETTER
from jaxrl_transfer.report.statistics import arm_name, format_value, grouped, short_key
from jaxrl_transfer.report.style import ORANGE, PALETTE

MARKERS = ("", "s", "^", "D")
"""Past the palette, learners differ by these."""
DASHES = ("-", "--", ":", "-.")
"""A learner with more settings than these has its best one named, and the rest drawn faint."""
MOST_PANELS, MOST_NAMES = 30, 40


@dataclasses.dataclass
class Chart:
    name: str
    caption: str
    figures: list[Figure]


@dataclasses.dataclass
class Line:
    """One setting of one learner, in one panel. `style` is None if it is drawn faint."""

    rows: pd.DataFrame
    colour: str
    style: dict[str, Any] | None


@dataclasses.dataclass
class Panels:
    titles: list[str]
    lines: list[list[Line]]
    legend: dict[str, Any]
    note: str


class Charts:
    """Draws each figure of one sweep. Use it inside `style.applied()`.

    Args:
        metric: The score that learners are compared on.
    """

    def __init__(self, results: Results, curves: pd.DataFrame, metric: str) -> None:
        self.results, self.curves, self.metric = results, curves, metric
        self.settings = results.description["config"]["report"]
        self.labels = list(results.description["config"]["learners"])
        self.keys, self.shared = results.cell_keys, results.shared_keys
        self.own = [key for key in self.keys if key not in self.shared]
        final = statistics.final_rows(curves, self.keys)
        self.final = statistics.mean_interval(final, self.keys, metric).reset_index()
        self.best = self._best_settings()

    def learning_curve(self, metric: str) -> Chart:
        x = "episode" if metric == "samples" else self.settings["x"]
        sheets, panels = self._curves(self.curves, x, metric)
        caption = f"{LABELS[metric].capitalize()}: mean and 95% band over seeds.{panels.note}"
        figures = sheets.finish(LABELS[x], LABELS[metric], panels.legend)
        return Chart(f"curves-{metric}", caption, figures)

    def differences(self, paired: pd.DataFrame, baseline: str) -> Chart:
        versus = arm_name(self.best[baseline])
        versus = versus if (paired["versus"] == versus).any() else paired["versus"].iloc[0]
        x = "episode" if self.metric == "samples" else self.settings["x"]
        sheets, panels = self._curves(paired[paired["versus"] == versus], x, "difference")
        for axes in sheets.axes:
            axes.axhline(0, color="0.4", linewidth=0.6)
        label = f"{LABELS[self.metric]} minus baseline's"
        caption = f"Difference in {LABELS[self.metric]} from {versus}, paired by seed.{panels.note}"
        figures = sheets.finish(LABELS[x], label, panels.legend)
        return Chart("paired", caption, figures)

    def grid_axes(self) -> Iterator[Chart]:
        """The final score against each grid key."""
        label = f"final {LABELS[self.metric]}"
        for number, key in enumerate(self.keys[1:], 1):
            values = self.final[key].dropna().unique()
            if len(values) < 2:
                continue
            panels = self._panels(self.final, without=key)
            if self.final[key].dtype.kind in "if":
                sheets = Sheets(panels.titles)
                for axes, lines in zip(sheets.axes, panels.lines, strict=True):
                    self._against_numbers(axes, lines, key, values)
                figures = sheets.finish(short_key(key), label, panels.legend)
            else:
                names = pd.Index(_spread(list(values), MOST_NAMES))
                if len(names) < len(values):
                    panels.note += f" Shows {len(names)} of {len(values)} values, evenly spaced."
                row = min(0.1 + 0.04 * len(panels.legend), 0.4, 6.5 / len(names))
                sheets = Sheets(panels.titles, height=row * len(names))
                for axes, lines in zip(sheets.axes, panels.lines, strict=True):
                    self._against_names(axes, lines, key, names, row)
                figures = sheets.finish(label, "", _as_dots(panels.legend))
            caption = f"{label.capitalize()} against {key}, with 95% intervals.{panels.note}"
            yield Chart(f"grid-{number}", caption, figures)

    def across_cases(self, table: pd.DataFrame, versus: str | None) -> Chart:
        shown = table.nlargest(MOST_NAMES // 2, "iqm").sort_index()
        names = [arm_name(row) for row in shown[self.own].to_dict("records")]
        titles = {"iqm": "IQM of normalised score (1 is best)"}
        titles |= {"improvement": f"probability of improvement over {versus}"} if versus else {}
        row = 0.28 if max(map(len, names)) > 22 else 0.17
        sheets = Sheets(list(titles.values()), height=row * len(names))
        colours, place = [*map(self._colour, shown["learner"])], np.arange(len(names))
        for axes, column in zip(sheets.axes, titles, strict=True):
            ends = shown[f"{column}_low"], shown[f"{column}_high"]
            axes.hlines(place, *ends, colors=colours, linewidth=5, alpha=0.4)
            axes.scatter(shown[column], place, 40, colours, marker="|", clip_on=False)
            _name_rows(axes, names, row)
        if versus:
            sheets.axes[1].axvline(0.5, color="0.4", linewidth=0.6)
            sheets.axes[1].set_xlim(0, 1)
        caption = f"{LABELS[self.metric].capitalize()} over all cases, with 95% intervals."
        caption += f" Shows the best {len(shown)} of {len(table)}." * (len(shown) < len(table))
        return Chart("across-cases", caption, sheets.finish("", "", {}))

    def tuning(self, trials: pd.DataFrame, tuning: dict[str, Any]) -> Chart | None:
        """Each trial's mean score against each setting that had a choice."""
        tuned = [
            (label, key)
            for label, learner in tuning["learners"].items()
            for key, values in learner["candidates"].items()
            if len(values) > 1
        ]
        if not tuned:
            return None
        named = any(trials[key].dtype.kind not in "if" for _, key in tuned)  # names need the width
        sheets = Sheets(
            [f"{label}: {short_key(key)}" for label, key in tuned], 1 if named else None
        )
        cases = [key for key in self.keys if key in trials]
        scaled = bool((grouped(trials[cases].drop_duplicates(), ["learner"]).size() > 1).any())
        for axes, (label, key) in zip(sheets.axes, tuned, strict=True):
            learner, runs = tuning["learners"][label], trials[trials["learner"] == label]
            means = statistics.trial_scores(runs, list(learner["candidates"]), cases, scaled)
            _draw_trials(axes, means, key, learner["winner"], tuning["metric"], self._colour(label))
        legend = {
            "trial": Line2D([], [], color="0.3", marker="o", markersize=2.5, alpha=0.5, ls=""),
            "best at this value": Line2D([], [], color="0.3", linewidth=1),
            "winner": Line2D([], [], color="black", marker="*", markersize=7, ls=""),
        }
        label = LABELS[tuning["metric"]] + ", scaled" * scaled
        caption = (
            f"Tuning: each trial's mean {LABELS[tuning['metric']]} on the tuning seeds, against "
            "each setting. A trial with a failed run is not drawn."
        )
        if scaled:
            caption += " In each case, a learner's trials are scaled from 0, the lowest, to 1."
        return Chart("tuning", caption, sheets.finish("setting", label, legend))

    def shift_map(self) -> Chart:
        cells = list(grouped(self.results.pairs, self.keys))
        sheets = Sheets([arm_name(dict(zip(self.keys, at, strict=True))) for at, _ in cells])
        names = {
            _draw_pairs(axes, pairs) for axes, (_, pairs) in zip(sheets.axes, cells, strict=True)
        }
        x_label, y_label = (" or ".join(each) for each in zip(*sorted(names), strict=True))
        legend: dict[str, Any] = {
            name: Patch(facecolor=colormaps["Blues"](belief), edgecolor="0.75", linewidth=0.4)
            for name, belief in (("belief 0", 0.0), ("0.5", 0.5), ("1", 1.0))
        }
        legend["changed"] = Line2D([], [], color=ORANGE, marker="o", markersize=3, ls="")
        caption = (
            "Each learner's belief that each pair changed, at the end of the first seed's run. "
            "On a grid, each cell has a strip for each action, from action 0 at the left. "
            "A dot marks a pair that really changed: it differs from every source."
        )
        return Chart("shift-map", caption, sheets.finish(x_label, y_label, legend))

    def _curves(self, table: pd.DataFrame, x: str, metric: str) -> tuple[Sheets, Panels]:
        by, marks_optimum = [*self.keys, "episode"], metric in ("lower", "upper", "value")
        means = statistics.mean_interval(table, by, metric)
        for name in ["samples"] * (x == "samples") + ["optimal_value"] * marks_optimum:
            means[name] = grouped(table, by)[name].mean().to_numpy()
        means = means.reset_index()
        scored = means[metric].notna()
        panels = self._panels(means[scored] if scored.any() else means)
        sheets = Sheets(panels.titles)
        for axes, lines in zip(sheets.axes, panels.lines, strict=True):
            _draw_faint(axes, lines, x, metric)
            for line in lines:
                if line.style is not None:
                    rows = line.rows
                    lone = {"marker": "o"} if len(rows) == 1 else {"markevery": 0.15}
                    axes.plot(*_columns(rows, x, metric), **(line.style | lone))
                    at, low, high = _columns(rows, x, f"{metric}_low", f"{metric}_high")
                    axes.fill_between(at, low, high, color=line.colour, alpha=0.18, linewidth=0)
            if marks_optimum and pd.notna(optimum := lines[0].rows["optimal_value"].mean()):
                panels.legend["optimal value"] = axes.axhline(optimum, c="0.3", lw=0.8, ls=":")
            if self.settings["log_x"] and scored.any():
                axes.set(xscale="log", yscale="log" if metric == "samples" else "linear")
        return sheets, panels

    def _against_numbers(self, axes: Axes, lines: list[Line], key: str, values: Any) -> None:
        metric = self.metric
        lines = [dataclasses.replace(x, rows=x.rows.sort_values(key)) for x in lines]
        _draw_faint(axes, lines, key, metric)
        for line in lines:
            if line.style is None:
                continue
            x, mean, low, high = _columns(line.rows, key, metric, f"{metric}_low", f"{metric}_high")
            if np.isnan(x).all():  # another learner's key: a level to compare with
                axes.axhline(mean[0], **line.style)
            else:
                style: Any = line.style | {"marker": line.style["marker"] or "o"}
                axes.plot(x, mean, **style)
                axes.vlines(x, low, high, color=line.colour, linewidth=0.8)
        _scale_setting(axes, values)
        self._scale_score(axes, "y", lines)

    def _against_names(
        self, axes: Axes, lines: list[Line], key: str, names: pd.Index, row: float
    ) -> None:
        metric, named = self.metric, [line for line in lines if line.style is not None]
        for rank, line in enumerate(named):
            assert line.style is not None
            if line.rows[key].isna().all():
                axes.axvline(line.rows[metric].iloc[0], **line.style)
                continue
            rows = line.rows[line.rows[key].isin(names)]
            y = names.get_indexer(rows[key]) + 0.7 * ((rank + 0.5) / len(named) - 0.5)
            mean, low, high = _columns(rows, metric, f"{metric}_low", f"{metric}_high")
            axes.plot(mean, y, **_dotted(line.style))
            axes.hlines(y, low, high, color=line.colour, linewidth=0.8)
        _name_rows(axes, [*map(str, names)], row)
        self._scale_score(axes, "x", named)

    def _scale_score(self, axes: Axes, axis: str, lines: list[Line]) -> None:
        """In logs, if a few large regrets or sample counts would flatten the rest."""
        means = np.concatenate([line.rows[self.metric] for line in lines] or [[]])
        means = means[means > 0]
        if self.metric == "samples" and len(means) and means.max() > 10 * means.min():
            getattr(axes, f"set_{axis}scale")("log")
        if self.metric == "regret" and len(means) and means.max() > 30 * np.percentile(means, 25):
            linear = 10 ** math.floor(math.log10(max(means.min(), means.max() / 1e5)))
            getattr(axes, f"set_{axis}scale")("symlog", linthresh=linear)
            getattr(axes, f"set_{axis}lim")(-0.2 * linear, 2 * means.max())

    def _panels(self, table: pd.DataFrame, without: str | None = None) -> Panels:
        """A panel for each value of the shared keys, and in it a line for each of the others'."""
        shared, own = ([key for key in keys if key != without] for keys in (self.shared, self.own))
        styles, legend, note = {}, {}, ""
        for label, settings in table[own].drop_duplicates().groupby("learner", sort=False):
            names = [arm_name(row) for row in settings.to_dict("records")]
            shown = {name: name for name in names}
            if len(names) > len(DASHES):
                best = arm_name({key: self.best[label][key] for key in own})
                shown = {best: best if without in self.own else f"{label}, best of {len(names)}"}
                note += f" Of {label}'s settings, the best on these seeds is bold: {best}."
            marker = MARKERS[self.labels.index(label) // len(PALETTE) % len(MARKERS)]
            for dash, (name, entry) in zip(DASHES, shown.items(), strict=False):
                style: Any = {"color": self._colour(label), "marker": marker, "markersize": 3}
                styles[name] = style | {"linestyle": dash, "linewidth": 1.2}
                legend[entry] = Line2D([], [], **styles[name])
        every = list(grouped(table, shared)) if shared else [((), table)]
        if len(panels := _spread(every, MOST_PANELS)) < len(every):
            note += f" Shows {len(panels)} of {len(every)} panels, evenly spaced."

        def line(at: tuple[Any, ...], rows: pd.DataFrame) -> Line:
            name = arm_name(dict(zip(own, at, strict=True)))
            return Line(rows, self._colour(at[0]), styles.get(name))

        titles = [arm_name(dict(zip(shared, at, strict=True))) for at, _ in panels]
        lines = [[line(*group) for group in grouped(rows, own)] for _, rows in panels]
        return Panels(titles, lines, legend, note)

    def _best_settings(self) -> dict[str, dict[str, Any]]:
        """For each learner, its own grid keys' values with the best mean rank over the cases."""
        ranks = grouped(self.final, ["learner", *self.shared])[self.metric].rank(
            ascending=self.metric in LOWER_IS_BETTER, na_option="bottom"
        )
        means = grouped(self.final.assign(rank=ranks), self.own)["rank"].mean().reset_index()
        best = means.sort_values("rank", kind="stable").drop_duplicates("learner")
        return {row["learner"]: row for row in best[self.own].to_dict("records")}

    def _colour(self, label: str) -> str:
        return PALETTE[self.labels.index(label) % len(PALETTE)]


def _columns(rows: pd.DataFrame, *names: str) -> list[np.ndarray]:
    return [rows[name].to_numpy(float) for name in names]


def _spread(items: list[Any], most: int) -> list[Any]:
    """At most this many items, evenly spaced and with both ends."""
    return [
        items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    ]


def _draw_faint(axes: Axes, lines: list[Line], x: str, y: str) -> None:
    if faint := [line for line in lines if line.style is None]:
        paths = [np.stack(_columns(line.rows, x, y), 1) for line in faint]
        colours = [line.colour for line in faint]
        axes.add_collection(LineCollection(paths, colors=colours, linewidths=0.5, alpha=0.3))


def _dotted(style: dict[str, Any]) -> dict[str, Any]:
    """With no line to show its dashes, a setting is told by its marker."""
    dash = DASHES.index(style["linestyle"])
    marker = ("o", "x", "+", "v")[dash] if dash else style["marker"] or "o"
    return style | {"linestyle": "", "marker": marker}


def _as_dots(legend: dict[str, Line2D]) -> dict[str, Line2D]:
    def style(line: Line2D) -> dict[str, Any]:
        return {name: getattr(line, f"get_{name}")() for name in ("color", "marker", "linestyle")}

    return {name: Line2D([], [], markersize=3, **_dotted(style(x))) for name, x in legend.items()}


def _name_rows(axes: Axes, names: list[str], row: float) -> None:
    labels = [wrapped(name, 1.4, 2 if row >= 0.27 else 1) for name in names]
    axes.set_yticks(range(len(names)), labels, linespacing=1)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.hlines(
        np.arange(len(names) - 1) + 0.5, 0, 1, "0.9", lw=0.5, transform=axes.get_yaxis_transform()
    )


def _scale_setting(axes: Axes, values: np.ndarray) -> None:
    positive = values[values > 0]
    if values.min() >= 0 and len(positive) and positive.max() >= 10 * positive.min():
        steps = np.diff(np.unique(values))
        if steps.max() > 3 * steps.min():
            linear = 10 ** math.floor(math.log10(positive.min()))
            axes.set_xscale("log") if values.min() else axes.set_xscale("symlog", linthresh=linear)


def _draw_trials(
    axes: Axes, means: pd.DataFrame, key: str, winner: dict[str, Any], metric: str, colour: str
) -> None:
    def text(value: Any) -> str:  # a table holds a list as text, and the description as a list
        return re.sub(r"[\s'\"()\[\]]", "", format_value(value)).casefold()

    if numeric := means[key].dtype.kind in "if":
        x = means[key].to_numpy(float)
    else:
        x, names = pd.factorize(means[key], use_na_sentinel=False)
        ticks = _spread(list(range(len(names))), 5)
        axes.set_xticks(ticks, [wrapped(str(names[tick]), 2.4 / len(ticks)) for tick in ticks])
        axes.set_xlim(-0.5, len(names) - 0.5)
    score = means["score"]
    axes.plot(x, score, "o", color=colour, markersize=2.5, alpha=0.5, markeredgewidth=0)
    best = score.groupby(x).agg("min" if metric in LOWER_IS_BETTER else "max")
    axes.plot(best.index, best, color=colour, linewidth=1)
    won = np.all([means[name].map(text) == text(value) for name, value in winner.items()], 0)
    axes.plot(x[won], score[won], "*", color="black", markersize=7, clip_on=False)
    if numeric:
        _scale_setting(axes, x)


def _draw_pairs(axes: Axes, pairs: pd.DataFrame) -> tuple[str, str]:
    """Tiles on the task's own grid where it has one, else a table. Gives the axes' names."""
    actions = pairs["action"].max() + 1
    places = pairs.loc[pairs["action"] == 0, ["row", "column"]]
    if (places % 1 == 0).all(axis=None) and not places.duplicated().any():
        width, height, names = 0.9 / actions, 0.9, ("column", "row")
        x, y = pairs["column"] - 0.45 + width * (pairs["action"] + 0.5), pairs["row"]
    else:
        width, height, names = 1, 1, ("action", "state")
        x, y = pairs["action"], pairs["state"]
    corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) * (width / 2, height / 2)
    few = len(pairs) <= 300
    tiles = PolyCollection(
        np.stack([x, y], -1)[:, None] + corners,  # type: ignore[arg-type]
        array=pairs["p_changed"].to_numpy(),
        cmap="Blues",
        clim=(0, 1),
        edgecolors="0.75" if few else "none",
        linewidths=0.3,
        rasterized=len(pairs) > 2000,
    )
    axes.add_collection(tiles)
    differs = pairs["differs"] == 1
    size = 2.5 if len(pairs) <= 100 else 1
    axes.plot(x[differs], y[differs], "o", color=ORANGE, markersize=size)
    axes.autoscale(tight=True)
    axes.invert_yaxis()
    return names
