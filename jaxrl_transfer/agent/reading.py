"""Logs in the user's names, as rows in an agent's numbers."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.agent.checks import check_rewards
from jaxrl_transfer.agent.naming import Counted, Levels, Named, Numbering, Product
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Env, FixedTask, Learner
from jaxrl_transfer.logs.log import Log, read_log
from jaxrl_transfer.logs.source import LogSource

_ENTRY = re.compile(r"(?<![\w.])(?:-?[0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?|True|False)")


class _Unmodelled(Env):
    """A live system, of which only the spec is known."""

    known: Spec

    @property
    def spec(self) -> Spec:
        return self.known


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
    for log in logs:
        log = read_log(log) if columns is None else read_log(log, columns)  # type: ignore[call-arg]
        check_rewards(learner, spec, log.reward, log.origin.name)
        changes: Any = {
            column: _numbered(log, column, names)
            for column, names in (("state", states), ("next_state", states), ("action", actions))
            if isinstance(names, Product | Levels)
        }
        numbered.append(dataclasses.replace(log, **changes))
    source = LogSource(tuple(numbered), _listed(states), _listed(actions))  # type: ignore[arg-type]
    return source.load(FixedTask(_Unmodelled(spec))).rows


def _listed(names: Numbering | None) -> tuple[Any, ...] | None:
    if isinstance(names, Named) or (isinstance(names, Counted) and names.start):
        return tuple(map(names.name, range(names.size)))
    return None


def _numbered(log: Log, column: str, names: Product | Levels) -> pd.Categorical:
    """A column of whole elements, such as "(3, 0)" or a torque, as their numbers."""
    cells = getattr(log, column)
    if isinstance(cells, pd.Categorical):
        codes, distinct = cells.codes, [_entries(text) for text in cells.categories]
    else:
        vectors, codes = np.unique(cells, axis=0, return_inverse=True)
        distinct = vectors.tolist()
    if _holds_numbers(log, distinct, names):
        return cells
    width = len(names.leaves) if isinstance(names, Product) else names.points.shape[1]
    fits = np.array([len(entries) == width for entries in distinct])
    table = np.array([x if len(x) == width else [0] * width for x in distinct], float)
    if isinstance(names, Levels):
        numbers = names.nearest(table)
    else:
        counts = [leaf.size for leaf in names.leaves]
        digits = table - [leaf.start for leaf in names.leaves]
        fits &= ((digits >= 0) & (digits < counts) & (digits % 1 == 0)).all(1)
        numbers = np.ravel_multi_index(tuple((digits.T * fits).astype(int)), counts)
    if (wrong := ~fits[codes]).any():
        row = wrong.argmax()
        raise log.origin.error(
            row,
            column,
            f"{cells[row]!r} is not {width} number{'s' * (width > 1)} from "
            f"{names.name(0)!r} to {names.name(names.size - 1)!r}",
        )
    used, index = np.unique(numbers, return_inverse=True)
    return pd.Categorical.from_codes(index[codes], pd.Index(used.astype(str), object))


def _entries(text: str) -> list[float]:
    if "{" in text:  # a dict, whose keys may be in any order
        return []
    return [float({"True": 1, "False": 0}.get(x, x)) for x in _ENTRY.findall(text)]


def _holds_numbers(log: Log, distinct: list[list[float]], names: Product | Levels) -> bool:
    """Whether a column holds the agent's numbers for the elements, and not the elements."""
    if any(len(entries) != 1 for entries in distinct):
        return False
    if isinstance(names, Product):
        return len(names.leaves) > 1
    values = np.array(distinct)
    if ((values % 1 != 0) | (values < 0) | (values >= names.size)).any():
        return False
    if names.points.shape[1] == 1:
        nearest = names.nearest(values)
        if np.allclose(names.points[nearest], values) and (nearest != values[:, 0]).any():
            raise UserError(
                f"{log.origin.name} has only the actions {sorted(values[:, 0].tolist())}, which "
                f"may be levels of {names.points[:, 0].tolist()} or their numbers from 0. Say "
                f"which: build the Agent with a name for each level, or with actions={names.size}."
            )
    return True
