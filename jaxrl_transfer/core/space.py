"""What a state or an action is: named columns, each a category or a number. It needs no JAX.

One element has three forms. Its user writes it as a name, a number, a tuple, a dict or an array.
Its *cells* hold one number for each column: the number itself, or a category's place among its
levels. A learner sees its *code*: its place among all elements, or else a vector.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np

from jaxrl_transfer.core.errors import UserError

LARGEST = float(np.finfo(np.float32).max)
MOST_GRID_POINTS = 1024


@dataclasses.dataclass(frozen=True)
class Column:
    """A category, which has `levels`, or else a number.

    Attributes:
        name: Digits alone give a place, and mean that its user has not named it.
        is_grid: The levels are numbers, and any other number counts as the nearest of them.
        bounds: The least and the greatest that a number may be.
    """

    name: str
    levels: Sequence[Any] | None = None
    is_grid: bool = False
    bounds: tuple[float, float] | None = None

    def cell(self, value: Any) -> float:
        """Raises `ValueError`, `TypeError` or `LookupError` for a value that it cannot hold."""
        value = scalar(value)
        if self.levels is None or self.is_grid:
            if not abs(number := float(value)) <= LARGEST:
                raise ValueError(value)
            return number if self.levels is None else int(self.nearest(np.array([number]))[0])
        if isinstance(self.levels, range):
            return self.levels.index(int(value) if value == int(value) else -math.inf)  # type: ignore[arg-type]
        name = str(value) if isinstance(value, bool) else spelling(value)
        return self._places[value if value in self._places else name]

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """[N] the place of the grid's level that is nearest to each value."""
        levels = np.array(self.levels, float)
        return np.searchsorted((levels[1:] + levels[:-1]) / 2, values)

    @functools.cached_property
    def _places(self) -> dict[Any, int]:
        return {level: place for place, level in enumerate(self.levels or ())}


