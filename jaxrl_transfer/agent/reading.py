"""Logs in the user's names, as rows in an agent's numbers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.agent.naming import Counted, Levels, Named, Numbering, Product
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.logs.log import Log, read_log
from jaxrl_transfer.logs.names import coded, coordinates
from jaxrl_transfer.logs.rows import to_rows
from jaxrl_transfer.logs.vetting import LogFacts


def read_rows(
    logs: Sequence[Any],
    learner: Learner,
    spec: Spec,
    states: Numbering | None,
    actions: Numbering,
    columns: Mapping[str, Any] | None,
) -> Transitions:
    """Rows [M, N] on the host."""
    numbered = []
    for given in logs:
        log = read_log(given, columns)
        LogFacts.of(log).check(learner, spec)
        if isinstance(states, Product):
            log = _numbered(log.with_names(), ("state", "next_state"), states)
        if isinstance(actions, Product | Levels):
            log = _numbered(log, ("action",), actions)
        numbered.append(log)
    return to_rows(numbered, spec, _listed(states), _listed(actions))


def _listed(names: Numbering | None) -> list[Any] | None:
    if isinstance(names, Named) or (isinstance(names, Counted) and names.start):
        return [*map(names.name, range(names.size))]
    return None


def _numbered(log: Log, columns: tuple[str, ...], names: Product | Levels) -> Log:
    """With the whole elements in these columns, such as "(3, 0)" or a torque, as their numbers."""
    if _holds_numbers(log, columns[0], names):
        return log

    def converted(log: Log) -> Log:
        return log.replace(**{column: _numbers(log, column, names) for column in columns})

    return converted(log).replace(unfinished=converted(log.unfinished) if log.unfinished else None)


def _numbers(log: Log, column: str, names: Product | Levels) -> pd.Categorical:
    cells: pd.Categorical = getattr(log, column)
    width = len(names.leaves) if isinstance(names, Product) else names.points.shape[1]
    table, fits = coordinates(cells.categories), np.ones(len(cells.categories), bool)
    if table is None or table.shape[1] != width:  # find the names that are at fault
        each: list[Any] = [coordinates([name]) for name in cells.categories]
        fits = np.array([x is not None and x.size == width for x in each])
        table = np.array([x[0] if fit else [0] * width for x, fit in zip(each, fits, strict=True)])
    if isinstance(names, Levels):
        numbers = names.nearest(table)
    else:
        counts = [leaf.size for leaf in names.leaves]
        digits = table - [leaf.start for leaf in names.leaves]
        fits &= ((digits >= 0) & (digits < counts) & (digits % 1 == 0)).all(1)
        numbers = np.asarray(np.ravel_multi_index(tuple((digits.T * fits).astype(int)), counts))
    if (wrong := ~fits[cells.codes]).any():
        row = wrong.argmax()
        raise log.origin.error(
            row,
            column,
            f"{cells[row]!r} is not {width} number{'s' * (width > 1)} from "
            f"{names.name(0)!r} to {names.name(names.size - 1)!r}",
        )
    return coded(cells.codes, numbers.astype(str).tolist())


def _holds_numbers(log: Log, column: str, names: Product | Levels) -> bool:
    """Whether a column holds the agent's numbers for the elements, and not the elements."""
    listed = getattr(log, column).categories
    if not all(name.isdecimal() for name in listed):
        return False
    if isinstance(names, Product):
        return len(names.leaves) > 1
    values = np.array(listed, float)[:, None]
    if values.max() >= names.size:
        return False
    if names.points.shape[1] == 1:
        nearest = names.nearest(values)
        if np.allclose(names.points[nearest], values) and (nearest != values[:, 0]).any():
            raise UserError(
                f"{log.origin.name} has only the actions {', '.join(sorted(listed))}, which may "
                f"be levels of {names.points[:, 0].tolist()} or their numbers from 0. Say which: "
                f"build the Agent with a name for each level, or with actions={names.size}."
            )
    return True
