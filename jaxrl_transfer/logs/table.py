"""A log's columns as some file held them, and their conversion to numbers, flags and names.

Every format is read into a `LogTable`, so that all of them are checked by the same code.
"""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl_transfer.core.errors import UserError

REQUIRED = ("state", "action", "reward", "next_state")
OPTIONAL = ("episode", "step", "terminated", "truncated")

# Spreadsheets write TRUE and FALSE in the language of their menus.
_TRUE = "1 true t yes y wahr vrai verdadero verdadeiro vero waar sant prawda"
_FALSE = "0 false f no n falsch faux falso onwaar falskt fałsz"
_FLAGS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
_GROUPING = " '\u00a0\u202f\u2019"


def column_name(header: object) -> str | None:
    """The log column that a header means, whatever its case and spacing; None for any other."""
    letters = re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(header)).casefold())
    if vector := re.fullmatch(r"(next)?state([0-9]{1,6})", letters):
        return f"{'next_' if vector[1] else ''}state_{int(vector[2])}"
    return next((name for name in REQUIRED + OPTIONAL if name.replace("_", "") == letters), None)


def find_columns(origin: str, headers: Iterable[object]) -> dict[str, int]:
    """The position of each log column. Refuses a missing or repeated one."""
    headers = list(headers)
    found: dict[str, int] = {}
    for position, name in enumerate(map(column_name, headers)):
        if name in found:
            raise UserError(
                f"{origin} has the column {name!r} twice: as {headers[found[name]]!r} in position "
                f"{found[name] + 1}, and as {headers[position]!r} in position {position + 1}."
            )
        if name:
            found[name] = position
    vector = [name for name in found if name[-1].isdigit()]
    needed = list(REQUIRED)
    if "state" in found or not vector:
        found = {name: position for name, position in found.items() if name not in vector}
    else:
        size = 1 + max(int(name.rpartition("_")[2]) for name in vector)
        needed = ["action", "reward"] + [
            f"{x}state_{i}" for x in ("", "next_") for i in range(size)
        ]
    if missing := [name for name in needed if name not in found]:
        seen = ", ".join(repr(str(header)[:40]) for header in headers[:20] if str(header).strip())
        raise UserError(
            f"{origin} has no column {', '.join(map(repr, missing[:4]))}. Its columns are: {seen}."
        )
    return found


def tidy_name(value: object) -> str:
    """A state or action as text. Stray spaces are not part of it, and 3.0 is 3."""
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    whole = re.fullmatch(r"(-?[0-9]+)\.00?", text)  # 1.000 may be a thousand, so it stays
    return whole[1] if whole else text


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where rows came from. `place` words a row's index as its author would count it."""

    name: str
    place: Callable[[int], str] = "row {} (counting from 0)".format

    def error(self, row: int | np.integer, column: str, reason: str) -> UserError:
        return UserError(f"{self.name}, {self.place(int(row))}, column {column!r}: {reason}.")


