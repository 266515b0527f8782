"""Tables as text, for the page, the terminal and LaTeX."""

import numpy as np
import pandas as pd

from jaxrl_transfer.core import numbers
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
            text[heading] = [x if isinstance(x, str) else numbers.number(x) for x in table[name]]
    return pd.DataFrame(text)


def _intervals(table: pd.DataFrame, name: str) -> list[str]:
    ends = table[[name, f"{name}_low", f"{name}_high"]].to_numpy(float)
    scales = table.get("optimal_value", np.zeros(len(table)))
    rows = [numbers.denoised(*row, scale=scale) for row, scale in zip(ends, scales, strict=True)]
    lopsided = any(abs(high + low - 2 * mean) > 0.01 * (high - low) for mean, low, high in rows)
    return [(numbers.bracketed if lopsided else numbers.plus_minus)(*row) for row in rows]
