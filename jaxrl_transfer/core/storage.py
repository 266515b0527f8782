"""Arrays on disk: safetensors with a format version and a checksum, written atomically."""

import contextlib
import hashlib
import json
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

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
    if not str(version).isdecimal() or int(version) > FORMAT_VERSION:
        raise UserError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade jaxrl-transfer."
        )
    return int(version)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create the folder {path}: {error.strerror}.") from None


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, whatever happens to this process or the disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def save(path: Path, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> None:
    """Write named arrays with a header of JSON values."""
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    text = json.dumps(header)
    metadata = {"format": str(FORMAT_VERSION), "header": text, "sha256": _checksum(arrays, text)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and the header that `save` wrote, to which it adds the file's "format"."""
    with _opened(path) as (file, metadata):
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    if metadata.get("sha256") != _checksum(arrays, metadata.get("header", "")):
        raise DamagedFileError(f"{path} is damaged, or was not written by jaxrl-transfer.")
    return arrays, json.loads(metadata["header"]) | {"format": int(metadata["format"])}


def load_header(path: Path) -> dict[str, Any]:
    """The header alone, which is not checked against the arrays."""
    with _opened(path) as (_, metadata):
        return json.loads(metadata.get("header", "{}"))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, dict[str, str]]]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "header" in metadata:  # first, since a later format may be checked in another way
                check_format(path, metadata.get("format"))
            yield file, metadata
    except (OSError, safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise DamagedFileError(f"Cannot read {path}: {error}.") from None


def named_leaves(tree: Any) -> dict[str, Any]:
    """A tree's leaves, named by their paths."""
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def section(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The arrays whose names begin with `prefix`, named by the rest."""
    return {name[len(prefix) :]: x for name, x in arrays.items() if name.startswith(prefix)}


def restore(template: Any, arrays: Mapping[str, np.ndarray], optional: tuple[str, ...] = ()) -> Any:
    """Named leaves as a tree with just the shapes of `template`.

    Args:
        optional: How the names begin that may be missing. Those leaves are then zero.
    """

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
