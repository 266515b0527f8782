"""A policy as a user keeps it: a table of states and actions."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.episodes import take_order
from jaxrl_transfer.logs.formats import read_table
from jaxrl_transfer.logs.origin import Origin
from jaxrl_transfer.logs.roles import Columns, Expected
from jaxrl_transfer.logs.weights import ROUNDING


class PolicyTable(NamedTuple):
    """N checked rows. Those of one `place`, a state at a step, have chances that add up to 1."""

    origin: Origin
    states: pd.DataFrame
    action: pd.Categorical
    step: np.ndarray | None
    place: np.ndarray
    probability: np.ndarray


def read_policy(policy: Any, horizon: int | None, columns: Columns | None = None) -> PolicyTable:
    """From any form that a log may take. With no horizon, it cannot depend on the step."""
    table = read_table(policy, Expected.of(columns, is_policy=True))
    origin, states = table.origin, table.take_frame("state").apply(_unquoted)
    action = _unquoted(pd.Series(names.joined_names(table.take_frame("action")))).array
    step = take_order(table)[0]
    if step is None and table.has("step"):
        raise origin.error(0, "step", "a policy's steps are whole numbers, from 0")
    if step is not None and horizon is None:
        origin.refuse(
            step != step[0], "step", "with a discount, a policy cannot depend on the step"
        )
        step = None
    if step is not None:
        step = step - (step.min() == 1 and step.max() == horizon)
        origin.refuse(step >= horizon, "step", f"past the horizon of {horizon}")
    place = names.row_codes([*(x for _, x in states.items()), *[step] * (step is not None)])
    if is_random := table.has("probability"):
        chance = table.take("probability").numbers()
        origin.refuse(chance < 0, "probability", "it is negative")
    else:  # a row may be repeated, but not contradicted
        chance = 1.0 * ~pd.Index(place * len(action.categories) + action.codes).duplicated()
    totals = np.bincount(place, chance)[place]

    def reason(row: int) -> str:
        state = names.joined_names(states.iloc[[row]])[0]
        if is_random:
            return f"those of {state!r} add up to {totals[row]:.4g}, not 1"
        return f"{state!r} has several actions. Add a column 'step' or 'probability'"

    origin.refuse(np.abs(totals - 1) > ROUNDING, "probability" if is_random else "action", reason)
    return PolicyTable(origin, states, action, step, place, chance / totals)


def _unquoted(column: pd.Series) -> pd.Series:
    """Without the quote that keeps a spreadsheet from running a name such as =1+1."""
    if not names.is_category(column):
        return column
    plain = [re.sub(r"^'(?=[=+\-@])", "", name) for name in column.cat.categories]
    return pd.Series(names.coded(column.cat.codes.to_numpy(), plain))
