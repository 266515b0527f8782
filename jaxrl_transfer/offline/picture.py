"""The picture that goes with a `shift` table."""

import io
import warnings

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxrl_transfer.report.figures import STYLE

COLOURS = {
    "same": "#56B4E9",
    "unsure": "#F0E442",
    "changed": "#D55E00",
    "unsure: missing from a log": "#E5E5E5",
}
MOST_STATES, MOST_ACTIONS, LONGEST_NAME = 40, 25, 24


def shift_figure(table: pd.DataFrame) -> Figure:
    """Each pair's verdict, beside its distance against the rows that it rests on."""
    table = table.assign(rows=table[["source_count", "target_count"]].min(axis=1))
    table["kind"] = np.where(table["rows"] > 0, pd.Index(COLOURS).get_indexer(table["verdict"]), 3)
    height = 3.2 + 0.16 * min(table["state"].nunique(), MOST_STATES)
    with matplotlib.rc_context(STYLE):
        figure = Figure((10, height), layout="constrained")
        left, right = figure.subplots(1, 2)
        _draw_verdicts(left, table)
        _draw_evidence(right, table)
        totals = np.bincount(table["kind"], minlength=len(COLOURS))
        keys = [
            Patch(color=colour, label=f"{name} ({total:,})")
            for (name, colour), total in zip(COLOURS.items(), totals, strict=True)
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def png_bytes(figure: Figure) -> bytes:
    file = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the table has the name in full
        figure.savefig(file, format="png", dpi=150)
    return file.getvalue()


def _draw_verdicts(axes: Axes, table: pd.DataFrame) -> None:
    interest = table["p_changed"].where(table["rows"] > 0, -1)

    def shown(column: str, most: int) -> pd.Index:
        highest = interest.groupby(table[column], sort=False).max()
        return highest.index[highest.rank(method="first", ascending=False) <= most]

    states, actions = shown("state", MOST_STATES), shown("action", MOST_ACTIONS)
    part = table[table["state"].isin(states) & table["action"].isin(actions)]
    kinds = part.pivot(index="state", columns="action", values="kind").loc[states, actions]
    palette = ListedColormap(list(COLOURS.values()))
    axes.pcolormesh(kinds.to_numpy(), cmap=palette, vmin=-0.5, vmax=3.5, edgecolors="white")
    axes.set_yticks(np.arange(len(states)) + 0.5, map(_label, states))
    axes.set_xticks(np.arange(len(actions)) + 0.5, map(_label, actions), rotation=40, ha="right")
    axes.invert_yaxis()
    title = "Verdict for each pair" if len(part) == len(table) else "Likeliest to have changed"
    axes.set(title=title, xlabel="action", ylabel="state")


def _draw_evidence(axes: Axes, table: pd.DataFrame) -> None:
    points = table[table["rows"] > 0].sort_values("kind")
    colours = np.array(list(COLOURS.values()))[points["kind"]]
    axes.scatter(points["rows"], points["distance"], 22, colours, edgecolors="0.3", linewidths=0.3)
    axes.set(xlim=(0.8, 1.3 * max(table["rows"].max(), 10)), xscale="log", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter("")
    axes.set(
        title="Evidence (a pair may also change in its reward)",
        xlabel="rows in the log that has fewer",
        ylabel="distance between next states",
    )


def _label(name: object) -> str:
    text = str(name)
    return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME - 1]}…"
