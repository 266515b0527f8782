"""The conventions for an episode's last row, none of which may make a reward vanish or move."""

import numpy as np

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.episodes import Episodes, follows
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.roles import letters
from jaxrl_transfer.logs.table import LogTable

MOST_ENVIRONMENTS = 256
"""Whose rows may take turns in a log that has no episodes."""

_OF_A_STEP = (
    "action reward cost weight propensity terminated not_terminated truncated done not_done"
)
_CONVENTIONS = (
    "--column last_row=final-state if it holds only the state that the episode reached, or "
    "--column arrival_reward={} if each row's reward is the one that came with its state"
)


def final_state_rows(table: LogTable, episodes: Episodes) -> np.ndarray:
    """[N] the last rows that hold only a state. Their other cells are made readable."""
    paid = table.columns[paid_role(table)][0]
    stated = table.has("arrival_reward") or table.expected.last_row == "final-state"
    idle = table.columns["action"][0].is_blank()
    final = episodes.last & (stated | idle) & (len(episodes.before) > 0)
    if not final.any():
        return final
    unpaid = episodes.first if table.has("arrival_reward") else final
    is_filler = paid.is_blank(or_missing=True) | paid.matches(r"^\s*-?(0([.,]0*)?|false)\s*$")
    reason = "this reward belongs to no step"
    if not table.has("arrival_reward"):
        reason += (
            ". Give the row an action if it is a real step, or pass --column "
            f"arrival_reward={paid.name} if each row's reward is the one that came with its state"
        )
    table.origin.refuse(unpaid & ~is_filler, paid.name, reason)
    for role in set(_OF_A_STEP.split()) & set(table.columns):
        is_mark = role not in ("action", "reward", "cost", "weight", "propensity")
        table.columns[role] = [
            x.replaced(final & (x.is_blank() | (not is_mark)), x.values[episodes.before[0]])
            for x in table.columns[role]
        ]
    if table.has("arrival_reward"):
        table.columns["arrival_reward"] = [paid.replaced(unpaid, paid.values[episodes.after[0]])]
    return final


def paid_role(table: LogTable) -> str:
    return next(filter(table.has, ("reward", "cost", "arrival_reward")))


def check_real_steps(table: LogTable, log: Log, last: np.ndarray) -> None:
    """Refuse last rows that may be filler: RLDS's and Dreamer's headers, or one constant action."""
    if table.expected.last_row or not last.any() or last.all():
        return
    headers = {*map(letters, [*table.origin.headers.values(), *table.ignored])}
    action = names.row_codes(column for _, column in log.actions.items())
    share = (action[~last] == action[last][0]).mean()
    is_constant = (action[last] == action[last][0]).all() and 0 < share ** last.sum() < 1e-3
    is_unpaid = not log.reward[last].any() or not log.reward[log.first].any()
    if (is_constant and is_unpaid) or headers & {"isfirst", "islast", "steptype"}:
        advice = _CONVENTIONS.format(table.origin.headers[paid_role(table)])
        advice = f"Pass --column last_row=step if it is a real step, {advice}"
        log.origin.refuse(last, "action", f"an episode's last row may be filler. {advice}")


def check_after_endings(table: LogTable, episodes: Episodes, links: np.ndarray) -> None:
    """Ask about the rows that follow an ending, by these `links`, if each is its episode's last."""
    rows = np.zeros(table.rows, bool)
    rows[episodes.after[links]] = True
    if episodes.last[rows].all() and not table.expected.last_row:
        advice = _CONVENTIONS.format(table.origin.headers[paid_role(table)])
        table.origin.refuse(rows, "action", f"this row follows an ending. Pass {advice}")


def reset_rows(table: LogTable, log: Log, ended: np.ndarray | None) -> np.ndarray:
    """[N] the rows in which a vector environment only resets, one turn after each ending."""
    resets, stated = np.zeros(len(log), bool), table.expected.last_row
    if ended is not None and stated in (None, "reset"):
        ends = np.flatnonzero(ended)
        for turn in range(1, MOST_ENVIRONMENTS + 1):
            before = ends[ends + turn < len(log)]
            if len(before) and all(_only_reset(log, ended, x, turn) for x in (before[:9], before)):
                resets[before + turn] = True
                break
    if stated == "reset" and not resets.any():
        raise UserError(
            f"{log.origin.name} has no rows that only reset: after each marked ending, one that "
            "begins in its next state and pays 0."
        )
    if stated is None and (resets.sum() < 3 or len(log.states[resets].drop_duplicates()) < 2):
        return resets & False  # a few rows, or one state, may do that by chance
    if stated is None:
        log.origin.refuse(
            resets,
            "state",
            "the row after each ending begins where that ended, and pays 0. Pass --column "
            "last_row=reset if such rows only reset the environment, or --column last_row=step if "
            "they are real steps",
        )
    return resets


def _only_reset(log: Log, ended: np.ndarray, before: np.ndarray, turn: int) -> bool:
    after = before + turn
    idle = not log.reward[after].any() and not ended[after].any()
    return idle and bool(follows(log.states, log.next_states, before, after).all())


def check_unfinished(log: Log, strictly: bool = False) -> None:
    """Refuse unfinished rows that pay unlike the rest, since the task may have ended there.

    Args:
        strictly: They would be left out, so any clear difference in their mean counts too.
    """
    if (cut := log.unfinished) is None or not cut.reward.any():
        return
    apart, variance = cut.reward - log.reward.mean(), log.reward.var()
    is_unlike = (apart**2).mean() > 25 * variance + 1e-12 * log.reward.mean() ** 2
    error = np.sqrt(variance / len(cut) + variance / len(log))
    if (is_unlike and not log.has_stated_endings) or (
        strictly and abs(apart.mean()) > 5 * error + 1e-9
    ):
        role = "cost" if log.is_of_costs else "reward"
        cut.origin.refuse(
            np.abs(apart) == np.abs(apart).max(),
            role,
            f"the last rows of {len(cut):,} episodes have no next state, and their {role}s are "
            "unlike the rest. Pass --column ending=terminated if the task ended there, or "
            "--column ending=truncated if they were only cut short",
        )
