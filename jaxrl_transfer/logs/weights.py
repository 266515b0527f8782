"""How many visits each row of a log stands for."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.table import LogTable, unless_meant

MOST_VISITS = 2**31 - 1
KNOWN_VISITS = 1_000_000
"""A pair in a table of probabilities counts as this many visits, which leaves it in no doubt."""
ROUNDING = 0.011
"""Probabilities may miss 1 by this much, as three thirds typed as 0.33 do."""


def take_weights(
    table: LogTable, pair: Callable[[], np.ndarray], step: np.ndarray | None
) -> tuple[np.ndarray, str]:
    """[N] visits, and how the column was read. `pair` gives each row's code of state and action.

    Whole numbers are counts. Other weights only say which rows matter more, so they are scaled to
    the number of equal rows that would be as precise (Kish's effective sample size).
    """
    role = "weight" if table.has("weight") else "probability"
    table.refuse_grouped(role)
    weight, origin = table.take_numbers(role), table.origin
    if (negative := weight < 0).any():
        reason = f"{weight[negative.argmax()]:g} is negative. {unless_meant(role)}"
        raise origin.error(negative.argmax(), role, reason)
    if not weight.any():
        raise origin.error(0, role, "it is 0 in every row")
    if role == "weight" and (weight == weight.round()).all():
        if weight.sum() > MOST_VISITS:
            raise UserError(
                f"{origin.name} counts {weight.sum():,.0f} visits; the limit is {MOST_VISITS:,}."
            )
        return weight, "each row's count"
    group = pd.factorize(pair() if step is None else pair() << 31 | step)[0]
    totals = np.bincount(group, weight)
    if not (off := np.abs(totals - 1) > ROUNDING).any():
        visits = min(KNOWN_VISITS, MOST_VISITS // 2 // len(totals))
        return weight / totals[group] * visits, "a table of probabilities"
    if role == "weight":
        return weight * (weight.sum() / (weight**2).sum()), "each row's weight"
    row = off[group].argmax()
    raise origin.error(
        row,
        role,
        f"the probabilities of this state and action add up to {totals[group[row]]:.4g}, not 1. If "
        "it is the chance that the action was chosen, pass --column probability= to leave it out",
    )
