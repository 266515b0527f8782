"""Dates in any one usual form, as the order that they put rows in."""

import contextlib
import datetime
import itertools
import warnings

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from jaxrl_transfer.logs.spreadsheet.cells import SAMPLE, Cells

_ORDERS = "dmY mdY dmy mdy Ymd dbY dby dBY mY Ym bY BY by"
_DAYS = [
    mark.join(f"%{part}" for part in order)
    for order, mark in itertools.product(_ORDERS.split(), "/.- ")
    if not (mark == "." and order.startswith("md"))  # 1.2.2024 is day first
] + ["%b %d, %Y", "%B %d, %Y"]
_TIMES = "", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"


def date_ranks(cells: Cells) -> list[np.ndarray]:
    """[N] the rank of each row's date, under each reading that fits them all. 01/02 has two."""
    months = cells.is_text and cells.holding(cells.values[:SAMPLE]).matches(_MONTH).all()
    if cells.holds_numbers() and not months:
        return [pd.factorize(cells.numbers(), sort=True)[0]]
    codes, values = cells.distinct()
    if not cells.is_text:
        return [np.asarray(pc.rank(values)).astype(np.int64)[codes] - 1]
    text = pd.Series(np.asarray(values)).str.removesuffix(" UTC")
    readings = [
        pd.to_datetime(text + "-1" * ("%V" in form), format=form, errors="coerce", utc=True)
        for form in _forms(text[0])
    ]
    if not (fitting := [times for times in readings if times.notna().all()]):
        wrong = min((times.isna().to_numpy() for times in readings), key=np.sum)
        cells.refuse(
            wrong[codes],
            "is not a date like the others. Write dates as 2024-12-31 or, if this column does not "
            "order the rows, pass --column date=",
        )
    return [pd.factorize(times, sort=True)[0][codes] for times in fitting]


def _forms(example: str) -> list[str]:
    forms = []
    for day, time in itertools.product(_DAYS, _TIMES):
        with contextlib.suppress(ValueError):
            datetime.datetime.strptime(example, day + time)
            forms.append(day + time)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the day is not where it was expected
        guesses = {guess_datetime_format(example, dayfirst=first) for first in (False, True)}
    if example[:4].isdigit() and example[4:5] == "-":
        return ["ISO8601", "%G-W%V-%u", *forms]
    return forms or sorted(filter(None, guesses)) or ["ISO8601"]


_MONTH = r"^\s*(0?[1-9]|1[0-2])\.(19|20)\d\d\s*$"
