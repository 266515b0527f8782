"""A file's columns by role. Every form of log is read into one, so one code checks them all."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.names import split_names, tidy_name
from jaxrl_transfer.logs.origin import Origin
from jaxrl_transfer.logs.roles import IN_PARTS, Expected, letters
from jaxrl_transfer.logs.spreadsheet.cells import Cells


@dataclasses.dataclass(frozen=True)
class LogTable:
    """Attributes:
    columns: The parts of each role. Taking a role frees them.
    ignored: Headers of the other columns.
    """

    origin: Origin
    columns: dict[str, list[Cells]]
    rows: int
    ignored: tuple[str, ...]
    expected: Expected

    @classmethod
    def of(
        cls,
        origin: Origin,
        headers: Sequence[str],
        roles: Mapping[str, list[int]],
        cells: Mapping[int, Any],
        expected: Expected,
        mark: str = ".",
    ) -> Self:
        """From `find_columns`'s roles, and the Arrow, pandas or NumPy columns at those places."""
        first = roles["state"][0]
        for place, column in cells.items():
            if len(column) != len(cells[first]):
                raise UserError(
                    f"{origin.name}: column {headers[place]!r} has {len(column)} rows, "
                    f"but {headers[first]!r} has {len(cells[first])}."
                )
        if not len(cells[first]):
            raise UserError(f"{origin.name} has no rows below its header.")
        named = {role: ", ".join(headers[x].strip() for x in at) for role, at in roles.items()}
        origin, columns = dataclasses.replace(origin, headers=named), {}
        for role, places in roles.items():
            parts = [x for at in places for x in _parts(origin, headers[at].strip(), cells[at])]
            if len(parts) > 1 and role not in IN_PARTS:
                raise origin.error(0, role, f"it has {len(parts)} entries, not one")
            columns[role] = [Cells(origin, name, values) for name, values in parts]
        paid = (columns[role][0] for role in ("reward", "cost", "arrival_reward") if role in named)
        shown = next((part.shown_mark() for part in paid), None)
        marks: Any = {"mark": shown or mark, "is_mark_proved": shown is not None}
        columns = {k: [dataclasses.replace(x, **marks) for x in v] for k, v in columns.items()}
        ignored = tuple(x for place, x in enumerate(headers) if x.strip() and place not in cells)
        return cls(origin, columns, len(cells[first]), ignored, expected)

    def has(self, role: str) -> bool:
        """Whether the log has this role, even if its cells have been taken."""
        return role in self.origin.headers

    def is_stated(self, role: str) -> bool:
        """Whether its user, and not its header alone, gave a column this role."""
        chosen = self.expected.chosen.get(role)
        return bool(chosen) and letters(chosen) == letters(self.origin.headers.get(role))

    def take(self, role: str) -> Cells:
        return self.columns.pop(role)[0]

    def take_flags(self, role: str) -> np.ndarray | None:
        return self.take(role).flags(unless_meant(role)) if self.has(role) else None

    def take_frame(self, role: str) -> pd.DataFrame:
        """A state or an action, as columns that each hold numbers or names."""
        parts = self.columns.pop(role)
        frame: dict[str, Any] = {}
        count = len(parts)
        while parts:
            cells = parts.pop(0)
            values, name = cells.typed(), cells.name + "'" * (cells.name in frame)
            if isinstance(values, pd.Categorical):
                if count > 1 and set(values.categories) <= {"False", "True"}:
                    values = np.asarray(values == "True", np.int8)
                elif (numbers := split_names(values, only_numbers=True)) is not None:
                    frame |= {f"{name}_{at}": part for at, part in enumerate(numbers)}
                    continue
            frame[name] = values
        return pd.DataFrame(frame, copy=False)


def unless_meant(role: str) -> str:
    """The cure for a column that was given a role by its header alone."""
    return f"If this column means something else, pass --column {role}= to leave it out"


