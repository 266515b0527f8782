"""How many visits each row of a log stands for, and how likely its action was."""

import numpy as np

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.names import row_codes
from jaxrl_transfer.logs.roles import letters
from jaxrl_transfer.logs.table import LogTable, unless_meant

MOST_VISITS = 2**31 - 1
KNOWN_VISITS = 1_000_000
"""A pair in a table of probabilities counts as this many visits, which leaves it in no doubt."""

ROUNDING = 0.011
"""Probabilities may miss 1 by this much, as three thirds typed as 0.33 do."""


def weighted(log: Log, table: LogTable) -> Log:
    """With its propensities and weights. A common header is a weight only if the table shows it."""
    if table.has("propensity"):
        cells = table.take("propensity")
        chance = cells.numbers()
        cells.refuse((chance <= 0) | (chance > 1), f"is not a chance. {unless_meant('propensity')}")
        log = log.replace(propensity=chance)
    if not (role := next(filter(table.has, ("weight", "probability")), None)):
        return log
    weight, meaning = _visits(log, table, role)
    return log.replace(weight=weight).noting(f"{log.origin.headers[role]!r} is read as {meaning}.")


def _visits(log: Log, table: LogTable, role: str) -> tuple[np.ndarray, str]:
    """[N] visits, and how the column was read.

    Whole numbers are counts. Other weights only say which rows matter more, so they are scaled to
    the number of equal rows that would be as precise (Kish's effective sample size).
    """
    cells, origin = table.take(role), log.origin
    if cells.is_text and not (pointed := cells.matches(r"\.")).all():
        grouped = cells.matches(r"^\s*[1-9]\d{0,2}\.\d{3}\s*$")
        cells.refuse(grouped & (grouped == pointed).all(), "is ambiguous. Save it without the '.'")
    weight = cells.numbers(f". {unless_meant(role)}")
    origin.refuse(weight < 0, role, lambda x: f"{weight[x]:g} is negative. {unless_meant(role)}")
    if not weight.any():
        raise origin.error(0, role, f"it is 0 in every row. {unless_meant(role)}")
    are_whole = role == "weight" and (weight == weight.round()).all()
    columns = [x for frame in (log.states, log.actions) for _, x in frame.items()]
    pair = row_codes([*columns, *[log.step] * (log.step is not None)])
    totals = np.bincount(pair, weight)
    off = np.abs(totals - 1) > ROUNDING
    if not are_whole and not off.any():
        visits = min(KNOWN_VISITS, MOST_VISITS // 2 // len(totals))
        return weight / totals[pair] * visits, "a table of probabilities"
    if role == "probability":
        raise origin.error(
            row := off[pair].argmax(),
            role,
            f"the probabilities of this state and action add up to {totals[pair[row]]:.4g}, not 1. "
            f"Pass --column propensity={cells.name} if it is the chance that the action was "
            "chosen, or --column probability= to leave it out",
        )
    is_stated = table.is_stated(role) or letters(cells.name) == "sampleweight"
    if not is_stated and not (are_whole and _is_tally(log, pair)):
        raise UserError(
            f"{origin.name}: does {cells.name!r} say how many visits each row stands for? Pass "
            f"--column weight={cells.name} if it does, or --column weight= to leave it out."
        )
    if not are_whole:
        return weight * (weight.sum() / (weight**2).sum()), "each row's weight"
    if weight.sum() > MOST_VISITS:
        raise UserError(
            f"{origin.name} counts {weight.sum():,.0f} visits; the limit is {MOST_VISITS:,}."
        )
    return weight, "each row's count"


def _is_tally(log: Log, pair: np.ndarray) -> bool:
    """Whether no row repeats another, where single visits would, or where they are grouped."""
    outcome = row_codes([*(x for _, x in log.next_states.items()), log.terminated])
    reward, rows = row_codes([log.reward]), len(log)
    # Noisy rewards would tell any rows apart.
    parts = [pair, outcome, reward] if reward.max() < rows / 4 else [pair, outcome]
    if {"episode", "date"} & set(log.origin.headers) or row_codes(parts).max() + 1 < rows:
        return False
    counts = [np.bincount(codes) for codes in parts]
    repeats = rows**2 / 2 * np.prod([x @ (x - 1.0) / rows**2 for x in counts])
    state = row_codes(x for _, x in log.states.items())
    runs = np.count_nonzero(np.diff(state)) + 1
    return bool(repeats > 5 or runs <= min(2 * (state.max() + 1), rows / 2))
