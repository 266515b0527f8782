"""Tables as CSV that a spreadsheet opens safely."""

import re

import pandas as pd

# A spreadsheet runs a cell that starts like this, unless it is just a number.
_FORMULA = re.compile(r"(?![-+]?\d+\.?\d*([eE][-+]?\d+)?$)(\s*[=+\-@]|[\t\r])")


def csv_bytes(table: pd.DataFrame) -> bytes:
    """UTF-8 CSV in which text that looks like a formula, such as =1+1, gets a leading quote."""
    safe = table.rename(columns=_as_text)
    for name in safe.select_dtypes(exclude=["number", "bool"]):
        safe[name] = safe[name].astype(object).map(_as_text)
    text = safe.to_csv(index=False, lineterminator="\n")
    return text.encode("ascii" if text.isascii() else "utf-8-sig")  # Excel needs the mark


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
