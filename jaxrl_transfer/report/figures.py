"""The report's figures."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from jaxrl_transfer.report import statistics
from jaxrl_transfer.report.results import Results
from jaxrl_transfer.report.statistics import arm_name, grouped

# Okabe and Ito's palette, which colour-blind readers can tell apart. Past it, markers differ.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
MARKERS = ("", "s", "^", "D")
DASHES = ("-", "--", ":", "-.")
MOST_PANELS = 20
LABELS = {
    "episode": "target episodes",
    "samples": "target samples",
    "regret": "cumulative regret",
    "gap": "optimality gap",
    "gap_percent": "optimality gap, % of optimum",
    "return": "training return",
    "value": "value of recommended policy",
}
STYLE: Any = {
    "text.parse_math": False,  # a label with dollar signs stays text
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "axes.titley": 1.0,  # placing a title by itself measures every tick label again
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "figure.dpi": 150,
    "savefig.dpi": 150,
    "font.size": 9,
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
}


@dataclasses.dataclass
class Chart:
    name: str
    caption: str
    figure: Figure


class Charts:
    """Draws each figure of one sweep. Use it inside `matplotlib.rc_context(STYLE)`."""

    def __init__(self, results: Results) -> None:
        self.results, self.settings = results, results.description["config"]["report"]
        self.keys, self.shared = results.cell_keys, results.shared_keys
        self.labels = list(results.description["config"]["learners"])
        curves = results.curves
        self.curves = curves.assign(gap_percent=100 * curves["gap"] / curves["optimal_value"].abs())
        scored = [name for name in self.settings["metrics"] if self.curves[name].notna().any()]
        self.metrics = scored or ["value"]

    def learning_curves(self) -> Iterator[Chart]:
        for metric in self.metrics:
            figure, note = self._curves(self.curves, self.keys, metric, LABELS[metric])
            caption = f"{LABELS[metric].capitalize()}: mean and 95% band over seeds.{note}"
            yield Chart(f"curves-{metric}", caption, figure)

    def differences(self, paired: pd.DataFrame) -> Chart:
        label = f"{LABELS[self.metrics[0]]} minus baseline's"
        keys = [*self.keys, "versus"] if paired["versus"].nunique() > 1 else self.keys
        figure, note = self._curves(paired, keys, "difference", label)
        for axes in figure.axes:
            axes.axhline(0, color="0.4", linewidth=0.8)
        return Chart("paired", f"Difference from the baseline, paired by seed.{note}", figure)

    def grid_axes(self) -> Iterator[Chart]:
        """The final score against each grid key."""
        metric = self.metrics[0]
        final = statistics.final_rows(self.curves, self.keys)
        means = statistics.mean_interval(final, self.keys, metric).reset_index()
        for number, key in enumerate(self.keys[1:], 1):
            values = means[key].dropna().unique()
            if len(values) < 2:
                continue
            panels = [other for other in self.shared if other != key]
            lines = [other for other in self.keys if other != key and other not in panels]
            figure, note, drawn = self._panels(means, panels, lines)
            numeric = means[key].dtype.kind in "if"
            for axes, arms in drawn:
                for rank, (rows, style) in enumerate(arms):
                    if rows[key].isna().all():  # another learner's key: a level to compare with
                        axes.axhline(rows[metric].iloc[0], **style)
                        continue
                    rows = rows.sort_values(key) if numeric else rows
                    offset = 0.7 * ((rank + 0.5) / len(arms) - 0.5)
                    x = rows[key] if numeric else pd.Index(values).get_indexer(rows[key]) + offset
                    style |= {"marker": style["marker"] or "o"} | (
                        {} if numeric else {"linestyle": ""}
                    )
                    axes.errorbar(x, rows[metric], rows[f"{metric}_high"] - rows[metric], **style)
                if not numeric:
                    axes.set_xticks(range(len(values)), map(str, values), rotation=40, ha="right")
                elif values.min() > 0 and values.max() >= 30 * values.min():
                    _log_scale(axes.xaxis)
                if metric == "regret" and means[metric].max() > 30 * means[metric].median() > 0:
                    axes.set_yscale("symlog")
                    axes.set_ylim(-0.5, 2 * means[metric].max())
                    axes.yaxis.set_major_formatter("{x:g}")
            if not numeric and len(drawn) == 1:
                figure.set_figwidth(min(14, max(6.4, 0.6 * len(values))))
            _finish(figure, key, f"final {LABELS[metric]}")
            caption = f"Final {LABELS[metric]} against {key}, with 95% intervals.{note}"
            yield Chart(f"grid-{number}", caption, figure)

    def shift_map(self) -> Chart:
        cells = list(grouped(self.results.pairs, self.keys))
        figure = _figure(len(cells), height=3.4, lone_width=5)
        for axes, (coordinates, pairs) in zip(figure.axes, cells, strict=True):
            tiles = _draw_pairs(axes, pairs)
            axes.set_title(arm_name(dict(zip(self.keys, coordinates, strict=True))), wrap=True)
        figure.colorbar(tiles, ax=figure.axes, shrink=0.8, label="belief that the pair changed")
        caption = (
            "Pairs that each learner found to have changed, at the end of the first seed's run. "
            "On a grid, each cell has a strip for each action, from action 0 at the left. "
            "A dot marks a pair that really differs from every source."
        )
        return Chart("shift-map", caption, figure)

    def _curves(
        self, table: pd.DataFrame, keys: list[str], metric: str, label: str
    ) -> tuple[Figure, str]:
        x, by = self.settings["x"], [*keys, "episode"]
        means = statistics.mean_interval(table, by, metric)
        means["samples"] = grouped(table, by)["samples"].mean().to_numpy()
        lines = [key for key in keys if key not in self.shared]
        figure, note, drawn = self._panels(means.reset_index(), self.shared, lines)
        for axes, arms in drawn:
            for rows, style in arms:
                lone = {"marker": "o"} if len(rows) == 1 else {"markevery": 0.15}
                axes.plot(rows[x], rows[metric], **(style | lone))
                band = rows[f"{metric}_low"], rows[f"{metric}_high"]
                if metric in ("gap", "gap_percent", "regret"):  # never negative
                    band = band[0].clip(0), band[1]
                axes.fill_between(rows[x], *band, color=style["color"], alpha=0.18, linewidth=0)
            if self.settings["log_x"]:
                _log_scale(axes.xaxis)
            else:
                axes.locator_params(axis="x", nbins=5)
        _finish(figure, LABELS[x], label)
        return figure, note

    def _panels(
        self, table: pd.DataFrame, panel_keys: list[str], line_keys: list[str]
    ) -> tuple[Figure, str, list[tuple[Axes, list[tuple[pd.DataFrame, dict[str, Any]]]]]]:
        """A panel for each value of `panel_keys`, and in it the rows and style of each line."""
        panels = list(grouped(table, panel_keys)) if panel_keys else [((), table)]
        arms = table[line_keys].drop_duplicates()
        styles = {}
        for label, variants in arms.groupby("learner", sort=False):
            index = self.labels.index(label)
            for dash, variant in zip(
                DASHES, _spread(variants.to_dict("records"), len(DASHES)), strict=False
            ):
                styles[arm_name(variant)] = {
                    "label": arm_name(variant),
                    "color": COLOURS[index % len(COLOURS)],
                    "marker": MARKERS[index // len(COLOURS) % len(MARKERS)],
                    "markersize": 4,
                    "linestyle": dash,
                    "linewidth": 1.5,
                }
        shown = _spread(panels, MOST_PANELS)
        note = ""
        if len(shown) < len(panels) or len(styles) < len(arms):
            note = (
                f" Shows {len(shown)} of {len(panels)} panels and {len(styles)} of {len(arms)} "
                "lines, evenly spaced; the tables have every cell."
            )
        figure, drawn = _figure(len(shown)), []
        for axes, (coordinates, rows) in zip(figure.axes, shown, strict=True):
            title = arm_name(dict(zip(panel_keys, coordinates, strict=True)))
            axes.set_title(title.replace(", ", "\n") if len(title) > 36 else title)
            axes.grid(alpha=0.25)
            named = (
                (arm_name(dict(zip(line_keys, arm, strict=True))), line)
                for arm, line in grouped(rows, line_keys)
            )
            drawn.append(
                (axes, [(line, dict(styles[name])) for name, line in named if name in styles])
            )
        return figure, note, drawn


def _spread(items: list[Any], most: int) -> list[Any]:
    """At most this many items, evenly spaced and with both ends."""
    return [
        items[i] for i in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    ]


def _figure(panels: int, height: float = 2.5, lone_width: float = 6.4) -> Figure:
    columns = panels if panels <= 3 else 2 if panels == 4 else 3 if panels <= 9 else 4
    rows = math.ceil(panels / columns)
    size = (lone_width, 4.2) if panels == 1 else (3.2 * columns + 0.4, height * rows + 1)
    figure = Figure(size, layout="constrained")
    for index in range(panels):
        figure.add_subplot(rows, columns, index + 1)
    return figure


def _finish(figure: Figure, x_label: str, y_label: str) -> None:
    figure.supxlabel(x_label, fontsize="medium")
    figure.supylabel(y_label, fontsize="medium")
    # Read from the artists, since `get_legend_handles_labels` drops labels that start with "_".
    artists: list[Any] = [
        artist for axes in figure.axes for artist in (*axes.lines, *axes.containers)
    ]
    entries = {
        label: artist
        for artist in artists
        if (label := str(artist.get_label())) and not label.startswith(("_child", "_nolegend"))
    }
    longest = max(map(len, entries), default=1)
    columns = max(1, min(len(entries), int(figure.get_figwidth() * 14 / (longest + 8))))
    figure.legend(
        entries.values(), entries, loc="outside upper center", ncols=columns, frameon=False
    )


def _log_scale(axis: Any) -> None:
    axis.axes.set_xscale("log")
    axis.set_major_formatter(lambda x, _: f"{x:,.0f}" if 1 <= x < 1e7 else f"{x:g}")
    axis.set_minor_formatter("")


def _draw_pairs(axes: Axes, pairs: pd.DataFrame) -> PolyCollection:
    """Tiles on the task's own grid where it has one, else a state by action table."""
    actions = pairs["action"].max() + 1
    places = pairs.loc[pairs["action"] == 0, ["row", "column"]]
    if (places % 1 == 0).all(axis=None) and not places.duplicated().any():
        width, height = 0.9 / actions, 0.9
        x, y = pairs["column"] - 0.45 + width * (pairs["action"] + 0.5), pairs["row"]
        axes.set(xlabel="column", ylabel="row", aspect="equal")
    else:
        width, height, x, y = 1, 1, pairs["action"], pairs["state"]
        axes.set(xlabel="action", ylabel="state")
    corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) * (width / 2, height / 2)
    few = len(pairs) <= 600
    tiles = PolyCollection(
        list(np.stack([x, y], -1)[:, None] + corners),
        array=pairs["p_changed"].to_numpy(),
        cmap="Blues",
        clim=(0, 1),
        edgecolors="0.75" if few else "none",
        linewidths=0.4,
        rasterized=not few,
    )
    axes.add_collection(tiles)
    differs = pairs["differs"] == 1
    axes.plot(
        x[differs], y[differs], "o", color=COLOURS[4], markersize=3.5 if len(pairs) <= 200 else 1.5
    )
    axes.autoscale(tight=True)
    axes.invert_yaxis()
    axes.locator_params(integer=True)
    return tiles
