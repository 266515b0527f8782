"""Columns matched by name: one log's with another's, and a log's with a task's `Space`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.space import Column, Space
from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.origin import Origin
from jaxrl_transfer.logs.roles import letters

Part = tuple[Origin, str, pd.DataFrame]
"""A frame, with its log and its role there."""


def arranged(part: Part, wanted: Sequence[str], owner: str) -> pd.DataFrame:
    """The frame with the `wanted` columns: by name or, where no name disagrees, in order."""
    origin, role, frame = part
    if frame.shape[1] == 1 < len(wanted) and names.is_category(column := frame.iloc[:, 0]):
        split = names.split_names(column.array.remove_unused_categories()) or [column]
        frame = pd.DataFrame({f"{role}_{at}": x for at, x in enumerate(split)})
    keys = [letters(name) for name in wanted]
    own = {letters(name).removeprefix("next" * (role == "next_state")): name for name in frame}
    if len(own) == frame.shape[1] and sorted(own) == sorted(keys):
        frame = frame[[own[key] for key in keys]]
    elif frame.shape[1] != len(keys) or any(
        own.get(x, y) != y for x, y in zip(keys, frame, strict=True)
    ):
        raise UserError(
            f"{origin.name} has the {role} columns {_listed(frame)}, but {owner} has "
            f"{_listed(wanted) if not wanted[0].isdecimal() else len(wanted)}."
        )
    return frame.set_axis(list(wanted), axis=1)


def unified(parts: Sequence[Part], owner: str) -> list[pd.DataFrame]:
    """The frames with the same columns, each holding numbers in all or the same names in all."""
    widest = max(parts, key=lambda part: part[2].shape[1])[2]
    frames = [arranged(part, list(widest), owner) for part in parts]
    for name in widest:
        columns = [frame[name] for frame in frames]
        if (at := next((i for i, x in enumerate(columns) if names.is_category(x)), None)) is None:
            continue
        if any(not names.is_category(x) and names.is_measured(x.to_numpy()) for x in columns):
            (origin, role, _), text = parts[at], columns[at]
            reason = "is not a number, as this column is elsewhere"
            wrong = pd.to_numeric(text.astype(object), errors="coerce").isna().to_numpy()
            origin.refuse(wrong, role, lambda row: f"{text[row]!r} {reason}")  # noqa: B023
        cells = [names.as_names(column) for column in columns]
        used = (x.categories[_is_used(x)].tolist() for x in cells)
        levels = sorted(set().union(*used), key=names.natural_order)
        for frame, column in zip(frames, cells, strict=True):
            frame[name] = column.set_categories(pd.Index(levels, object))
    return frames


def _is_used(cells: pd.Categorical) -> np.ndarray:
    used = np.zeros(len(cells.categories), bool)
    used[cells.codes] = True
    return used


def cells_in(space: Space, part: Part, unknown_is_new: bool = False) -> np.ndarray:
    """[N, columns] a frame's cells. A level that the space lacks is refused, or else is -1."""
    origin, role, frame = part
    if len(space.columns) == 1 < frame.shape[1] and space.sizes[0]:
        frame = pd.DataFrame({role: names.joined_names(frame)})
    frame = arranged((origin, role, frame), space.names, "this task")
    cells = np.empty(frame.shape, np.int32 if space.is_finite else float, order="F")
    for place, (column, (name, values)) in enumerate(
        zip(space.columns, frame.items(), strict=True)
    ):
        if column.levels is not None and not column.is_grid:
            cells[:, place] = _places(column, values)
        elif names.is_category(values):
            where = name if space.is_named else role
            raise origin.error(0, where, f"it holds names, such as {values[0]!r}, and not numbers")
        else:
            cells[:, place] = column.nearest(values.to_numpy()) if column.is_grid else values
    if not unknown_is_new:
        outside = cells[:, np.array(space.sizes) > 0].min(1, initial=0) < 0
        origin.refuse(outside, role, lambda row: _outside(space, frame.iloc[[row]], role))
    return cells


def codes_in(space: Space, part: Part) -> np.ndarray:
    """[N, ...] what a learner sees of a frame's rows."""
    frame = part[2]
    if space.is_finite and space.form is not None and _holds_codes(space, part):
        return cells_in(Space.of(space.size), part)[:, 0]
    if not space.is_finite and frame.shape[1] == space.width != len(space.columns):
        return cells_in(Space.vector([space.width]), part)  # it was logged as one-hot vectors
    codes = space.codes(cells_in(space, part))
    if space.bounds is not None:
        reason = f"it is outside the bounds, {space.told}. Log what was applied, after any clipping"
        part[0].refuse(space.is_outside(codes), part[1], reason)
    return codes


def _holds_codes(space: Space, part: Part) -> bool:
    """Whether one column holds the numbers of mixes or of a grid's points, and not their values."""
    (origin, _, frame), first = part, space.columns[0]
    if frame.shape[1] > 1 or frame.dtypes.iloc[0].kind != "i":
        return False
    values = frame.iloc[:, 0].unique()
    if len(space.columns) > 1 or not first.is_grid:
        return len(space.columns) > 1
    if values.min() < 0 or values.max() >= space.size:
        return False
    nearest = first.nearest(values)
    if np.allclose(np.array(first.levels)[nearest], values) and (nearest != values).any():
        raise UserError(
            f"{origin.name} has only the actions {sorted(values.tolist())}, which may be levels "
            f"of {first.levels} or their numbers from 0. Say which: build the Agent with a name "
            f"for each level, or with actions={space.size}."
        )
    return True


def _places(column: Column, values: pd.Series) -> np.ndarray:
    """[N] among the column's levels; -1 for none."""
    cells, levels = names.as_names(values), column.levels or ()
    if isinstance(levels, range):
        listed = ({"True": "1", "False": "0"}.get(x, x) for x in cells.categories)
        numbers = [int(x) if x.lstrip("-").isdecimal() else None for x in listed]
        places = [levels.index(x) if x is not None and x in levels else -1 for x in numbers]
    else:
        known = {names.tidy_name(level): place for place, level in enumerate(levels)}
        if len(known) < len(levels):
            raise UserError(f"Two of the names {_listed(levels)} are one value in a log.")
        places = [known.get(name, -1) for name in cells.categories]
    return np.array(places, np.int32)[cells.codes]


def _outside(space: Space, row: pd.DataFrame, role: str) -> str:
    name, kind = names.joined_names(row)[0], role.removeprefix("next_")
    if space.form is None and isinstance(space.columns[0].levels, range):
        return (
            f"{name!r} is outside the task, whose {kind}s are {space.decode(0)} to "
            f"{space.decode(space.size - 1)}. Names must be listed, in order, as `{kind}s`"
        )
    return f"{name!r} is outside the task, as it is not among its {kind}s"


def _listed(columns: Sequence[str] | pd.DataFrame) -> str:
    shown = [str(name) for name in columns]
    return ", ".join(shown) if len(shown) < 9 else f"{shown[0]} to {shown[-1]} ({len(shown)})"