def _parts(origin: Origin, header: str, values: Any) -> list[tuple[str, Any]]:
    """A column for each entry of cells that hold arrays or records; else the cells themselves."""
    try:
        found = list(_entries(origin, header, values, ()))
    except UserError:
        raise
    except (pa.ArrowException, ValueError, TypeError, KeyError, OverflowError) as error:
        raise UserError(f"{origin.name}, column {header!r} cannot be read: {error}.") from None
    if not found:
        raise origin.error(0, header, "it has no entries")
    if len(found) == 1 and not any(isinstance(step, str) for step in found[0][0]):
        return [(header, found[0][1])]
    # A record's keys are names by themselves.
    paths = (path if isinstance(path[0], str) else (header, *path) for path, _ in found)
    return [("_".join(map(str, path)), x) for path, (_, x) in zip(paths, found, strict=True)]


def _entries(origin: Origin, header: str, values: Any, path: tuple[Any, ...]) -> Iterator[Any]:
    parts = _python_parts(values) if isinstance(values, pd.Series | np.ndarray) else None
    if parts is None:
        values = _as_arrow(values)
        if pa.types.is_struct(values.type):
            parts = dict(sorted(zip(values.type.names, values.flatten(), strict=True)))
        elif pa.types.is_nested(values.type):
            sizes = np.asarray(pc.list_value_length(values).fill_null(-1))
            short = (sizes >= 0) & (sizes < sizes.max())
            origin.refuse(short, header, f"it has fewer than the {sizes.max()} entries of others")
            parts = {at: pc.list_element(values, at) for at in range(sizes.max())}
        else:
            yield path, values
            return
    for key, part in parts.items():
        yield from _entries(origin, header, part, (*path, key))


def _python_parts(values: Any) -> dict[Any, Any] | None:
    """Of what Arrow does not convert: arrays of several axes, and tuples and dicts of any mix."""
    if values.ndim > 1:
        return dict(enumerate(values.reshape(len(values), -1).T))
    if values.dtype != object or not (given := pd.notna(values)).any():
        return None
    cells, index = np.asarray(values)[given], np.flatnonzero(given)
    if all(isinstance(cell, dict) for cell in cells):
        table = pd.DataFrame(list(cells), index).sort_index(axis=1).rename(columns=str)
    elif all(isinstance(cell, np.ndarray) and cell.dtype != object for cell in cells):
        table = pd.DataFrame(np.stack(list(cells)).reshape(len(cells), -1), index)
    elif all(isinstance(cell, tuple | list | np.ndarray) for cell in cells):
        table = pd.DataFrame([list(cell) for cell in cells], index)
    else:
        return None
    return dict(table.reindex(range(len(values))).items())


def _as_arrow(values: Any) -> Any:
    """With no dictionary, view or extension type, for which few of Arrow's functions work."""
    if isinstance(values, np.ndarray):
        values = pd.Series(values.astype(str) if values.dtype.kind == "S" else values)
    if isinstance(values, pd.Series):
        if isinstance(values.dtype, pd.CategoricalDtype):
            levels = _as_arrow(pd.Series(values.cat.categories))
            return levels.take(pa.array(values.cat.codes, mask=values.isna().to_numpy()))
        if values.dtype == object or isinstance(values.dtype, pd.PeriodDtype | pd.IntervalDtype):
            values = values.astype(object).map(_as_text, na_action="ignore")
        values = pa.table({"cells": pa.array(values, from_pandas=True)}).column(0)
    kind = values.type
    if pa.types.is_dictionary(kind):
        chunks = (
            _as_arrow(pa.chunked_array([x.dictionary])).take(x.indices) for x in values.chunks
        )
        return pa.chunked_array([part for chunk in chunks for part in chunk.chunks])
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name.startswith("pandas."):
            return _as_arrow(values.to_pandas())
        return _as_arrow(pa.chunked_array([chunk.storage for chunk in values.chunks]))
    plainer = {"string_view": "large_string", "null": "string", "halffloat": "float"}
    plainer |= dict.fromkeys(["binary_view", "large_binary"], "binary")
    return values.cast(plainer[str(kind)]) if str(kind) in plainer else values


def _as_text(cell: Any) -> str:
    if isinstance(cell, tuple | list | np.ndarray):
        return tidy_name(cell)
    if isinstance(cell, pd.Period) and not re.fullmatch(r"[\d\-: ]+", str(cell)):
        return str(cell.start_time.date())  # a week or a quarter, as a date that can be read
    return cell.hex() if isinstance(cell, bytes) else str(cell)
