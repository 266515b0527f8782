"""What moved, in the columns' own terms."""

from typing import Any

import pandas as pd

from jaxrl_transfer.core.numbers import rounded, share
from jaxrl_transfer.offline.dataset import Dataset

MOST_OF_LEVELS = 3


def sentences(data: Dataset, findings: pd.DataFrame, tests: pd.DataFrame) -> list[str]:
    of_levels = findings["kind"].isin(["level", "final"])
    # Where one next level rose, others fell, which says no more.
    levels = findings[of_levels].sort_values(["kind", "shift"], ascending=[True, False])
    levels = levels.drop_duplicates(["column", "region", "action"]).head(MOST_OF_LEVELS)
    rewards = tests.query("kind == 'reward' and region == '' and action >= 0")
    are_alike = (findings["kind"] == "reward").sum() == 1 and (
        rewards["shift"].abs() > rewards["half"]
    ).all()
    return [
        _sentence(data, x, are_alike)
        for x in pd.concat([findings[~of_levels], levels]).itertuples()
    ]


def _sentence(data: Dataset, found: Any, are_alike: bool) -> str:
    action = f" action {data.actions[found.action]!r}" if found.action >= 0 else ""
    under, is_alone = f" under{action}" * bool(action), len(data.space.columns) == 1
    if found.kind == "reward":
        paid, sign = ("cost", -1) if data.logs[0].is_of_costs else ("reward", 1)
        what = f"{paid}s of{action}" if action else f"{paid}s"
        if not action and not found.region:
            what = f"every {paid}" if are_alike else f"on average, {what}"
        words = f"{what} {_moved(sign * found.shift, found.half)}"
    elif found.kind == "step":
        words = f"the next {found.column}{under} {_moved(found.shift, found.half)}"
    else:
        event = {
            "ending": "of ending",
            "final": f"of ending in {found.level!r}",
            "level": f"of going to {found.level!r}"
            if is_alone
            else f"that {found.column} becomes {found.level!r}",
        }[found.kind]
        before, verb = (
            min(max(found.now - found.shift, 0), 1),
            "rose" if found.shift > 0 else "fell",
        )
        words = f"the chance {event}{under} {verb} from {_chance(before)} to {_chance(found.now)}"
    words = f"where {found.region}, {words}" if found.region else words
    return f"{words[0].upper()}{words[1:]}."


def _moved(change: float, half: float) -> str:
    """Such as "fell by 30.0 (95%: 29.7 to 30.3)"."""
    if (size := abs(change)) <= half:  # it was found as an exception to a wider change
        return "did not clearly move"
    half *= half > 1e-3 * size
    middle, low, high = rounded(size, size - half, size + half)
    interval = f" (95%: {low} to {high})" * (low != high)
    return f"{'rose' if change > 0 else 'fell'} by {middle}{interval}"


def _chance(value: float) -> str:
    return f"{value:.1%}" if 0.0005 <= value < 0.1 else share(value)
