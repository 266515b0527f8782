"""What differs between a target log and each of its sources."""

from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.progress import progress
from jaxrl_transfer.logs.names import as_written
from jaxrl_transfer.logs.roles import Columns
from jaxrl_transfer.offline.compare.pairs import Pairs
from jaxrl_transfer.offline.compare.regions import FALSE_ALARMS, Regions
from jaxrl_transfer.offline.compare.sentences import sentences
from jaxrl_transfer.offline.dataset import Dataset, read_together

MATTERS = 0.2
"""A change matters from this many of its quantity's deviations."""


def shift(
    source: Any, target: Any, *, columns: Columns | None = None, exact_names: bool = False
) -> pd.DataFrame:
    """A row for each state and action: how far its outcomes moved, and how sure that is.

    Where states do not repeat, there is a row for each action and each quantity that it changes.
    `attrs["shared"]` says in words what moved, and is empty if nothing is found. `attrs["notes"]`
    says how the logs were read.

    Args:
        source: Anything that `read_log` takes. With a list of several, a column names the source.
        columns: The header, or headers, of each role that the logs do not name as usual.
        exact_names: Accept names that differ only in case or leading zeros.
    """
    data = Dataset(read_together(target, source, columns, None), exact_names)
    if len(data.logs) < 2:
        raise UserError("shift needs a source log.")
    return compared(data)


def compared(data: Dataset) -> pd.DataFrame:
    names, tell = [log.origin.name for log in data.logs[1:]], progress()
    if len(set(names)) < len(names):
        names = [f"source {number}" for number in range(1, len(data.logs))]
    tables, words = [], []
    for source, name in enumerate(names, 1):
        with threadpool_limits(1):
            regions = Regions(data, source, tell)
        found = sentences(data, regions.findings, regions.tests)
        tables.append(_of_pairs(regions) if data.is_table else _of_quantities(regions))
        if not found and len(changed := tables[-1].query("verdict == 'changed'")):
            first = changed.loc[changed["p_changed"].idxmax()]
            others = f", and so did {len(changed) - 1:,} more" * (len(changed) > 1)
            found = [f"Action {str(first.action)!r} in state {str(first.state)!r} changed{others}."]
        words += [f"Since {name}: " * (len(names) > 1) + line for line in found]
    table = tables[0]
    if len(names) > 1:
        table = pd.concat(tables, keys=names, names=["source"]).reset_index("source")
    table = table.reset_index(drop=True)
    table.attrs = {"shared": words, "notes": data.notes, "is_of_costs": data.logs[0].is_of_costs}
    return table


def _of_pairs(regions: Regions) -> pd.DataFrame:
    data, rows = regions.data, regions.rows
    shape = len(data.cells), len(data.actions)
    pairs = Pairs(rows, regions.is_new, regions.is_whole, shape)
    broad = regions.findings.query("kind == 'reward' and region == ''")
    shared = sum(x.shift * ((rows.action == x.action) | (x.action < 0)) for x in broad.itertuples())
    changed, alone = (np.where(pairs.compared, 1 - pairs.p_values(x), 0.5) for x in (0, shared))
    rewards = np.where(pairs.visits > 0, pairs.reward, np.nan)
    counts = (np.bincount(pairs.of_row, rows.count * side, pairs.size) for side in pairs.sides)
    new, old = (np.ceil(count - 1e-6).astype(int) for count in counts)
    columns = {"source_count": old, "target_count": new, "distance": pairs.distance()}
    columns |= {
        "p_changed": changed.round(4),
        "verdict": _verdicts(changed, pairs.rule_out_change()),
    }
    columns |= {"source_reward": rewards[1], "target_reward": rewards[0], "p_alone": alone.round(4)}
    states = np.unique(
        np.concatenate([np.append(x.state, x.next_state[x.carried > 0]) for x in data.rows])
    )
    states = states[np.lexsort(data.cells[states].T[::-1])]
    listed = (states[:, None] * np.int64(shape[1]) + np.arange(shape[1])).ravel()
    table = {"state": data.state_names(data.cells[states]).repeat(shape[1])}
    table["action"] = np.tile(as_written(data.actions), len(states))
    return pd.DataFrame(table | {name: column[listed] for name, column in columns.items()})


def _of_quantities(regions: Regions) -> pd.DataFrame:
    data, tests, rows = regions.data, regions.tests, regions.rows
    names = {"reward": "reward", "ending": "chance of ending", "step": "step in {0}"}
    labels = zip(tests["kind"], tests["column"], tests["level"], strict=True)
    tests = tests.assign(
        quantity=[
            names.get(kind, "chance that {0} becomes {1}").format(*rest) for kind, *rest in labels
        ]
    )
    counts = [
        np.bincount(rows.action, rows.count * (regions.is_new == x), len(data.actions))
        for x in (0, 1)
    ]
    found = []
    for action, name in enumerate(as_written(data.actions)):
        for quantity, part in [*tests.groupby("quantity", sort=False)] or [("reward", tests)]:
            own = part[part["action"] == (action if len(data.actions) > 1 else -1)]
            row = {"action": name, "quantity": quantity}
            row |= {"source_count": int(counts[0][action]), "target_count": int(counts[1][action])}
            found.append(row | _summary(own, part[part["action"] < 0]))
    return pd.DataFrame(found)


def _summary(tests: pd.DataFrame, of_all: pd.DataFrame) -> dict[str, Any]:
    """Of one action and quantity, given its tests and those of all actions together."""
    if (whole := tests[tests["region"] == ""]).empty:
        return dict.fromkeys(["shift", "low", "high", "distance"], np.nan) | {
            "p_changed": 0.5,
            "verdict": "unsure",
        }
    shift, half, unit = whole.iloc[0][["shift", "half", "deviation"]]
    # A change of all actions is one of this action, if its own rows agree.
    agreed = of_all.loc[(of_all["region"] == "") & (abs(shift) > half), "p"]
    changed = 1 - pd.concat([tests["p"], agreed]).min()
    squares = (tests["shift"] ** 2 - (tests["half"] / 2) ** 2).groupby(tests["tester"]).mean()
    most = np.sqrt(
        ((tests["shift"].abs() + 0.84 * tests["half"]) ** 2).groupby(tests["tester"]).mean().max()
    )
    return {
        "shift": shift,
        "low": shift - half,
        "high": shift + half,
        "distance": np.sqrt(max(squares.max(), 0)) / (unit or 1),
        "p_changed": round(changed, 4),
        "verdict": _verdicts(np.array(changed), np.array(most <= MATTERS * unit + 1e-200)).item(),
    }


def _verdicts(p_changed: np.ndarray, ruled_out: np.ndarray) -> np.ndarray:
    """`same` is not the lack of a sign of change: it needs every change that matters ruled out."""
    return np.select([p_changed > 1 - FALSE_ALARMS, ruled_out], ["changed", "same"], "unsure")
