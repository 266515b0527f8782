"""Tables as text, for the page, the terminal and LaTeX."""

import math
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.report.scores import ROUNDING
from jaxrl_transfer.report.statistics import format_value, short_key

_HEADINGS = {"iqm": "IQM", "improvement": "P(improvement)"}


def readable(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Every cell as text. An interval's three columns become one: "mean ± half width" if all its
    intervals are symmetric, else "mean [low, high]".
    """
    text = {}
    for name in table.dropna(axis=1, how="all"):
        heading = _HEADINGS.get(name, name.replace("_", " "))
        if name in keys:
            cells = [format_value(value) if pd.notna(value) else "" for value in table[name]]
            repeated = sum(short_key(key) == short_key(name) for key in keys) > 1
            text[name if repeated else short_key(name)] = cells
        elif f"{name}_high" in table:
            text[heading] = _intervals(table, name)
        elif not name.endswith(("_low", "_high")):
            text[heading] = [_number(value) for value in table[name]]
    return pd.DataFrame(text)


def _intervals(table: pd.DataFrame, name: str) -> list[str]:
    ends = table[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
    noise = ROUNDING * np.abs(table["optimal_value"].to_numpy()) if "optimal_value" in table else 0
    mean, low, high = np.where(np.abs(ends.T) <= noise, 0, ends.T)
    half = np.where(high - low <= 2 * noise, 0, (high - low) / 2)
    lopsided = ((half > 0) & (np.abs((high + low) / 2 - mean) > 0.01 * half)).any()

    def cell(mean: float, low: float, high: float, half: float) -> str:
        if not half > 0:
            return _number(mean) + ("" if lopsided or math.isnan(half) else " ± 0")
        places = 1 - math.floor(math.log10(half))  # to the half width's second digit
        if lopsided:
            return "{} [{}, {}]".format(*(_rounded(x, places) for x in (mean, low, high)))
        return f"{_rounded(mean, places)} ± {_rounded(half, places)}"

    return [cell(*row) for row in zip(mean, low, high, half, strict=True)]


def _rounded(value: float, places: int) -> str:
    return f"{value:z,.{max(places, 0)}f}" if places <= 6 else f"{value:z.4g}"


def _number(value: Any) -> str:
    if isinstance(value, str) or pd.isna(value):
        return value if isinstance(value, str) else ""
    if math.isinf(value):
        return "∞"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"