@dataclasses.dataclass(frozen=True)
class Space:
    """The states, or the actions, of a task.

    Attributes:
        form: How an element is written, with a column at each leaf: None for one value,
            {"tuple": [forms]}, {"dict": {key: form}}, or {"shape": [...], "dtype": name}.
        coding: "index" counts the elements, with the last column changing fastest. "vector" is the
            numbers, with each category one-hot. "cells" leaves the cells as they are, and gives -1
            for a level that is not listed.
    """

    columns: tuple[Column, ...]
    form: Any = None
    coding: Literal["index", "vector", "cells"] = "index"

    @classmethod
    def of(cls, levels: int | Sequence[Any]) -> Self:
        """One category, with these levels, or this many counted from 0."""
        return cls((Column("0", range(levels) if isinstance(levels, int) else levels),))

    @classmethod
    def vector(cls, shape: Sequence[int], dtype: str = "float64") -> Self:
        columns = tuple(Column(str(place)) for place in range(math.prod(shape)))
        return cls(columns, {"shape": list(shape), "dtype": dtype}, "vector")

    @classmethod
    def box(cls, low: Any, high: Any, dtype: str = "float32") -> Self:
        """Continuous actions: arrays from `low` to `high`."""
        low, high = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
        if not (low.size and (np.abs([low, high]) <= LARGEST).all() and (low < high).all()):
            raise UserError(
                f"Continuous actions need finite bounds with low below high, not {low} to {high}."
            )
        pairs = enumerate(zip(low.ravel().tolist(), high.ravel().tolist(), strict=True))
        columns = tuple(Column(str(place), bounds=pair) for place, pair in pairs)
        return cls(columns, {"shape": list(low.shape), "dtype": dtype}, "vector")

    @classmethod
    def grid(cls, low: Any, high: Any, levels: int | None, dtype: str = "float32") -> Self:
        """Every mix of so many even steps from `low` to `high`, both included."""
        if not isinstance(levels, int | np.integer) or levels < 2:
            raise UserError(
                "This task has continuous actions. To put them on a grid, set action_levels to a "
                "whole number of at least 2."
            )
        low, high = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
        if not np.isfinite([low, high]).all():
            raise UserError(
                f"action_levels needs finite bounds on the actions, not {low} to {high}."
            )
        if int(levels) ** low.size > MOST_GRID_POINTS:
            raise UserError(
                f"action_levels = {levels} on {low.size} coordinates makes more than "
                f"{MOST_GRID_POINTS:,} actions."
            )
        axes = np.linspace(low.ravel(), high.ravel(), levels).T
        axes = axes if np.dtype(dtype).kind == "f" else axes.round()
        columns = (Column(str(place), axis.tolist(), True) for place, axis in enumerate(axes))
        return cls(tuple(columns), {"shape": list(low.shape), "dtype": dtype})

    @classmethod
    def product(cls, parts: "Sequence[Space] | dict[str, Space]") -> Self:
        """Tuples or dicts of the parts' elements. A dict's keys name its columns."""
        keyed = parts if isinstance(parts, dict) else {str(at): x for at, x in enumerate(parts)}
        columns = tuple(
            dataclasses.replace(x, name=key if len(part.columns) == 1 else f"{key}_{x.name}")
            for key, part in keyed.items()
            for x in part.columns
        )
        forms = {key: part.form for key, part in keyed.items()}
        form = {"dict": forms} if isinstance(parts, dict) else {"tuple": list(forms.values())}
        return cls(columns, form, "index" if all(x.levels for x in columns) else "vector")

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def named(self, names: Sequence[str]) -> Self:
        renamed = (dataclasses.replace(x, name=y) for x, y in zip(self.columns, names, strict=True))
        return self.replace(columns=tuple(renamed))

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @functools.cached_property
    def is_named(self) -> bool:
        """Whether its user has named any column."""
        return not all(name.replace("_", "").isdecimal() for name in self.names)

    @property
    def is_finite(self) -> bool:
        return self.coding == "index"

    @functools.cached_property
    def sizes(self) -> list[int]:
        """How many levels each column has; 0 for a number."""
        return [len(column.levels or ()) for column in self.columns]

    @functools.cached_property
    def size(self) -> int:
        """How many elements there are; 0 if a column is a number."""
        return math.prod(self.sizes)

    @functools.cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The least and the greatest element of a `box`."""
        if self.columns[0].bounds is None:
            return None
        low, high = np.array([x.bounds for x in self.columns]).T.reshape(2, *self.form["shape"])
        return low, high

    def is_outside(self, codes: np.ndarray) -> np.ndarray:
        """[...] whether `codes` [..., width] pass any bounds by more than rounding."""
        if self.bounds is None:
            return np.zeros(codes.shape[:-1], bool)
        low, high = map(np.ravel, self.bounds)
        slack = 1e-4 * (high - low) + 1e-6 * np.abs(high)
        return ((codes < low - slack) | (codes > high + slack)).any(-1)

    @functools.cached_property
    def width(self) -> int:
        """Of `features`."""
        return sum(size or 1 for size in self.sizes)

    def encode(self, element: Any, kind: str) -> Any:
        """An element's code. `kind`, "state" or "action", is for the message that refuses it."""
        try:
            code = self._encoded(scalar(element))
        except (ValueError, TypeError, LookupError, OverflowError):
            raise UserError(self._refusal(element, kind)) from None
        if self.bounds is not None and self.is_outside(code):
            raise UserError(f"The {kind} {element!r} is outside its bounds, {self.told}.")
        return code

    def matches(self, other: "Space") -> bool:
        """Whether two spaces of actions have as many elements, or the same bounds."""
        if self.bounds and other.bounds and self.width == other.width:
            return np.allclose(np.ravel(self.bounds), np.ravel(other.bounds))
        return self.size == other.size > 0

    @property
    def told(self) -> str:
        """Its bounds, or how many elements it has."""
        return "{} to {}".format(*self.bounds) if self.bounds else str(self.size)

    def codes(self, cells: np.ndarray) -> np.ndarray:
        """[N, ...] from `cells` [N, columns]."""
        if self.coding == "index":
            return np.ravel_multi_index(tuple(cells.T.astype(np.int64)), self.sizes)  # type: ignore[return-value]
        return cells if self.coding == "cells" else self._one_hot(list(cells.T))

    def features(self, codes: Any) -> Any:
        """[N, width] for codes [N, ...] in NumPy or JAX: the numbers, and each category one-hot."""
        if self.coding == "vector":
            return codes.reshape(len(codes), -1)
        return self._one_hot(self._digits(codes) if self.is_finite else list(codes.T))

    def decode(self, code: Any) -> Any:
        """The element of a finite space, or of a `box`, that has this code."""
        if self.bounds is not None:
            return np.array(code, self.form["dtype"]).reshape(self.form["shape"])[()]
        levels = (x.levels[at] for x, at in zip(self.columns, self._digits(code), strict=True))  # type: ignore[index]
        return _written(self.form, levels)

    def to_json(self) -> dict[str, Any]:
        def plain(levels: Any) -> Any:
            return {"range": [levels.start, levels.stop]} if isinstance(levels, range) else levels

        columns = [[x.name, plain(x.levels), x.is_grid, x.bounds] for x in self.columns]
        return {"columns": columns, "form": self.form, "coding": self.coding}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        columns = (
            Column(name, range(*x["range"]) if isinstance(x, dict) else x, grid, ends and (*ends,))
            for name, x, grid, ends in stored["columns"]
        )
        return cls(tuple(columns), stored["form"], stored["coding"])

    def _encoded(self, element: Any) -> Any:
        if self.coding == "vector" and (vector := self._as_vector(element)) is not None:
            return vector
        if self.is_finite and self._is_number_of_a_mix(element):
            return range(self.size).index(element)
        values = self._values(element)
        cells = [self._cell(x, value) for x, value in zip(self.columns, values, strict=True)]
        if self.is_finite:
            steps = zip(cells, self.sizes, strict=True)
            return functools.reduce(lambda code, step: code * step[1] + step[0], steps, 0)
        return self.codes(np.array([cells], float))[0]

    def _as_vector(self, element: Any) -> np.ndarray | None:
        """A copy of an array that is a code already, since its owner may write over it."""
        if hasattr(element, "keys"):
            return None
        try:
            vector = np.array(element, float)
        except (TypeError, ValueError):
            return None
        if vector.shape not in ((self.width,), tuple((self.form or {}).get("shape", ()))):
            return None
        if vector.size != self.width:
            return None
        if not (np.abs(vector) <= LARGEST).all():
            raise ValueError(element)
        return vector.ravel()

    def _is_number_of_a_mix(self, element: Any) -> bool:
        has_parts = self.form is not None and self.form.get("shape") != []
        return has_parts and isinstance(element, int) and not self.columns[0].is_grid

    def _cell(self, column: Column, value: Any) -> Any:
        try:
            return column.cell(value)
        except (ValueError, TypeError, LookupError):
            if isinstance(value, str) and len(self.columns) > 1 and is_number(value):
                return self._cell(column, float(value))  # a part of a name such as "(3, winter)"
            if self.coding == "cells" and column.levels and _is_new_level(value, column.levels):
                return -1
            raise

    def _values(self, element: Any) -> list[Any]:
        """One for each column."""
        if hasattr(element, "keys"):  # a dict or a pandas Series
            if (keys := (self.form or {}).get("dict")) and all(key in element for key in keys):
                return list(_leaves(self.form, element))
            if self.is_named and all(name in element for name in self.names):
                return [element[name] for name in self.names]
            if not isinstance(element, dict):
                if self.is_named and any(isinstance(key, str) for key in element.index):
                    raise KeyError(self.names)
                element = tuple(element)
        if isinstance(element, str) and len(self.columns) > 1:
            return [part.strip() for part in element.strip("()").split(",")]
        if self.form is None and isinstance(element, tuple | list | np.ndarray):
            return [element[0] if len(element) == 1 else joined([*map(spelling, element)])]
        if isinstance(element, tuple | list | np.ndarray) and "dict" in self.form:
            return list(element)
        return list(_leaves(self.form, element))

    def _refusal(self, element: Any, kind: str) -> str:
        if not any(self.sizes) and not self.is_named:
            shape = tuple(self.form["shape"]) if "shape" in (self.form or {}) else (self.width,)
            return f"Each {kind} must be finite numbers of shape {shape}, not {element!r}."
        refusal = f"{element!r} is not one of the agent's {kind}s"
        if self.is_named:
            return f"{refusal}, which have the columns {', '.join(self.names[:40])}."
        if self.is_finite:
            return f"{refusal}, which go from {self.decode(0)!r} to {self.decode(self.size - 1)!r}."
        return f"{refusal}."

    def _digits(self, code: Any) -> list[Any]:
        digits = []
        for size in reversed(self.sizes[1:]):
            code, digit = divmod(code, size)
            digits.append(digit)
        return [code, *reversed(digits)]

    def _one_hot(self, cells: list[Any]) -> Any:
        xp = cells[0].__array_namespace__()
        parts = (
            1.0 * (x[:, None] == xp.arange(size)) if size else x[:, None]
            for x, size in zip(cells, self.sizes, strict=True)
        )
        return xp.concat(list(parts), axis=1)


