"""Build a learner, task or source from a table of plain values, checking each one."""

import dataclasses
import functools
import math
import numbers
import operator
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from jaxrl_transfer.core.errors import UserError, unknown
from jaxrl_transfer.core.pytree import PyTree

T = TypeVar("T", bound=PyTree)

_LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}
_NAMES = {float: "a number", int: "a whole number", bool: "true or false", str: "text"}
# Leaves are 32-bit: past these sizes a value would wrap around or become infinite.
_LARGEST = {int: 2**31 - 1, float: 1e38}


class _WrongTypeError(Exception):
    """Lets a union try its next member."""


def build(cls: type[T], table: Mapping[str, Any], where: str, folder: Path = Path()) -> T:
    """An instance of `cls`. Errors name keys as `where.key`; paths are relative to `folder`."""
    fields = {field.name: field for field in fields_of(cls)}
    hints, prefix = _hints(cls), f"{where}." if where else ""
    values = {}
    for name, value in table.items():
        if name not in fields:
            raise unknown(f"key in [{where}]:" if where else "key", name, fields)
        values[name] = checked(value, hints[name], prefix + name, folder, fields[name].metadata)
    for name, field in fields.items():
        if name not in values and default_of(field) is dataclasses.MISSING:
            raise UserError(f"{prefix}{name} is required. {field.metadata.get('doc', '')}")
    built = cls(**values)
    try:
        built.validate()
    except UserError as error:
        raise UserError(f"{where}: {error}" if where else str(error)) from None
    return built


def fields_of(cls: type[PyTree]) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(cls)


def default_of(field: dataclasses.Field[Any]) -> Any:
    return (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )


def checked(
    value: Any, hint: Any, key: str, folder: Path = Path(), limits: Mapping[str, Any] | None = None
) -> Any:
    """`value` as the type `hint`, with every number in it inside `limits`."""
    try:
        return _convert(value, hint, key, folder, limits or {})
    except _WrongTypeError:
        raise UserError(f"{key} must be {_describe(hint)}, not {value!r}.") from None


def plain(value: Any) -> Any:
    """Settings as JSON values: the inverse of `build`."""
    if isinstance(value, PyTree):
        return {field.name: plain(getattr(value, field.name)) for field in fields_of(type(value))}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, int | float) else str(value)


_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _convert(value: Any, hint: Any, key: str, folder: Path, limits: Mapping[str, Any]) -> Any:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        for member in members:
            try:
                return _convert(value, member, key, folder, limits)
            except _WrongTypeError:
                continue
    elif origin is Literal:
        if isinstance(value, str):
            if value not in members:
                raise unknown(f"value for {key}:", value, members)
            return value
    elif origin is tuple:
        if isinstance(value, list | tuple | range):
            kinds = members[:1] * len(value) if members[-1] is ... else members
            if len(kinds) == len(value):
                items = zip(value, kinds, strict=True)
                return tuple(_convert(item, kind, key, folder, limits) for item, kind in items)
    elif hint in (int, float):
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return _number(value, hint, key, limits)
    elif hint is Path:
        if isinstance(value, str | Path):
            return folder / Path(value).expanduser()
    elif hint is Any or isinstance(value, origin or hint):
        return value
    elif isinstance(value, Mapping) and origin is None and issubclass(hint, PyTree):
        return build(hint, value, key, folder)
    raise _WrongTypeError


def _number(value: Any, kind: type, key: str, limits: Mapping[str, Any]) -> Any:
    if not abs(value) <= _LARGEST[kind]:
        raise UserError(f"{key} must be finite and within ±{_LARGEST[kind]}, not {value}.")
    if kind is int and value != math.floor(value):
        raise _WrongTypeError
    for name, (holds, words) in _LIMITS.items():
        if limits.get(name) is not None and not holds(value, limits[name]):
            raise UserError(f"{key} must be {words} {limits[name]:,}, not {value}.")
    return kind(value)


def _describe(hint: Any) -> str:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        kinds = (_describe(member) for member in members if member is not type(None))
        return " or ".join(dict.fromkeys(kinds))
    if origin is Literal:
        return " or ".join(map(repr, members))
    if origin is tuple:
        return f"[{', '.join('...' if member is ... else _describe(member) for member in members)}]"
    return "a path" if hint is Path else _NAMES.get(hint, "a table")
