"""A target log and its sources, read together so that their states are of one kind."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.columns import Columns
from jaxrl_transfer.logs.log import Log, read_log
from jaxrl_transfer.logs.names import coordinates

MOST_SOURCES = 1000
FEW_STATES = 50
"""Up to this many distinct states are finite, however seldom each comes."""


def read_logs(target: Any, sources: Any, columns: Columns | None) -> list[Log]:
    """The target's, then each source's. Either all have vectors or none has."""
    if isinstance(sources, str) or not isinstance(sources, Sequence):
        sources = [sources]
    if len(sources) > MOST_SOURCES:
        raise UserError(f"There are {len(sources):,} source logs; the limit is {MOST_SOURCES:,}.")
    logs = [read_log(log, columns) for log in (target, *sources)]
    if not _are_measurements(logs):
        return [log.with_names() for log in logs]
    logs = [log.with_vectors() for log in logs]
    for log in logs[1:]:
        if log.state.shape[1:] != logs[0].state.shape[1:]:
            raise UserError(
                f"The states of {log.origin.name} and {logs[0].origin.name} are not vectors of "
                "the same length."
            )
    return logs


def _are_measurements(logs: list[Log]) -> bool:
    """Whether states are numbers that seldom repeat, so that counting them would teach nothing."""
    points = []
    for log in logs:
        state: Any = log.state
        if (values := state if log.has_vectors else coordinates(state.categories)) is None:
            return False
        points.append(values)
    whole = all((values % 1 == 0).all() for values in points)
    if len({values.shape[1] for values in points}) > 1:
        return not whole
    if whole and points[0].shape[1] == 1:  # they may as well be ids
        return False
    rows = pd.util.hash_pandas_object(pd.DataFrame(np.concatenate(points)), index=False)
    return rows.nunique() > max(FEW_STATES, sum(map(len, logs)) / (2 if whole else 10))
