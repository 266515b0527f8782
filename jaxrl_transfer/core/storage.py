"""Arrays on disk: safetensors with a format version and a checksum, written atomically."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from jaxrl_transfer.core import files
from jaxrl_transfer.core.errors import UserError

FORMAT_VERSION = 3

Arrays = dict[str, Any]


class StoredState(NamedTuple):
    """A learner's state as a file holds it.

    Attributes:
        arrays: Named by their paths in the state. Any of the learner's cache may be missing.
        rows: `Transitions` [1 + M, N] of the target and each source, where the file kept them in
            another way than the learner now does.
    """

    arrays: Arrays
    rows: Any = None


class DamagedFileError(UserError):
    """A file that is not as it was written."""


def check_format(path: Path, version: Any) -> int:
    """The version as a number. Refuses a newer one, whose content must be left alone."""
    if not str(version).isdecimal():
        raise DamagedFileError(f"{path} is damaged, or was not written by jaxrl-transfer.")
    if int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade jaxrl-transfer."
        )
    return int(version)


def save(path: Path, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> None:
    """Write named arrays with a header of JSON values, over whatever is there."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(header)
    checksum = _with_format(_checksum(arrays, text), FORMAT_VERSION)
    metadata = {"format": str(FORMAT_VERSION), "header": text, "sha256": checksum}
    files.replace(path, safetensors.numpy.save(arrays, metadata))


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the header that `save` wrote, to which it adds the file's "format"."""
    with _opened(path) as (file, metadata):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    checksum, version = _checksum(arrays, metadata.get("header", "")), metadata.get("format")
    proven = [
        x for x in _known_formats() if _with_format(checksum, int(x)) == metadata.get("sha256")
    ]
    if version in proven:
        return arrays, json.loads(metadata["header"]) | {"format": int(version)}
    # A later format may be checked in another way. With a checksum of ours, its number is damaged.
    if "header" in metadata and not proven:
        check_format(path, version)
    raise DamagedFileError(f"{path} is damaged, or was not written by jaxrl-transfer.")


def load_header(path: Path) -> Any:
    """The header alone, which is not checked."""
    with _opened(path) as (_, metadata):
        if metadata.get("format") not in _known_formats():
            load(path)  # which tells a newer file from a damaged one, and refuses either
        return json.loads(metadata.get("header", "{}"))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file, file.metadata() or {}
    except (OSError, safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise DamagedFileError(f"Cannot read {path}: {error}.") from None


def _known_formats() -> list[str]:
    return [str(version) for version in range(1, FORMAT_VERSION + 1)]


def _with_format(checksum: str, version: int) -> str:
    """From format 3 on, a file's checksum covers its format too."""
    return checksum if version < 3 else hashlib.sha256(f"{version} {checksum}".encode()).hexdigest()


def named_leaves(tree: Any) -> dict[str, Any]:
    """A tree's leaves, named by their paths."""
    import jax  # here, so that a report is drawn without it

    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def section(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The arrays whose names begin with `prefix`, named by the rest."""
    return {name[len(prefix) :]: x for name, x in arrays.items() if name.startswith(prefix)}


def restore(template: Any, arrays: Mapping[str, np.ndarray], optional: tuple[str, ...] = ()) -> Any:
    """Named leaves as a tree with just the shapes of `template`.

    Args:
        optional: How the names begin that may be missing. Those leaves are then zero.
    """
    import jax

    def leaf(path: Any, like: Any) -> np.ndarray:
        name = jax.tree_util.keystr(path)
        if name not in arrays and name.startswith(optional):
            return np.zeros(like.shape, like.dtype)
        if name not in arrays or np.shape(arrays[name]) != like.shape:
            raise DamagedFileError(f"The stored state does not fit this learner, at {name}.")
        return np.asarray(arrays[name]).astype(like.dtype, copy=False)

    return jax.tree.map_with_path(leaf, template)


def _checksum(arrays: Mapping[str, np.ndarray], header: str) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(repr((name, array.dtype.str, array.shape)).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