def scalar(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's own; anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def spelling(value: Any) -> str:
    """A level as text. A number has one spelling: 3.0 is "3"."""
    value = scalar(value)
    if isinstance(value, numbers.Real) and float(value).is_integer():
        return str(int(value))  # type: ignore[call-overload]
    return str(value)


def joined(parts: Sequence[str]) -> str:
    """The name of an element of several columns, such as "(3, winter)"."""
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"


def _is_new_level(value: Any, levels: Sequence[Any]) -> bool:
    """Whether it could be a level, and is not a known one in another case or with other spaces."""
    if not isinstance(value, str | int):
        return False
    plain = "".join(str(value).casefold().split())
    return bool(plain) and all(plain != "".join(str(x).casefold().split()) for x in levels)


def _leaves(form: Any, element: Any) -> Iterator[Any]:
    if form is None:
        yield element
    elif "shape" in form:
        yield from np.reshape(element, math.prod(form["shape"])).tolist()
    elif "dict" in form:
        for key, part in form["dict"].items():
            yield from _leaves(part, element[key])
    else:
        for part, value in zip(form["tuple"], element, strict=True):
            yield from _leaves(part, value)


def _written(form: Any, values: Iterator[Any]) -> Any:
    if form is None:
        return next(values)
    if "shape" in form:
        listed = [next(values) for _ in range(math.prod(form["shape"]))]
        return np.array(listed, form["dtype"]).reshape(form["shape"])
    if "dict" in form:
        return {key: _written(part, values) for key, part in form["dict"].items()}
    return tuple(_written(part, values) for part in form["tuple"])
