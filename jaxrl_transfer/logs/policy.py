"""A policy as a user keeps it: a table of states and actions."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.columns import Columns, Expected, checked_columns
from jaxrl_transfer.logs.episodes import take_order
from jaxrl_transfer.logs.formats import read_table
from jaxrl_transfer.logs.table import LogTable, Origin
from jaxrl_transfer.logs.weights import ROUNDING


class PolicyTable(NamedTuple):
    """N checked rows. The probabilities of each state and step add up to 1."""

    origin: Origin
    state: pd.Categorical
    action: pd.Categorical
    step: np.ndarray | None
    probability: np.ndarray


def read_policy(policy: Any, horizon: int | None, columns: Columns | None = None) -> PolicyTable:
    """From any form that a log may take. With no horizon, it cannot depend on the step."""
    table = read_table(policy, Expected(checked_columns(columns), is_policy=True))
    origin, state, action = table.origin, _take(table, "state"), _take(table, "action")
    step = take_order(table)[0]
    if step is None and table.has("step"):
        raise origin.error(0, "step", "a policy's steps are whole numbers, from 0")
    if step is not None and horizon is None:
        if (other := step != step[0]).any():
            reason = "with a discount, a policy cannot depend on the step"
            raise origin.error(other.argmax(), "step", reason)
        step = None
    if step is not None:
        step = step - (step.min() == 1 and step.max() == horizon)
        if (late := step >= horizon).any():
            raise origin.error(late.argmax(), "step", f"past the horizon of {horizon}")

    place = pd.factorize(state.codes.astype(np.int64) << 31 | (0 if step is None else step))[0]
    if table.has("probability"):
        chance = table.take_numbers("probability")
        if (negative := chance < 0).any():
            raise origin.error(negative.argmax(), "probability", "it is negative")
    else:  # a row may be repeated, but not contradicted
        chance = 1.0 * ~pd.Index(place * len(action.categories) + action.codes).duplicated()
    totals = np.bincount(place, chance)[place]
    if (off := np.abs(totals - 1) > ROUNDING).any():
        row = int(off.argmax())
        if table.has("probability"):
            reason = f"those of {state[row]!r} add up to {totals[row]:.4g}, not 1"
            raise origin.error(row, "probability", reason)
        reason = f"{state[row]!r} has several actions. Add a column 'step' or 'probability'"
        raise origin.error(row, "action", reason)
    return PolicyTable(origin, state, action, step, chance / totals)


def _take(table: LogTable, role: str) -> pd.Categorical:
    """Names, less the quote that keeps a spreadsheet from running one such as =1+1."""
    cells = names.combine([table.take_names(part) for part in table.parts(role)])
    return names.coded(cells.codes, [re.sub(r"^'(?=[=+\-@])", "", x) for x in cells.categories])
