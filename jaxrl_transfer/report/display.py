"""Tables as text, for the page and the terminal."""

import math
from typing import Any

import pandas as pd

from jaxrl_transfer.report.statistics import format_value, short_key


def readable(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Every cell as text, with an interval's three columns as one "mean ± half width"."""
    text = {}
    for name in table.dropna(axis=1, how="all"):
        if name in keys:
            cells = [format_value(value) if pd.notna(value) else "" for value in table[name]]
            repeated = sum(short_key(key) == short_key(name) for key in keys) > 1
            text[name if repeated else short_key(name)] = cells
        elif f"{name}_high" in table:
            halves = table[f"{name}_high"] - table[name]
            text[name] = [
                _number(mean) + (f" ± {_number(half, 2)}" if pd.notna(half) else "")
                for mean, half in zip(table[name], halves, strict=True)
            ]
        elif not name.endswith(("_low", "_high")):
            text[name.replace("_", " ")] = [_number(value) for value in table[name]]
    return pd.DataFrame(text)


def _number(value: Any, digits: int = 4) -> str:
    if isinstance(value, str) or pd.isna(value):
        return value if isinstance(value, str) else ""
    if math.isinf(value):
        return "∞"
    return f"{value:,.0f}" if abs(value) >= 10 ** (digits - 1) else f"{round(value, 5):.{digits}g}"
