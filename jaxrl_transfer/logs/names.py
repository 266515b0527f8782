"""States and actions as text, so that one thing has one name in every form of log."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?"
_PRINTED_FLOAT = re.compile(r"-?[0-9]+(\.[0-9]+([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}\.[0-9]{3}")
_BRACKETED = re.compile(
    rf"[(\[] ?((?:{_NUMBER}|True|False)(?:[, ]+(?:{_NUMBER}|True|False))*)[, ]*[)\]]"
)


def tidy_name(value: object) -> str:
    """A state or action as text. Stray spaces are not part of it, and 3.0 is 3.

    One of several parts, however nested, is named like "(3, winter)".
    """
    if isinstance(value, tuple | list | np.ndarray):
        return joined([_part(part) for part in _leaves(value)])
    text = " ".join(unicodedata.normalize("NFC", str(value)).split())
    if bracketed := _BRACKETED.fullmatch(text):
        return joined([_part(part) for part in bracketed[1].replace(",", " ").split()])
    return text if _THOUSANDS.fullmatch(text) else _as_whole(text)


def tidy_column(values: Sequence[object], mark: str) -> list[str]:
    """`tidy_name` of a column's distinct values, which together show whether 1.000 is 1.

    Args:
        mark: The file's usual decimal mark.
    """
    names = [tidy_name(value) for value in values]
    marks = f"[.{mark}]"
    if all(re.fullmatch(rf"-?[0-9]+{marks}[0-9]{{3}}", str(value).strip()) for value in values):
        return [re.sub(f"{marks}000$", "", name) for name in names]
    if mark == ",":
        return [re.sub(r"^(-?[0-9]+),(00?|0{4,})$", r"\1", name) for name in names]
    return names


def joined(parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"


def combine(parts: Sequence[pd.Categorical]) -> pd.Categorical:
    """[N] one name for each row of several columns of names."""
    if len(parts) == 1:
        return parts[0]
    codes = np.zeros(len(parts[0]), np.int64)
    for part in parts:
        codes, distinct = pd.factorize(codes * len(part.categories) + part.codes)
    example = np.empty(len(distinct), np.int64)
    example[codes] = np.arange(len(codes))
    texts = [np.array([*map(_part, x.categories)], object)[x.codes[example]] for x in parts]
    return coded(codes, [joined(row) for row in zip(*texts, strict=True)])


def coded(codes: np.ndarray, names: Sequence[str]) -> pd.Categorical:
    """[N] `names[codes]`, where a name may be listed more than once."""
    merged, distinct = pd.factorize(np.array(names, object))
    return pd.Categorical.from_codes(merged.astype(np.int32)[codes], pd.Index(distinct, object))


def name_vectors(vectors: np.ndarray) -> pd.Categorical:
    """[N] the names of vectors [N, d]."""
    columns = (pd.factorize(column) for column in vectors.T)
    return combine([coded(codes, [_part(x) for x in values]) for codes, values in columns])


def coordinates(names: Sequence[str]) -> np.ndarray | None:
    """[len(names), d] the numbers that the names spell, if each spells as many."""
    parts = [name.removeprefix("(").removesuffix(")").split(", ") for name in names]
    numeric = all(re.fullmatch(_NUMBER, part) for row in parts for part in row)
    if not numeric or len(set(map(len, parts))) != 1:
        return None
    numbers = np.array(parts, float)
    return numbers if (np.abs(numbers) < np.finfo(np.float32).max).all() else None


def as_written(names: pd.Index) -> np.ndarray:
    """Names for a result table: integers if they all are, else text."""
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names)
    return np.array(names, np.int64 if whole else object)


def plain_spelling(name: str) -> str:
    """A name without the differences that typing it, or saving it in a spreadsheet, may bring."""
    if name.startswith("(") and name.endswith(")"):
        return joined([plain_spelling(part) for part in name[1:-1].split(", ")])
    visible = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    text = _as_whole(tidy_name(visible.replace(",", ".").rstrip(".")))
    return re.sub(r"^0+(?=[0-9]+$)", "", text).casefold()


def natural_order(name: str) -> tuple[Any, ...]:
    """Sorts 9 before 10, and room 9 before room 10."""
    if re.fullmatch(r"-?[0-9]{1,18}", name):
        return 0, int(name), name
    return 1, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()), name


def _as_whole(text: str) -> str:
    if _PRINTED_FLOAT.fullmatch(text) and (number := Decimal(text)) == number.to_integral_value():
        return f"{number.to_integral_value():f}" if number else "0"
    return text


def _part(value: object) -> str:
    text = tidy_name(value)
    truth = {"true": "1", "false": "0"}.get(text.casefold())
    return truth or re.sub(r"^(-?[0-9]+)\.$", r"\1", text)  # NumPy prints 1.0 as "1."


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield from value.ravel()
    elif isinstance(value, tuple | list):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def misspelling_of(name: str, known: Iterable[str]) -> str | None:
    """The known name that this one nearly is. Names with other digits are meant to differ."""
    plain, spellings = plain_spelling(name), {plain_spelling(other): other for other in known}
    digits = re.findall(r"\d+", plain)
    alike = [other for other in spellings if re.findall(r"\d+", other) == digits]
    return next(map(spellings.get, difflib.get_close_matches(plain, alike, 1, 0.65)), None)