@dataclasses.dataclass(frozen=True)
class LogTable:
    """Attributes:
    ignored: Headers of the other columns.
    usual_mark: The decimal mark to assume in a cell such as 1,234 if no other cell shows it.
    """

    origin: Origin
    columns: dict[str, pa.ChunkedArray]
    ignored: tuple[str, ...] = ()
    usual_mark: str = "."

    def take_numbers(self, name: str) -> np.ndarray:
        """[N] finite float64. Like the other `take` methods, it frees the column."""
        cells = self._take(name)
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            numbers = self._parse(name, cells)
        else:
            try:
                numbers = cells.cast(pa.float64(), safe=False).to_numpy()
            except pa.ArrowException:
                raise self.origin.error(0, name, f"{cells.type} is not a number") from None
        wrong = ~(np.abs(numbers) <= np.finfo(np.float32).max)
        self._refuse(name, cells, wrong, "is not a finite number")
        return numbers

    def take_names(self, name: str) -> pd.Categorical:
        """[N] names as text."""
        codes, values = self.take_codes(name)
        merged, names = pd.factorize(np.array([tidy_name(x) for x in values.to_pylist()], object))
        return pd.Categorical.from_codes(merged.astype(np.int32)[codes], pd.Index(names, object))

    def take_flags(self, name: str) -> np.ndarray:
        """[N] booleans."""
        words = self.take_names(name)
        meanings = [_FLAGS.get(tidy_name(x.replace(",", ".")).casefold()) for x in words.categories]
        if None in meanings:
            row = np.argmax(words.codes == meanings.index(None))
            raise self.origin.error(int(row), name, f"{words[row]!r} is not TRUE, FALSE, 1 or 0")
        return np.array(meanings)[words.codes]

    def take_codes(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """[N] indices into the column's distinct values, which are in order of appearance."""
        cells = self._take(name)
        if pa.types.is_dictionary(cells.type):  # its dictionary may list values that no row has
            cells = cells.cast(cells.type.value_type)
        if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            cells = pc.utf8_trim_whitespace(cells)
            self._refuse_empty(name, pc.equal(cells, ""))
        elif pa.types.is_floating(cells.type):
            self._refuse_empty(name, pc.is_nan(cells))
        elif pa.types.is_nested(cells.type):
            raise self.origin.error(0, name, f"{cells.type} is not a name or a whole number")
        coded = cells.dictionary_encode().combine_chunks()
        values = coded.dictionary
        if pa.types.is_float32(values.type):  # as Python floats, 0.1 would gain digits
            values = pa.array(values.to_numpy().astype(str))
        return coded.indices.to_numpy(), values

    def _take(self, name: str) -> pa.ChunkedArray:
        cells = self.columns.pop(name)
        self._refuse_empty(name, cells.is_null())
        return cells

    def _parse(self, name: str, cells: pa.ChunkedArray) -> np.ndarray:
        """Numbers with a decimal point or comma, whichever makes sense of the whole column."""
        text = pc.utf8_trim_whitespace(cells)
        self._refuse_empty(name, pc.equal(text, ""))
        if self.usual_mark == ".":
            try:
                return text.cast(pa.float64()).to_numpy()
            except pa.ArrowInvalid:
                pass
        text = pc.replace_substring(text, "\u2212", "-")  # the typographic minus
        fits = {mark: pc.match_substring_regex(text, _number(mark)).to_numpy() for mark in ".,"}
        mark = max(fits, key=lambda mark: (fits[mark].sum(), mark == self.usual_mark))
        other = "," if mark == "." else "."
        if not fits[mark].all() and fits[other][fits[mark].argmin()]:
            self._refuse(name, cells, ~fits[mark], f"has another decimal mark than {mark!r}")
        self._refuse(name, cells, ~fits[mark], "is not a finite number")
        if fits[other].all():
            self._refuse(
                name,
                cells,
                pc.match_substring(text, other).to_numpy(),
                f"is ambiguous: {other!r} may mark decimals or thousands. Save the column without "
                "thousands separators, or with another number of decimals",
            )
        text = pc.replace_substring_regex(text, f"[{other}{_GROUPING}]", "")
        return pc.replace_substring(text, mark, ".").cast(pa.float64()).to_numpy()

    def _refuse_empty(self, name: str, empty: pa.ChunkedArray) -> None:
        if (row := pc.index(empty, True).as_py()) >= 0:
            raise self.origin.error(row, name, "the cell is empty")

    def _refuse(self, name: str, cells: pa.ChunkedArray, wrong: np.ndarray, reason: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise self.origin.error(row, name, f"{str(cells[row].as_py())[:60]!r} {reason}")


def _number(mark: str) -> str:
    """A pattern for numbers with this decimal mark, whose thousands may be grouped."""
    group = f"[{',' if mark == '.' else '.'}{_GROUPING}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
