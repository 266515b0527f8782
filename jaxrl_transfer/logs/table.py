"""A log's columns as some file held them, and their conversion to numbers, flags and names.

Every format is read into a `LogTable`, so that all of them are checked by the same code.
"""

import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.columns import IN_PARTS
from jaxrl_transfer.logs.names import coded, tidy_column, tidy_name

SAMPLED_CELLS = 200
"""This many of a column's first cells show what kind of thing it holds."""

# Spreadsheets write TRUE and FALSE in the language of their menus.
_TRUE = "1 true t yes y wahr vrai verdadero verdadeiro vero waar sant prawda"
_FALSE = "0 false f no n falsch faux falso onwaar falskt fałsz"
_FLAGS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
_GROUPING = " '\u00a0\u202f\u2019"


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where rows came from.

    Attributes:
        place: Words a row's index as its author would count it.
        headers: The author's header for each column of a `LogTable`.
    """

    name: str
    place: Callable[[int], str] = "row {} (counting from 0)".format
    headers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def error(self, row: int | np.integer, column: str, reason: str) -> UserError:
        header = self.headers.get(column, column)
        return UserError(f"{self.name}, {self.place(int(row))}, column {header!r}: {reason}.")

    def among(self, kept: np.ndarray) -> Self:
        """The origin of the rows that this mask keeps."""
        return dataclasses.replace(self, place=lambda row: self.place(np.flatnonzero(kept)[row]))


@dataclasses.dataclass(frozen=True)
class LogTable:
    """Attributes:
    columns: By role or, where a role has several or holds arrays, as state_0, state_1, ...
    ignored: Headers of the other columns.
    usual_mark: The decimal mark to assume in a cell such as 1,234 if no other cell shows it.
    """

    origin: Origin
    columns: dict[str, pa.ChunkedArray]
    rows: int
    ignored: tuple[str, ...]
    usual_mark: str

    @classmethod
    def of(
        cls,
        origin: Origin,
        headers: Sequence[str],
        roles: Mapping[str, list[int]],
        cells: Mapping[int, pa.ChunkedArray],
        usual_mark: str = ".",
    ) -> Self:
        """From `find_columns`'s roles, and the cells at those positions."""
        rows = len(cells[roles["state"][0]])
        for place, column in cells.items():
            if len(column) != rows:
                raise UserError(
                    f"{origin.name}: column {headers[place]!r} has {len(column)} rows, "
                    f"but {headers[roles['state'][0]]!r} has {rows}."
                )
        if not rows:
            raise UserError(f"{origin.name} has no rows below its header.")
        columns, named = {}, {}
        for role, places in roles.items():
            parts = [
                (headers[x], part)
                for x in places
                for part in _entries(origin, headers[x], cells[x])
            ]
            if len(parts) > 1 and role not in IN_PARTS:
                raise origin.error(0, parts[0][0], f"it has {len(parts)} entries, not one")
            # One number is a vector if it is kept as one: as state_0, or as a fraction in an array.
            in_array = pa.types.is_nested(cells[places[0]].type)
            vector = role.endswith("state") and (
                headers[places[0]].endswith("_0")
                or (in_array and pa.types.is_floating(parts[0][1].type))
            )
            named[role] = ", ".join(headers[place].strip() for place in places)
            for index, (header, part) in enumerate(parts):
                key = f"{role}_{index}" if len(parts) > 1 or vector else role
                columns[key], named[key] = part, header.strip()
        ignored = tuple(x for place, x in enumerate(headers) if x.strip() and place not in cells)
        return cls(dataclasses.replace(origin, headers=named), columns, rows, ignored, usual_mark)

    def has(self, role: str) -> bool:
        """Whether the log has this role, even if its cells have been taken."""
        return role in self.origin.headers

    def parts(self, role: str) -> list[str]:
        """The columns that make up a role."""
        return [key for key in self.columns if role in (key, key.rstrip("0123456789")[:-1])]

    def holds_numbers(self, name: str) -> bool:
        """Whether most of its first cells are numbers, so that any other cell is a mistake."""
        cells = _plain(self.columns[name][:SAMPLED_CELLS])
        if not _is_text(cells):
            return not pa.types.is_temporal(cells.type)
        text = pc.utf8_trim_whitespace(cells).fill_null("")
        pattern = "|".join(map(_number, ".,"))
        return pc.match_substring_regex(text, pattern).to_numpy().mean() > 0.5

    def holds_measures(self, name: str) -> bool:
        """Whether it holds numbers, other than ids that are too long for float32 to tell apart."""
        cells = _plain(self.columns[name][:SAMPLED_CELLS]).to_pylist()
        ids = all(re.fullmatch(r"-?[0-9]{8,}", str(cell).strip()) for cell in cells)
        return self.holds_numbers(name) and not ids

    def refuse_grouped(self, name: str) -> None:
        """Refuse a cell such as 1.200 among whole numbers, which may be a thousand times that."""
        if _is_text(cells := _plain(self.columns[name])):
            grouped = pc.match_substring_regex(cells, r"^\s*[1-9]\d{0,2}\.\d{3}\s*$")
            pointed = pc.match_substring(cells, ".")
            if pc.all(pc.equal(grouped, pointed)).as_py() and not pc.all(pointed).as_py():
                wrong = grouped.fill_null(False).to_numpy()
                self._refuse(name, cells, wrong, "is ambiguous. Save it without the separator")

    def is_zero(self, name: str) -> np.ndarray:
        """[N] which cells hold 0."""
        text = _plain(self.columns[name]).cast(pa.string())
        return pc.match_substring_regex(text, r"^\s*-?0([.,]0*)?\s*$").fill_null(False).to_numpy()

    def blank(self, name: str) -> np.ndarray:
        """[N] which cells are empty."""
        cells = _plain(self.columns[name])
        if _is_text(cells):
            return pc.equal(pc.utf8_trim_whitespace(cells), "").fill_null(True).to_numpy()
        return cells.is_null(nan_is_null=True).to_numpy()

    def fill(self, name: str, rows: np.ndarray, lender: int) -> None:
        """Copy the cell of row `lender` into the empty cells among `rows`."""
        if (empty := rows & self.blank(name)).any():
            cells = _plain(self.columns[name])
            self.columns[name] = pc.if_else(empty, cells[lender], cells)

    def take_numbers(self, name: str) -> np.ndarray:
        """[N] finite float64. Like the other `take` methods, it frees the column."""
        cells = self._take(name)
        if _is_text(cells):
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
        return coded(codes, tidy_column(values.to_pylist(), self.usual_mark))

    def take_flags(self, name: str) -> np.ndarray:
        """[N] booleans."""
        words = self.take_names(name)
        meanings = [_FLAGS.get(tidy_name(x.replace(",", ".")).casefold()) for x in words.categories]
        if None in meanings:
            row = int(np.argmax(words.codes == meanings.index(None)))
            reason = f"{words[row]!r} is not TRUE, FALSE, 1 or 0"
            raise self.origin.error(row, name, f"{reason}. {unless_meant(name)}")
        return np.array(meanings)[words.codes]

    def take_times(self, name: str) -> list[np.ndarray]:
        """[N] the rank of each row's date or time, under each reading that fits all of them."""
        if not _is_text(_plain(self.columns[name][:1])):
            codes, values = self.take_codes(name)
            return [pc.rank(values).to_numpy().astype(np.int64)[codes]]
        if self.holds_numbers(name):
            return [pd.factorize(self.take_numbers(name), sort=True)[0]]
        codes, values = self.take_codes(name)
        text = values.to_numpy(zero_copy_only=False)
        readings = [_times(text, form) for form in _date_forms(text[0])]
        if fitting := [times for times in readings if not times.isna().any()]:
            return [pd.factorize(times, sort=True)[0][codes] for times in fitting]
        wrong = min((times.isna() for times in readings), key=np.sum).argmax()
        reason = f"{text[wrong][:60]!r} is not a date like the others. Write dates as 2024-12-31"
        raise self.origin.error(
            np.argmax(codes == wrong), name, f"{reason}. {unless_meant('date')}"
        )

    def take_codes(self, name: str) -> tuple[np.ndarray, pa.Array]:
        """[N] indices into the column's distinct values, which are in order of appearance."""
        cells = self._take(name)
        if pa.types.is_floating(cells.type):
            self._refuse_empty(name, pc.is_nan(cells))
        elif pa.types.is_nested(cells.type):
            raise self.origin.error(0, name, f"{cells.type} is not a name or a whole number")
        encoded = cells.dictionary_encode().combine_chunks()
        codes, values = encoded.indices.to_numpy(), encoded.dictionary
        if pa.types.is_float32(values.type):  # as Python floats, 0.1 would gain digits
            return codes, pa.array(values.to_numpy().astype(str))
        if _is_text(values):  # only the distinct values need trimming
            trimmed = pc.utf8_trim_whitespace(values).dictionary_encode()
            if len(trimmed.dictionary) < len(values):
                codes = trimmed.indices.to_numpy()[codes]
            values = trimmed.dictionary
            if (empty := pc.index(values, "").as_py()) >= 0:
                raise self.origin.error(np.argmax(codes == empty), name, "the cell is empty")
        return codes, values

    def _take(self, name: str) -> pa.ChunkedArray:
        cells = _plain(self.columns.pop(name))
        self._refuse_empty(name, cells.is_null())
        return cells

    def _parse(self, name: str, cells: pa.ChunkedArray) -> np.ndarray:
        """Numbers with a decimal point or comma, whichever makes sense of the whole column."""
        if (numbers := self._parse_plain(cells)) is not None:
            return numbers
        text = pc.utf8_trim_whitespace(cells)
        self._refuse_empty(name, pc.equal(text, ""))
        if (numbers := self._parse_plain(text)) is not None:
            return numbers
        text = pc.replace_substring(text, "\u2212", "-")  # the typographic minus
        text = pc.replace_substring_regex(text, r"\s*[$€£¥]\s*", "")
        text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.*)-$", r"-\1\2")  # as in accounts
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

    def _parse_plain(self, text: pa.ChunkedArray) -> np.ndarray | None:
        try:
            return text.cast(pa.float64()).to_numpy() if self.usual_mark == "." else None
        except pa.ArrowInvalid:
            return None

    def _refuse_empty(self, name: str, empty: pa.ChunkedArray) -> None:
        if (row := pc.index(empty, True).as_py()) >= 0:
            raise self.origin.error(row, name, "the cell is empty")

    def _refuse(self, name: str, cells: pa.ChunkedArray, wrong: np.ndarray, reason: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise self.origin.error(row, name, f"{str(cells[row].as_py())[:60]!r} {reason}")


def unless_meant(role: str) -> str:
    """The cure for a column that was given a role by its header alone."""
    return f"If this column means something else, pass --column {role}= to leave it out"


def _plain(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without a dictionary, which may list values that no row has."""
    return cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells


def _is_text(cells: pa.ChunkedArray) -> bool:
    return pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)


def _entries(origin: Origin, header: str, cells: pa.ChunkedArray) -> list[pa.ChunkedArray]:
    """A column for each entry of cells that hold arrays or records; else the cells themselves."""
    if isinstance(cells.type, pa.StructType):
        fields = sorted(
            zip([field.name for field in cells.type], cells.flatten(), strict=True),
            key=lambda x: x[0],
        )
        return [entry for _, field in fields for entry in _entries(origin, header, field)]
    if not isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return [cells]
    sizes = pc.list_value_length(cells).fill_null(0).to_numpy()
    size = sizes.max(initial=1)
    if (short := sizes < size).any():
        reason = f"it has fewer than the {size} entries of others"
        raise origin.error(short.argmax(), header, reason)
    return [x for i in range(size) for x in _entries(origin, header, pc.list_element(cells, i))]


def _date_forms(example: str) -> list[str]:
    """Formats that a column may have, given one cell. 01/02/2024 has two."""
    if example[:4].isdigit() and example[4:5] == "-":
        return ["ISO8601", "%G-W%V-%u"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the day is not where it was expected
        guess = guess_datetime_format(example, dayfirst=False)
    if guess is None:  # pandas guesses no two-digit year
        return [
            mark.join([*order, "%y"])
            for mark in "/.-"
            for order in (("%d", "%m"), ("%m", "%d"), ("%d", "%b"))
        ]
    if guess.startswith("%Y") or "%m" not in guess or "%d" not in guess:
        return [guess]
    swapped = guess.replace("%d", "%_").replace("%m", "%d").replace("%_", "%m")
    return [min(guess, swapped)] if guess[2] == "." else [guess, swapped]  # 1.2.2024 is day first


def _times(text: np.ndarray, form: str) -> pd.DatetimeIndex:
    return pd.to_datetime(
        text + "-1" if "%V" in form else text, format=form, errors="coerce", utc=True
    )


def _number(mark: str) -> str:
    """A pattern for numbers with this decimal mark, whose thousands may be grouped."""
    group = f"[{',' if mark == '.' else '.'}{_GROUPING}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?$"
