"""The pictures on the pages of `shift`, `fit` and `evaluate`: PNG files, each with its caption."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jaxrl_transfer.core.numbers import number
from jaxrl_transfer.offline.decide.fitting import Fit
from jaxrl_transfer.offline.decide.worth import Worth
from jaxrl_transfer.offline.present.wording import in_own_terms, table_in_own_terms
from jaxrl_transfer.report import style
from jaxrl_transfer.report.style import BLUE, GREY, RED

Picture = tuple[bytes, str]
COLOURS = {
    "same": style.SKY,
    "unsure": style.YELLOW,
    "changed": RED,
    "unsure: missing from a log": style.PALE,
}
STATES_DRAWN, ACTIONS_DRAWN, LONGEST_NAME = 40, 25, 24


SOURCES_DRAWN, MOST_BARS = 6, 15


def of_shift(table: pd.DataFrame) -> list[Picture]:
    """One for each of the first few sources."""
    table = table_in_own_terms(table, table.attrs["is_of_costs"])
    if "state" in table:
        draw, caption = (
            shift_figure,
            "Each pair's verdict, its outcomes' distance, and what it pays.",
        )
    else:
        draw, caption = _effects_figure, "How each action's effects moved, with 95% intervals."
    if "source" not in table:
        return [(style.png_bytes(draw(table)), caption)]
    parts = list(table.groupby("source", sort=False))[:SOURCES_DRAWN]
    return [(style.png_bytes(draw(part)), f"Since {name}. {caption}") for name, part in parts]


def of_fit(found: Fit, compared_with: str) -> list[Picture]:
    pictures = of_worth(found, compared_with)
    if "state" in found.changes and found.changes["gain"].any():
        caption = "The changes that matter most: each one's part of the gain, in the fitted model."
        pictures.append((style.png_bytes(_changes_figure(found.changes)), caption))
    return pictures


def of_worth(found: Worth, compared_with: str) -> list[Picture]:
    with style.applied():
        figure = Figure((10, 2.3), layout="constrained")
        gain, values, support = figure.subplots(1, 3, width_ratios=[3, 4, 3])
        gain.axvline(0, color="black", linewidth=0.8)
        _draw_estimates(
            gain, {"": (found.gain, found.gain_interval, BLUE if found.shows_gain else GREY)}
        )
        gain.set_title(f"{'Saving' if found.is_of_costs else 'Gain'} over {_label(compared_with)}")
        estimates = {
            _label(compared_with): (
                *in_own_terms(found, found.baseline, found.baseline_interval),
                GREY,
            )
        }
        if found.value is not None and found.interval is not None:
            estimates = {
                "this policy": (*in_own_terms(found, found.value, found.interval), BLUE)
            } | estimates
        _draw_estimates(values, estimates)
        values.set_title("Cost" if found.is_of_costs else "Value")
        shares = [1 - found.source_only - found.no_data, found.source_only, found.no_data]
        names = ["the target's rows", "sources alone", "no data"]
        bars = support.barh(names, shares, 0.6, color=[BLUE, GREY, RED])
        support.bar_label(bars, [f"{max(share, 0):.0%}" for share in shares], padding=3)
        support.set(title="The policy's steps rest on", xlim=(0, 1.2), xticks=[], ylim=(2.6, -0.6))
        support.spines["bottom"].set_visible(False)
    return [(style.png_bytes(figure), "Dots are estimates, and lines are their 95% intervals.")]


def _draw_estimates(axes: Axes, estimates: dict[str, Any]) -> None:
    for row, (value, interval, colour) in enumerate(estimates.values()):
        axes.plot(interval, [row, row], color=colour, linewidth=2.5, solid_capstyle="round")
        axes.plot(value, row, "o", color=colour, markersize=8)
        axes.annotate(number(value), (value, row), (0, 8), textcoords="offset points", ha="center")
    axes.set_yticks(range(len(estimates)), list(estimates))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=5)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.set(xmargin=0.12, ylim=(len(estimates) - 0.4, -0.6))


def _changes_figure(changes: pd.DataFrame) -> Figure:
    size = changes["gain"].abs()
    shown = changes.loc[size[size > size.max() / 1000].nlargest(MOST_BARS).index.sort_values()]
    labels = [
        f"in {_label(x.state)}: {_label(x.now)} → {_label(x.action)}" for x in shown.itertuples()
    ]
    if "first_step" in shown and changes["last_step"].any():
        spans = zip(labels, shown["first_step"], shown["last_step"], strict=True)
        labels = [f"{x} (step{f' {a}' if a == b else f's {a} to {b}'})" for x, a, b in spans]
    with style.applied():
        figure = Figure((10, 0.9 + 0.25 * len(shown)), layout="constrained")
        axes = figure.subplots()
        axes.barh(
            range(len(shown)), shown["gain"], 0.7, color=np.where(shown["gain"] < 0, GREY, BLUE)
        )
        axes.set_yticks(range(len(shown)), labels)
        axes.set(xlabel="part of the gain", ylim=(len(shown) - 0.4, -0.6))
    return figure


def _effects_figure(table: pd.DataFrame) -> Figure:
    largest = table.groupby("quantity", sort=False)["distance"].max()
    quantities = largest.index[largest.rank(method="first", ascending=False) <= 8]
    columns, actions = min(len(quantities), 4), min(table["action"].nunique(), ACTIONS_DRAWN)
    rows = -(-len(quantities) // columns)
    with style.applied():
        figure = Figure((10, 0.4 + rows * (0.9 + 0.45 * actions)), layout="constrained")
        for place, quantity in enumerate(quantities):
            axes = figure.add_subplot(rows, columns, place + 1, title=_label(quantity))
            axes.axvline(0, color="black", linewidth=0.8)
            estimates = {
                f"action {_label(x.action)}": (x.shift, (x.low, x.high), COLOURS[x.verdict])
                for x in table[table["quantity"] == quantity].head(actions).itertuples()
            }
            _draw_estimates(axes, estimates)
            axes.locator_params(axis="x", nbins=3)
        keys = [Patch(color=colour, label=name) for name, colour in list(COLOURS.items())[:3]]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def shift_figure(table: pd.DataFrame) -> Figure:
    """Each pair's verdict, its distance against the rows that it rests on, and its rewards."""
    table = table.assign(rows=table[["source_count", "target_count"]].min(axis=1))
    table["kind"] = np.where(table["rows"] > 0, pd.Index(COLOURS).get_indexer(table["verdict"]), 3)
    height = 4.6 + 0.12 * min(table["state"].nunique(), STATES_DRAWN)
    with style.applied():
        figure = Figure((10, height), layout="constrained")
        axes = figure.subplot_mosaic([["verdicts", "outcomes"], ["verdicts", "rewards"]])
        _draw_verdicts(axes["verdicts"], table)
        _draw_evidence(axes["outcomes"], axes["rewards"], table)
        totals = np.bincount(table["kind"], minlength=len(COLOURS))
        keys = [
            Patch(color=colour, label=f"{name} ({total:,})")
            for (name, colour), total in zip(COLOURS.items(), totals, strict=True)
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _draw_verdicts(axes: Axes, table: pd.DataFrame) -> None:
    interest = table["p_changed"].where(table["rows"] > 0, -1)

    def shown(column: str, most: int) -> pd.Index:
        highest = interest.groupby(table[column], sort=False).max()
        return highest.index[highest.rank(method="first", ascending=False) <= most]

    states, actions = shown("state", STATES_DRAWN), shown("action", ACTIONS_DRAWN)
    part = table[table["state"].isin(states) & table["action"].isin(actions)]
    kinds = part.pivot(index="state", columns="action", values="kind").loc[states, actions]
    palette = ListedColormap(list(COLOURS.values()))
    axes.pcolormesh(kinds.to_numpy(), cmap=palette, vmin=-0.5, vmax=3.5, edgecolors="white")
    axes.set_yticks(np.arange(len(states)) + 0.5, map(_label, states))
    axes.set_xticks(np.arange(len(actions)) + 0.5, map(_label, actions), rotation=40, ha="right")
    axes.invert_yaxis()
    title = "Verdict for each pair" if len(part) == len(table) else "Likeliest to have changed"
    axes.set(title=title, xlabel="action", ylabel="state")


def _draw_evidence(axes: Axes, rewards: Axes, table: pd.DataFrame) -> None:
    points = table[table["rows"] > 0].sort_values("kind")
    colours = np.array(list(COLOURS.values()))[points["kind"]]
    axes.scatter(points["rows"], points["distance"], 22, colours, edgecolors="0.3", linewidths=0.3)
    axes.set(xlim=(0.8, 1.3 * max(table["rows"].max(), 10)), xscale="log", ylim=(-0.03, 1.03))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter("")
    axes.set(
        title="Outcomes",
        xlabel="rows in the log that has fewer",
        ylabel="distance",
    )
    paid = "cost" if "source_cost" in table else "reward"
    old, new = points[f"source_{paid}"], points[f"target_{paid}"]
    rewards.scatter(old, new, 22, colours, edgecolors="0.3", linewidths=0.3)
    if len(points):
        rewards.axline((old.mean(), old.mean()), slope=1, color=GREY, linewidth=0.8, zorder=0)
    rewards.set(title=f"Mean {paid}s (equal on the line)", xlabel="source", ylabel="target")


def _label(name: object) -> str:
    text = str(name)
    return text if len(text) <= LONGEST_NAME else f"{text[: LONGEST_NAME - 1]}…"
