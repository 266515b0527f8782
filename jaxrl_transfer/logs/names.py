"""The values of states and actions, so that one thing is one value in every form of log."""

import difflib
import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.core.space import joined, spelling

FEW_LEVELS = 50
"""Up to this many distinct numbers may be the levels of a category, whatever they are."""

_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)((?<=\d)[eE][-+]\d{1,2})?")
_TRUTH = {"true": "True", "false": "False"}


def tidy_name(value: object) -> str:
    """A value as text. Stray spaces are no part of it, 3.0 is 3, and 0.50 is 0.5.

    One of several parts, however nested, is named like "(3, winter)".
    """
    if isinstance(value, tuple | list | np.ndarray):
        return joined([_part(part) for part in _leaves(value)])
    if isinstance(value, float):
        return spelling(value)
    return _tidy_text(str(value))


@functools.lru_cache(2**16)  # a state's names come again as next states, and in other logs
def _tidy_text(given: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", given).split())
    if _NUMBER.fullmatch(text):
        return spelling(float(text))
    if text[:1] + text[-1:] in ("()", "[]"):
        parts = [_part(part) for part in re.sub(r"[,()\[\]]", " ", text).split()]
        # "(0, 5]" is no such list, and neither is "(none)".
        return joined(parts) if parts and all(map(_NUMBER.fullmatch, parts)) else text
    return _TRUTH.get(text.casefold(), text)


def is_measured(numbers: np.ndarray) -> bool:
    """Whether these are too many fractions to be the names of anything."""
    return len(pd.unique(numbers[:100_000])) > FEW_LEVELS and bool((numbers % 1).any())


def is_category(column: Any) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype)


def coded(codes: np.ndarray, names: Sequence[str]) -> pd.Categorical:
    """[N] `names[codes]`, where a name may be listed more than once."""
    merged, distinct = pd.factorize(np.array(names, object))
    return pd.Categorical.from_codes(merged.astype(np.int32)[codes], pd.Index(distinct, object))


def as_names(column: pd.Series) -> pd.Categorical:
    if is_category(column):
        return column.array
    codes, values = pd.factorize(column.to_numpy())
    return coded(codes, [spelling(value) for value in values.tolist()])


def row_codes(columns: Iterable[Any]) -> np.ndarray:
    """[N] from 0 in order of appearance, and equal where rows are equal in all these columns."""
    codes, count = 0, 1
    for column in columns:
        own, values = pd.factorize(column)
        if count * len(values) >= 2**62:
            codes, distinct = pd.factorize(codes)
            count = len(distinct)
        codes, count = codes * len(values) + own.astype(np.int64, copy=False), count * len(values)
    return codes if count == len(values) else pd.factorize(codes)[0]  # type: ignore[return-value]


def examples(codes: np.ndarray) -> np.ndarray:
    """For each of the codes from 0, the first row that has it."""
    rows = np.empty(codes.max(initial=-1) + 1, np.int64)
    rows[codes[::-1]] = np.arange(len(codes))[::-1]
    return rows


def joined_names(frame: pd.DataFrame) -> pd.Categorical:
    """[N] one name for each row, such as "(3, winter)"."""
    if frame.shape[1] == 1:
        return as_names(frame.iloc[:, 0])
    codes = row_codes(column for _, column in frame.items())
    texts = [np.asarray(as_names(column)) for _, column in frame.iloc[examples(codes)].items()]
    return coded(codes, [joined(row) for row in zip(*texts, strict=True)])


def split_names(names: pd.Categorical, only_numbers: bool = False) -> list[Any] | None:
    """The columns behind names such as "(3, winter)"; None unless all have as many parts."""
    if not all(name[:1] + name[-1:] == "()" for name in names.categories):
        return None
    rows = [name[1:-1].split(", ") for name in names.categories]
    if len(set(map(len, rows))) > 1 or len(rows[0]) == 1:
        return None
    columns = []
    for part in zip(*rows, strict=True):
        if all(map(_NUMBER.fullmatch, part)):
            columns.append(pd.to_numeric(np.array(part, float), downcast="integer")[names.codes])
        elif only_numbers:
            return None
        else:
            columns.append(coded(names.codes, part))
    return columns


def as_written(names: Iterable[str]) -> np.ndarray:
    """Names for a result: numbers if they all are, else text."""
    names = list(names)
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in names):
        return np.array(names, np.int64)
    return np.array(names, float if all(map(_NUMBER.fullmatch, names)) else object)


def plain_spelling(name: str) -> str:
    """A name without the differences that typing it, or saving it in a spreadsheet, may bring."""
    if name.startswith("(") and name.endswith(")"):
        return joined([plain_spelling(part) for part in name[1:-1].split(", ")])
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return re.sub(r"^0+(?=[0-9]+$)", "", tidy_name(visible.rstrip("."))).casefold()


def misspelling_of(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one nearly is. Names with other digits are meant to differ."""
    plain, spellings = plain_spelling(name), {plain_spelling(other): other for other in known}
    digits = re.findall(r"\d+", plain)
    alike = [other for other in spellings if re.findall(r"\d+", other) == digits]
    return next(map(spellings.get, difflib.get_close_matches(plain, alike, 1, 0.65)), None)


@functools.lru_cache(2**16)
def natural_order(name: str) -> tuple[Any, ...]:
    """Sorts 9 before 10, and room 9 before room 10."""
    if _NUMBER.fullmatch(name):
        return 0, float(name), name
    return 1, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()), name


def _part(value: object) -> str:
    text = tidy_name(value)
    return {"True": "1", "False": "0"}.get(text, text)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list | np.ndarray):
        for part in value.ravel() if isinstance(value, np.ndarray) else value:
            yield from _leaves(part)
    else:
        yield value
