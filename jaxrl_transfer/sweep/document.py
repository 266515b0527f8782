"""A sweep's text: presets, TOML files, and dotted keys that change them."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxrl_transfer.core.errors import UserError, unknown

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("presets").glob("*.toml"))}
MOST_BYTES = 10 * 2**20


def locate(name: str | Path) -> Path:
    """The file of a preset, or the path itself."""
    if str(name) in PRESETS:
        return PRESETS[str(name)]
    path = Path(name).expanduser()
    if not path.is_file() and not path.suffix and len(path.parts) == 1:
        if path.with_suffix(".toml").is_file():
            raise UserError(f"There is no preset {str(name)!r}. For the file, write {name}.toml.")
        raise unknown("preset", str(name), PRESETS)
    return path


def read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise UserError(f"{path} is over {MOST_BYTES >> 20} MB, the limit for a sweep file.")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8, which TOML requires. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None


def parse_assignment(text: str) -> tuple[str, Any]:
    """The key and value of KEY=VALUE. A word needs no quotes, since the shell would eat them."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise UserError(f"--set takes KEY=VALUE, not {text!r}.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError as error:
        if value[0] in "[{\"'":
            raise UserError(f"--set {key}: {value} is not a TOML value: {error}.") from None
        return key, value


def split_key(key: str) -> list[str]:
    """The parts of a dotted key. A part that holds a dot or a space goes in quotes."""
    try:
        table: Any = tomllib.loads(f"{key} = 0")
    except tomllib.TOMLDecodeError:
        raise UserError(f"{key!r} is not a dotted key such as task.success.") from None
    parts = []
    while isinstance(table, dict):
        part, table = next(iter(table.items()))
        parts.append(part)
    return parts


def with_value(table: Mapping[str, Any], parts: list[str], value: Any) -> dict[str, Any]:
    """A copy of `table` with one nested key set."""
    first, *rest = parts
    if rest:
        inner = table.get(first, {})
        if not isinstance(inner, Mapping):
            raise UserError(f"Cannot set {'.'.join(parts)}: {first} is not a table.")
        value = with_value(inner, rest, value)
    return {**table, first: value}


def apply_overrides(document: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with a flat grid and each dotted key set, which takes that key off the grid."""
    document = {**document, "grid": flatten(document.get("grid", {}))}
    for key, value in overrides.items():
        first, *rest = parts = split_key(key)
        if first == "grid":
            document["grid"] = (
                document["grid"] | {".".join(rest): value} if rest else flatten(value)
            )
        elif first == "tune" and rest:
            document["tune"] = flatten(document.get("tune", {}), "tune") | {".".join(rest): value}
        else:
            if tuned := document.get("tune"):  # a key that is set is no longer tuned
                tuned = flatten(tuned, "tune")
                kept = {k: v for k, v in tuned.items() if split_key(k) != parts or not rest}
                document["tune"] = (
                    kept if len(kept) == len(tuned) or kept.keys() - {"seeds", "metric"} else {}
                )
            grid = document["grid"].items()
            document["grid"] = {k: v for k, v in grid if split_key(k)[: len(parts)] != parts}
            document = with_value(document, parts, value)
    return document


def flatten(grid: Any, name: str = "grid", prefix: str = "") -> dict[str, Any]:
    """TOML reads an unquoted task.success as a nested table; both spellings mean the same."""
    if not isinstance(grid, Mapping):
        raise UserError(f"{name} must be a table, not {grid!r}.")
    flat: dict[str, Any] = {}
    for key, value in grid.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, name, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat
