"""Logs in the user's names, as rows in an agent's numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.logs.log import Log, read_log
from jaxrl_transfer.logs.names import coded
from jaxrl_transfer.logs.rows import to_rows
from jaxrl_transfer.logs.vetting import LogFacts


def read_rows(
    logs: Sequence[Any],
    learner: Learner,
    spec: Spec,
    states: Space,
    actions: Space,
    columns: Mapping[str, Any] | None,
) -> Transitions:
    """Rows [M, N] on the host."""
    numbered = []
    for given in logs:
        log = read_log(given, columns)
        LogFacts.of(log).check(learner, spec)
        if states.is_finite and states.form is not None:
            log = _numbered(log.with_names(), ("state", "next_state"), states)
        if actions.form is not None:
            log = _numbered(log, ("action",), actions)
        numbered.append(log)
    return to_rows(numbered, spec, _listed(states), _listed(actions))


def _listed(space: Space) -> list[Any] | None:
    levels = space.columns[0].levels
    return None if space.form is not None or levels in (None, range(space.size)) else list(levels)  # type: ignore[arg-type]


def _numbered(log: Log, columns: tuple[str, ...], space: Space) -> Log:
    """With the whole elements in these columns, such as "(3, 0)" or a torque, as their numbers."""
    if _holds_numbers(log, columns[0], space):
        return log

    def converted(log: Log) -> Log:
        return log.replace(**{column: _numbers(log, column, space) for column in columns})

    return converted(log).replace(unfinished=converted(log.unfinished) if log.unfinished else None)


def _numbers(log: Log, column: str, space: Space) -> pd.Categorical:
    cells: pd.Categorical = getattr(log, column)
    numbers = []
    for name in cells.categories:
        try:
            numbers.append(str(space.encode(name if "(" in name else [float(name)], column)))
        except ValueError as error:
            raise log.origin.error(np.argmax(cells == name), column, str(error)[:-1]) from None
    return coded(cells.codes, numbers)


def _holds_numbers(log: Log, column: str, space: Space) -> bool:
    """Whether a column holds the agent's numbers for the elements, and not the elements."""
    listed, first = getattr(log, column).categories, space.columns[0]
    if not all(name.isdecimal() for name in listed):
        return False
    if not first.is_grid:
        return len(space.columns) > 1
    values = np.array(listed, float)
    if values.max() >= space.size:
        return False
    nearest = first.nearest(values)
    on_grid = len(space.columns) == 1 and np.allclose(np.array(first.levels)[nearest], values)
    if on_grid and (nearest != values).any():
        raise UserError(
            f"{log.origin.name} has only the actions {', '.join(sorted(listed))}, which may "
            f"be levels of {first.levels} or their numbers from 0. Say which: "
            f"build the Agent with a name for each level, or with actions={space.size}."
        )
    return True
