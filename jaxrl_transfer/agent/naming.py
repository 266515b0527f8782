"""The user's states or actions, and the numbers from 0 that a learner knows them by."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np

from jaxrl_transfer.agent.checks import finite_array, scalar, whole
from jaxrl_transfer.core import sizes
from jaxrl_transfer.core.errors import UserError


class Numbering:
    """Subclasses are dataclasses of JSON values, so that a saved agent keeps them."""

    @property
    def size(self) -> int:
        raise NotImplementedError

    def name(self, number: int) -> Any:
        raise NotImplementedError

    def number(self, name: Any, kind: str) -> int:
        """`kind` is "state" or "action", for the message that refuses an unknown name."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Counted(Numbering):
    """Whole numbers from `start`."""

    count: int
    start: int = 0

    @property
    def size(self) -> int:
        return self.count

    def name(self, number: int) -> int:
        return self.start + number

    def number(self, name: Any, kind: str) -> int:
        if type(name) is not int or not 0 <= name - self.start < self.count:
            name = whole(name, kind, self.start, self.start + self.count - 1)
        return name - self.start


@dataclasses.dataclass(frozen=True)
class Named(Numbering):
    names: list[str | int]

    @property
    def size(self) -> int:
        return len(self.names)

    def name(self, number: int) -> str | int:
        return self.names[number]

    def number(self, name: Any, kind: str) -> int:
        name = scalar(name)
        if not isinstance(name, str | numbers.Real) or name not in self._numbers:
            raise UserError(f"{name!r} is not one of the agent's {kind}s.")
        return self._numbers[name]

    @functools.cached_property
    def _numbers(self) -> dict[Any, int]:
        return {name: number for number, name in enumerate(self.names)}


@dataclasses.dataclass(frozen=True)
class Product(Numbering):
    """Every mix of some discrete parts, the last changing fastest. Each also goes by its number.

    An element is a dict with `keys`, an array of `shape` and `dtype`, or else a tuple.
    """

    parts: "list[Counted | Product]"
    keys: list[str] | None = None
    shape: list[int] | None = None
    dtype: str | None = None

    @functools.cached_property
    def size(self) -> int:
        return math.prod(part.size for part in self.parts)

    @property
    def leaves(self) -> list[Counted]:
        return [x for part in self.parts for x in getattr(part, "leaves", [part])]

    def name(self, number: int) -> Any:
        names: list[Any] = []
        for part in reversed(self.parts):
            number, digit = divmod(number, part.size)
            names.insert(0, part.name(digit))
        if self.keys is not None:
            return dict(zip(self.keys, names, strict=True))
        return (
            tuple(names) if self.shape is None else np.array(names, self.dtype).reshape(self.shape)
        )

    def number(self, name: Any, kind: str) -> int:
        if self.shape != [] and isinstance(scalar(name), numbers.Integral):
            return whole(name, kind, 0, self.size - 1)
        number = 0
        try:
            names = name if self.shape is None else np.ravel(name).tolist()
            names = names if self.keys is None else [name[key] for key in self.keys]
            for part, digit in zip(self.parts, map(scalar, names), strict=True):
                digit = int(digit) if isinstance(digit, bool) else digit
                number = number * part.size + part.number(digit, kind)
        except (TypeError, ValueError, LookupError):
            raise UserError(
                f"{name!r} is not one of the agent's {kind}s, which go from {self.name(0)!r} to "
                f"{self.name(self.size - 1)!r}."
            ) from None
        return number


@dataclasses.dataclass(frozen=True)
class Levels(Numbering):
    """Continuous actions on an even grid [A, *shape]. Any other counts as the nearest of them."""

    grid: list[Any]
    dtype: str

    @property
    def size(self) -> int:
        return len(self.grid)

    def name(self, number: int) -> np.ndarray:
        return np.array(self.grid[number], self.dtype)

    def number(self, name: Any, kind: str) -> int:
        point = finite_array(name)
        if point is None or point.size != self.points.shape[1]:
            raise UserError(f"An action must be finite, and like {self.name(0)!r}, not {name!r}.")
        return int(self.nearest(point.reshape(1, -1))[0])

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """[N] the numbers for `points` [N, d]."""
        low, high = self.points[[0, -1]]
        levels = round(self.size ** (1 / len(low)))
        share = (points.clip(low, high) - low) / np.where(high > low, high - low, 1)
        digits = np.rint(share * (levels - 1)).astype(int)
        return np.ravel_multi_index(tuple(digits.T), [levels] * len(low))

    @functools.cached_property
    def points(self) -> np.ndarray:
        """[A, d]"""
        return np.reshape(self.grid, (self.size, -1))


Names = int | Sequence[str | int] | Numbering
"""How many there are, counted from 0, or a name for each."""


def numbering(given: Any, kind: str) -> Numbering:
    """From what the user gave as `states` or `actions`."""
    if isinstance(given, Numbering):
        return given
    if isinstance(scalar(given), str) or not isinstance(scalar(given), Iterable):
        return Counted(whole(given, f"{kind}s", 1))
    if isinstance(given, Sized):
        count = (given.stop - given.start) // given.step if type(given) is range else len(given)
        sizes.check_product(sizes.MOST_PAIRS, **{f"{kind}s": count})
    names = [checked_name(name, f"Each of the {kind}s") for name in given]
    if len(set(names)) != len(names) or not names:
        raise UserError(f"{kind}s must list at least one name, and none twice.")
    return Named(names)


def checked_name(name: Any, what: str) -> str | int:
    """A name that a saved agent can hold."""
    name = scalar(name)
    name = int(name) if isinstance(name, float) and name.is_integer() else name
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise UserError(f"{what} must be text or a whole number, not {name!r}.")
    return name


def to_json(names: Numbering) -> Any:
    match names:
        case Counted(count, 0):
            return count
        case Named(listed):
            return listed
    fields = {field.name: getattr(names, field.name) for field in dataclasses.fields(names)}  # type: ignore[arg-type]
    if isinstance(names, Product):
        fields["parts"] = [to_json(part) for part in names.parts]
    return fields


def from_json(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return Counted(stored) if isinstance(stored, int) else Named(stored)
    if "parts" in stored:
        return dataclasses.replace(Product(**stored), parts=[*map(from_json, stored["parts"])])
    return Levels(**stored) if "grid" in stored else Counted(**stored)
