"""One column as its file held it, and its conversion to numbers, flags or names."""

import dataclasses
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl_transfer.core.space import LARGEST
from jaxrl_transfer.logs.names import FEW_LEVELS, coded, is_measured, tidy_name
from jaxrl_transfer.logs.origin import Origin

SAMPLE = 2000
MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "?", "."])
# Spreadsheets write TRUE and FALSE in the language of their menus.
_TRUE = "1 true t yes y wahr vrai verdadero verdadeiro vero waar sant prawda"
_FALSE = "0 false f no n falsch faux falso onwaar falskt fałsz"
_FLAGS = dict.fromkeys(_TRUE.split(), True) | dict.fromkeys(_FALSE.split(), False)
_GROUPING = " '\u00a0\u202f\u2019"


@dataclasses.dataclass(frozen=True)
class Cells:
    """Attributes:
    mark: The file's decimal mark, for a cell such as 1,234 where its column does not show it.
    is_mark_proved: Whether the file's rewards show that mark. Else it is only the usual one.
    """

    origin: Origin
    name: str
    values: Any
    mark: str = "."
    is_mark_proved: bool = False

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.values.type) or pa.types.is_large_string(self.values.type)

    def holding(self, values: Any) -> Self:
        return dataclasses.replace(self, values=values)

    def matches(self, pattern: str) -> np.ndarray:
        """[N] which cells match, as text."""
        text = self.values.cast(pa.string()).fill_null("")
        return np.asarray(pc.match_substring_regex(text, pattern))

    def is_blank(self, or_missing: bool = False) -> np.ndarray:
        """[N] which cells are empty or, with `or_missing`, say that they have no value."""
        if not self.is_text:
            return np.asarray(self.values.is_null(nan_is_null=True))
        text = pc.utf8_trim_whitespace(self.values).fill_null("")
        return np.asarray(pc.is_in(pc.utf8_lower(text), MISSING if or_missing else MISSING[:1]))

    def replaced(self, rows: np.ndarray, others: Any) -> Self:
        """With these rows taken from `others`, which is a column or one cell."""
        if not rows.any():
            return self
        own = self.values
        if own.type != others.type:
            own, others = own.cast(pa.string()), others.cast(pa.string())
        return self.holding(pc.if_else(rows, others, own))

    def shown_mark(self) -> str | None:
        """The decimal mark, if a cell near the top leaves no doubt of it."""
        top = self.holding(self.values[:SAMPLE])
        shown = [x for x in ".," if self.is_text and top.matches(_clear_mark(x)).any()]
        return shown[0] if len(shown) == 1 else None

    def holds_numbers(self) -> bool:
        """Whether most of its first cells are numbers, so that any other is a mistake."""
        if not self.is_text:
            return not pa.types.is_temporal(self.values.type)
        return self.holding(self.values[:SAMPLE]).matches(_ANY_NUMBER).mean() > 0.5

    def numbers(self, advice: str = "") -> np.ndarray:
        """[N] finite float64."""
        if self.is_text:
            numbers = self._parsed(self.values, ".,", lambda wrong: wrong)
        elif pa.types.is_temporal(self.values.type) or pa.types.is_binary(self.values.type):
            raise self.origin.error(0, self.name, f"{self.values.type} is not a number")
        else:
            numbers = np.asarray(self.values.cast(pa.float64(), safe=False))
        if (wrong := ~(np.abs(numbers) <= LARGEST)).any():
            self.origin.refuse(wrong & self.is_blank(), self.name, f"the cell is empty{advice}")
            self.refuse(wrong, f"is not a finite number{advice}")
        return numbers

    def flags(self, advice: str) -> np.ndarray:
        """[N] booleans."""
        codes, values = self.distinct()
        words = (tidy_name(str(x).replace(",", ".")).casefold() for x in values.to_pylist())
        meanings = np.array([_FLAGS.get(word, -1) for word in words], np.int8)[codes]
        self.refuse(meanings < 0, f"is not TRUE, FALSE, 1 or 0. {advice}")
        return meanings > 0

    def typed(self) -> np.ndarray | pd.Categorical:
        """[N] numbers if every cell is one, and else names."""
        kind, top = self.values.type, self.values[:SAMPLE]
        if pa.types.is_floating(kind) and len(top.unique()) > FEW_LEVELS:
            return _compact(self.numbers().astype(kind.to_pandas_dtype(), copy=False))
        # Measurements are spared the listing of their distinct cells.
        if self.is_text and len(top.unique()) > SAMPLE / 2 and self.holds_numbers():
            numbers = self._parsed(self.values, self.mark, lambda wrong: wrong)
            if (np.abs(numbers) <= LARGEST).all() and (numbers % 1).any():
                return numbers
        codes, values = self.distinct()
        if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
            return coded(codes, [x.hex() for x in values.to_pylist()])
        text = pa.array(np.asarray(values).astype(str)) if pa.types.is_floating(kind) else values
        text = text.cast(pa.string())
        # A few cells such as "$5" or "3,4" are as likely to be names.
        many = len(text) > FEW_LEVELS
        marks = ".," if many else self.mark if self.is_text else "."
        numbers = self._parsed(text, marks, lambda wrong: wrong[codes], as_money=many)
        numbers = np.where(self.holding(text).matches(_ID), np.nan, numbers)
        if (is_number := np.abs(numbers) <= LARGEST).all():
            return _compact(numbers)[codes]
        stray = self.holding(text).is_blank(or_missing=True)[~is_number].all()
        if is_measured(numbers[is_number]) or (stray and is_number.mean() > 0.5):
            self.refuse(~is_number[codes], "is not a number, as the rest of its column is")
        spelled = np.where(is_number, numbers.astype(object), np.asarray(text))
        return coded(codes, [tidy_name(x) for x in spelled])

    def distinct(self) -> tuple[np.ndarray, pa.Array]:
        """[N] indices into the column's distinct values, which are in order of appearance."""
        if self.values.null_count or not self.is_text:
            self.origin.refuse(self.is_blank(), self.name, "the cell is empty")
        encoded = self.values.dictionary_encode()
        encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
        codes, values = encoded.indices.to_numpy(), encoded.dictionary
        if self.is_text:  # only the distinct values need trimming
            trimmed = pc.utf8_trim_whitespace(values).dictionary_encode()
            if len(trimmed.dictionary) < len(values):
                codes = trimmed.indices.to_numpy()[codes]
            if (empty := pc.index(values := trimmed.dictionary, "").as_py()) >= 0:
                self.origin.refuse(codes == empty, self.name, "the cell is empty")
        return codes, values

    def refuse(self, wrong: np.ndarray, reason: str) -> None:
        self.origin.refuse(
            wrong, self.name, lambda row: f"{str(self.values[row].as_py())[:60]!r} {reason}"
        )

    def _parsed(self, text: Any, marks: str, rows: Any, as_money: bool = True) -> np.ndarray:
        """Under whichever of `marks` makes most sense of `text`; NaN for what is no number.

        Args:
            rows: Turns a mask over `text` into one over the column's rows.
        """
        if self.mark == ".":
            try:
                return np.asarray(text.cast(pa.float64()))
            except pa.ArrowInvalid:
                pass
        text = pc.replace_substring(pc.utf8_trim_whitespace(text).fill_null(""), "\u2212", "-")
        if as_money:
            text = pc.replace_substring_regex(text, r"\s*[$€£¥]\s*", "")
            text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
        fits = {x: np.asarray(pc.match_substring_regex(text, _number(x))) for x in ".,"}
        order = marks if len(marks) > 1 or not fits[_other(marks)].all() else marks + "."
        mark = max(order, key=lambda mark: (fits[mark].sum(), mark == self.mark))
        other = _other(mark)
        if len(marks) > 1 and (fits[mark] | fits[other]).all():
            self.refuse(rows(~fits[mark]), f"has another decimal mark than {mark!r}")
        if fits[mark].all() and fits[other].all() and not self.is_mark_proved:
            self.refuse(
                rows(np.asarray(pc.match_substring(text, other))),
                f"is ambiguous: {other!r} may mark decimals or thousands. Save the column without "
                "thousands separators, or with another number of decimals",
            )
        text = pc.replace_substring_regex(text, f"[{other}{_GROUPING}]", "")
        text = pc.if_else(fits[mark], pc.replace_substring(text, mark, "."), None)
        return np.asarray(text.cast(pa.float64()))


def _other(mark: str) -> str:
    return "," if mark == "." else "."


def _number(mark: str) -> str:
    """A pattern for numbers with this decimal mark, whose thousands may be grouped."""
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_other(mark)}{_GROUPING}]\d{{3}})+)"
    return rf"^\s*[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?\s*$"


def _clear_mark(mark: str) -> str:
    """A pattern for numbers in which this mark cannot be one that groups thousands."""
    return rf"\d[{mark}](\d\d?|\d{{4,}})\b|(^\D*0|\d{{4}})[{mark}]\d"


def _compact(numbers: np.ndarray) -> np.ndarray:
    """Whole numbers as the smallest integers that hold them."""
    if (numbers % 1).any() or np.abs(numbers).max() >= 2**53:
        return numbers
    return pd.to_numeric(numbers.astype(np.int64), downcast="integer")


_ANY_NUMBER = "|".join(map(_number, ".,"))
_ID = r"^[+-]?(0\d+|\d{16,}|\d+[eE]\d+)$"
"""Digits that, read as a number, could be taken for other digits."""
