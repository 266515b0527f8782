"""Panels on figures that are one column of a paper wide, at the size that they are printed.

Margins come from the widths of the text, since Matplotlib's layout engines draw every tick again.
"""

import functools
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

WIDTH, TALLEST = 3.3, 7.0
"""In inches, as are all lengths here. Panels beyond this height go on a further figure."""
POINTS = 8
LINE = 1.25 * POINTS / 72
STYLE: Any = {
    "text.parse_math": False,  # a label with dollar signs stays text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.titley": 1.0,  # placing a title by itself measures every tick label again
    "axes.titlepad": 3,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "savefig.bbox": None,
    "savefig.dpi": 220,
    **dict.fromkeys(("font.size", "axes.titlesize", "legend.fontsize"), POINTS),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize"), POINTS),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2),
    **dict.fromkeys(("xtick.major.pad", "ytick.major.pad"), 2),
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
}
_TICK, _EDGE = 4 / 72, 0.04


class Sheets:
    """Draw on `axes`, then call `finish`. Use it inside `matplotlib.rc_context(STYLE)`.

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
        self.figures = [Figure() for _ in range(0, count, each)]
        self.axes = [self.figures[i // each].add_axes((0, 0, 1, 1)) for i in range(count)]
        self.titles = dict(zip(self.axes, titles, strict=True))

    def finish(self, x_label: str, y_label: str, legend: dict[str, Any]) -> list[Figure]:
        """`legend` has an artist for each label."""
        for figure in self.figures:
            self._arrange(figure, x_label, y_label, legend)
        return self.figures

    def _arrange(self, figure: Figure, x_label: str, y_label: str, legend: dict[str, Any]) -> None:
        panels, rows = figure.axes, math.ceil(len(figure.axes) / self.columns)
        y_label, x_label = wrapped(y_label, rows * self.height + 0.3), wrapped(x_label, WIDTH - 0.6)
        left, bottom = _EDGE + _height(y_label), _EDGE + _height(x_label)
        slot = (WIDTH - left) / self.columns
        indent = _TICK + _EDGE + max(_set_ticks(axes.yaxis, self.height) for axes in panels)
        overhang = max(_set_ticks(axes.xaxis, slot - indent - 0.1) for axes in panels) / 2
        width = slot - indent - max(min(overhang, 0.25), _EDGE)
        titles = [wrapped(self.titles[axes], min(width + 0.2, slot)) for axes in panels]
        below = _TICK + max([LINE, *(_height(x) for axes in panels for x in _labels(axes.xaxis))])
        above = max(map(_height, titles)) + 0.08
        pitch = below + self.height + above
        total = bottom + rows * pitch + _add_legend(figure, legend)
        figure.set_size_inches(WIDTH, total)
        for index, (axes, title) in enumerate(zip(panels, titles, strict=True)):
            row, column = divmod(index, self.columns)
            x, y = left + column * slot + indent, bottom + (rows - 1 - row) * pitch + below
            axes.set_position((x / WIDTH, y / total, width / WIDTH, self.height / total))
            axes.set_title(title)
            for axis in (axes.xaxis, axes.yaxis):  # or each measures its ticks to place no label
                axis.set_label_coords(0, 0)
        middle = (left + indent + WIDTH - 0.1) / 2 if self.columns == 1 else (left + WIDTH) / 2
        middle = min(middle, WIDTH - _EDGE - text_width(x_label) / 2)
        figure.text(middle / WIDTH, _EDGE / total, x_label, ha="center", va="bottom")
        middle = bottom + (rows * pitch + below - above) / 2
        figure.text(
            _EDGE / WIDTH, middle / total, y_label, rotation=90, ha="left", va="center", ma="center"
        )


def wrapped(text: str, width: float, most_lines: int = 3) -> str:
    """On as few lines as fit. If it is still too long, its middle is left out."""
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if text_width(text[:400]) <= width:
        return text
    for length in range(min(len(text), int(width * 22)), 3, -1):
        lines = textwrap.wrap(text, length)
        if len(lines) > most_lines:
            head = (length - 1) // 2 * (most_lines == 1)
            lines = [*lines[: most_lines - 1], text[:head] + "…" + text[head - length + 1 :]]
        if text_width("\n".join(lines)) <= width:
            break
    return "\n".join(lines)


def text_width(text: str) -> float:
    return max(sum(map(_character_width, line)) for line in text.split("\n"))


@functools.cache
def _character_width(character: str) -> float:
    def measured(text: str) -> float:
        return text_to_path.get_text_width_height_descent(text, FontProperties(size=POINTS), False)[
            0
        ]

    return (measured(f"|{character}|") - measured("||")) / 72


def _height(text: str) -> float:
    return LINE * len(text.splitlines())


def _add_legend(figure: Figure, legend: dict[str, Any]) -> float:
    """Its height."""
    if not legend:
        return 0
    key = 3.1 * POINTS / 72  # a handle, with the space on each side
    labels = [wrapped(label, WIDTH - key - 0.1, 2) for label in legend]
    for columns in range(min(len(labels), 5), 0, -1):
        stacks = np.array_split(np.array(labels, object), columns)
        if sum(key + max(map(text_width, stack)) for stack in stacks) <= WIDTH:
            break
    drawn = figure.legend(
        legend.values(),
        ["-"] * len(labels),  # a label that starts with "_" would be dropped
        loc="upper center",
        ncols=columns,
        frameon=False,
        handlelength=1.8,
        handletextpad=0.4,
        columnspacing=0.9,
        labelspacing=0.2,
        borderpad=0,
        borderaxespad=0.3,
    )
    for text, label in zip(drawn.get_texts(), labels, strict=True):
        text.set_text(label)
    return _EDGE + 1.04 * max(sum(map(_height, stack)) for stack in stacks)


def _set_ticks(axis: Axis, length: float) -> float:
    """As many as fit along an axis of this length, unless it has its own. Gives their width."""
    axis.set_minor_locator(ticker.NullLocator())
    if not isinstance(axis.get_major_locator(), ticker.FixedLocator):
        for most in range(6, 1, -1):
            ticks = _round_numbers(axis, most)
            labels = _tick_labels(ticks)
            room = max(map(text_width, labels), default=0) if isinstance(axis, XAxis) else LINE
            if len(ticks) * (room + 0.12) <= length:
                break
        axis.set_major_locator(ticker.FixedLocator(ticks.tolist()))
        axis.set_major_formatter(ticker.FixedFormatter(labels))
    return max(map(text_width, _labels(axis)), default=0)


def _labels(axis: Axis) -> list[str]:
    return axis.get_major_formatter().format_ticks(axis.get_majorticklocs().tolist())


def _round_numbers(axis: Axis, most: int) -> np.ndarray:
    low, high = sorted(axis.get_view_interval())
    ticks = np.array([])
    if axis.get_scale() != "linear":
        least = getattr(axis.get_transform(), "linthresh", low)
        decades = 10.0 ** np.arange(math.floor(math.log10(least)), math.log10(high) + 1)
        ticks = decades if high >= 30 * least else np.outer(decades, [1, 2, 5]).ravel()
        ticks = np.append([0.0] * (axis.get_scale() == "symlog"), ticks)
        ticks = ticks[(ticks >= low) & (ticks <= high)]
        ticks = ticks[:: max(1, math.ceil(len(ticks) / most))]
    if len(ticks) < 2:
        locator = ticker.MaxNLocator(most, steps=[1, 2, 5, 10], integer=high - low >= 2)
        ticks = np.asarray(locator.tick_values(low, high))
    return ticks[(ticks >= low) & (ticks <= high)]


def _tick_labels(ticks: np.ndarray) -> list[str]:
    def label(tick: float) -> str:
        for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
            if abs(tick) >= unit and not (ticks[np.abs(ticks) >= unit] % (unit / 10)).any():
                return f"{tick / unit:.8g}{suffix}"
        return f"{tick:z.8g}".replace("e-0", "e-")

    return [label(tick).replace("-", "\N{MINUS SIGN}") for tick in ticks]
