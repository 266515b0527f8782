"""How a log was read, in words: at length for `check`, and in short for every other command."""

import numpy as np
import pandas as pd

from jaxrl_transfer.core.numbers import number
from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.log import Log

MOST_LISTED = 8


def episode_returns(log: Log) -> pd.DataFrame:
    """A row for each episode: its `steps`, its `total` reward, and whether it `terminated`."""
    columns = {"episode": "episode", "total": "reward", "terminated": "terminated"}
    rows = {
        key: np.concatenate([getattr(x, name) for x in log.parts]) for key, name in columns.items()
    }
    steps = np.bincount(episode := rows.pop("episode"))
    sums = {name: np.bincount(episode, column) for name, column in rows.items()}
    return pd.DataFrame({"steps": steps, **sums})[steps > 0]


def in_short(log: Log) -> list[str]:
    rows, paid = sum(map(len, log.parts)), "cost" if log.is_of_costs else "reward"
    sign, ended = -1 if log.is_of_costs else 1, f"{log.terminated.sum():,} terminations"
    if log.episode is None:
        mean = sign * np.average(log.reward, weights=log.weight)
        found = f"a mean {paid} of {number(mean)} a row"
        found += "" if log.is_single_decisions else f", {ended} and no column of episodes"
    else:
        episodes = episode_returns(log)
        least, most = map(int, episodes["steps"].agg(["min", "max"]))
        found = (
            f"{len(episodes):,} episodes of {f'{least:,} to ' * (least < most)}{most:,} "
            f"step{'s' * (most > 1)}, with a mean {'total cost' if log.is_of_costs else 'return'} "
            f"of {number(sign * episodes['total'].mean())}; {ended} and "
            f"{(episodes['terminated'] == 0).sum():,} cut short"
        )
    kinds = [
        f"{name} ({'names' if names.is_category(x) else 'numbers'})"
        for name, x in log.states.items()
    ]
    weighed = (
        [f"{log.origin.headers['propensity']!r} is read as the propensity."]
        if log.propensity is not None
        else []
    )
    ignored = f"; ignored columns {_listed([*map(repr, log.ignored)])}" if log.ignored else ""
    read = f"Read {rows:,} rows from {log.origin.name}: {found}."
    return [" ".join([read, f"The state is {_listed(kinds)}{ignored}.", *weighed, *log.notes])]


def at_length(log: Log) -> list[str]:
    columns = []
    for role, header in log.origin.headers.items():
        if role in ("state", "action"):
            frame = getattr(log, f"{role}s")
            columns += [(name, role, _holds(column)) for name, column in frame.items()]
        else:
            columns.append((header, role, _HOLDS.get(role, "true or false")))
    columns += [(header, "ignored", "") for header in log.ignored]
    actions = names.joined_names(pd.concat([part.actions for part in log.parts])).value_counts()
    actions = actions[actions > 0].sort_values(ascending=False, kind="stable")
    shown = actions.head(5 * MOST_LISTED).rename_axis("action").reset_index(name="rows")
    more = [f"and {len(actions) - len(shown):,} further actions"] * (len(actions) > len(shown))
    used, cut = len(log), len(log.unfinished or ())
    left = f"{cut:,} more have no next state, so only fit, evaluate and shift use their rewards"
    return [
        *in_short(log),
        "",
        *_aligned([("column", "role", "holds"), *columns]),
        "",
        f"{used:,} rows are whole steps; {left if cut else 'no step is left out'}.",
        "",
        *_aligned([("action", "rows"), *((name, f"{rows:,}") for name, rows in shown.values)]),
        *more,
    ]


_HOLDS = dict.fromkeys(
    ["reward", "arrival_reward", "weight", "probability", "propensity"], "numbers"
)
_HOLDS |= {"cost": "numbers, of which less is better", "next_state": "as the state"}
_HOLDS |= {"episode": "ids", "step": "the order", "date": "the order"}


def _holds(column: pd.Series) -> str:
    if names.is_category(column):
        levels = column.cat.remove_unused_categories().cat.categories
        return f"{len(levels):,} names: {_listed([*levels])}"
    kind = "whole numbers" if column.dtype.kind == "i" else "numbers"
    return f"{kind} from {number(column.min())} to {number(column.max())}"


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - MOST_LISTED:,} more" if len(items) > MOST_LISTED else ""
    return ", ".join(items[:MOST_LISTED]) + more


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
