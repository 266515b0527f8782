"""Panels on figures that are one column of a paper wide, at the size that they are printed."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axis import Axis
from matplotlib.figure import Figure

COLUMN_WIDTH, TALLEST = 3.3, 7.0
"""In inches, as are all lengths here. Panels beyond this height go on a further figure."""
LETTER_WIDTH, LINE_HEIGHT = 0.06, 0.14
_THOUSANDS = ticker.EngFormatter(sep="")


class Sheets:
    """Draw on `axes`, then call `finish`. Use it inside `style.applied()`.

    Args:
        titles: One for each panel.
        height: Of each panel, which then has a row to itself.
    """

    def __init__(self, titles: Sequence[str], height: float | None = None) -> None:
        count = len(titles)
        self.columns = 2 if count > 3 and height is None else 1
        self.height = height or (1.9 if count == 1 else 1.15 if count <= 3 else 0.9)
        rows, most = math.ceil(count / self.columns), max(1, int(TALLEST / (self.height + 0.4)))
        each = self.columns * math.ceil(rows / math.ceil(rows / most))
        side: Any = {"x": 1, "ha": "right"} if height else {}  # a title may run over rows' names
        self.figures = []
        for start in range(0, count, each):
            self.figures.append(figure := Figure(layout="constrained"))
            part = titles[start : start + each]
            grid = figure.add_gridspec(math.ceil(len(part) / self.columns), self.columns)
            for place, title in enumerate(part):
                text = wrapped(title, 2.8 / self.columns)
                figure.add_subplot(grid[place]).set_title(text, linespacing=1, **side)
        self.axes = [axes for figure in self.figures for axes in figure.axes]

    def finish(self, x_label: str, y_label: str, legend: dict[str, Any]) -> list[Figure]:
        """`legend` has an artist for each label."""
        for axes in self.axes:
            _set_ticks(axes.xaxis)
            _set_ticks(axes.yaxis)
        for figure in self.figures:
            rows = math.ceil(len(figure.axes) / self.columns)
            lines = rows * max(axes.title.get_text().count("\n") + 1 for axes in figure.axes)
            lines += _add_legend(figure, legend) + 1
            figure.set_size_inches(COLUMN_WIDTH, rows * (self.height + 0.3) + lines * LINE_HEIGHT)
            alone = figure.axes[0] if len(figure.axes) == 1 else None
            if x_label:
                (alone.set_xlabel if alone else figure.supxlabel)(wrapped(x_label, 2.6))
            if y_label:
                y_text = wrapped(y_label, rows * self.height + 0.2)
                (alone.set_ylabel if alone else figure.supylabel)(y_text, ma="center")
        return self.figures


def wrapped(text: str, width: float, most_lines: int = 3) -> str:
    """On as few lines as fit. If it is still too long, its middle is left out."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    lines = textwrap.wrap(text, length := int(width / LETTER_WIDTH))
    if len(lines) > most_lines:
        head = (length - 1) // 2 * (most_lines == 1)
        lines = [*lines[: most_lines - 1], text[:head] + "…" + text[head - length + 1 :]]
    return "\n".join(lines)


def _add_legend(figure: Figure, legend: dict[str, Any]) -> int:
    """Gives its height in lines."""
    if not legend:
        return 0
    labels = [wrapped(label, COLUMN_WIDTH - 0.6, 2) for label in legend]
    widths = [0.35 + LETTER_WIDTH * len(label) for label in labels]
    columns = len(labels) if sum(widths) < COLUMN_WIDTH else max(1, int(COLUMN_WIDTH / max(widths)))
    figure.legend(legend.values(), labels, loc="outside upper center", ncols=columns, borderpad=0)
    return math.ceil(len("\n".join(labels).splitlines()) / columns)


def _set_ticks(axis: Axis) -> None:
    """Round numbers with short labels, unless the axis has names."""
    axis.set_minor_locator(ticker.NullLocator())
    if isinstance(axis.get_major_locator(), ticker.FixedLocator):
        return
    low, high = sorted(axis.get_view_interval())
    if axis.get_scale() == "linear":
        integer = high - low >= 2
        axis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=integer))
    elif axis.get_scale() == "log" and high < 30 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(
        lambda x, _: _THOUSANDS(x) if abs(x) >= 1000 else _THOUSANDS.fix_minus(f"{x:z.8g}")
    )
