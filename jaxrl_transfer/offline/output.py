"""Result files in a folder that may hold the user's own."""

import hashlib
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jaxrl_transfer.core.errors import UserError

RECORD = ".jaxrl-transfer-files"
"""The hashes of the files that were written here. Only those may be replaced."""


def check_free(folder: Path, names: Iterable[str]) -> None:
    """Refuse if writing these files would replace one that is not ours, or that was edited."""
    try:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"{folder} is a file. --out must be a folder.")
        ours = _recorded(folder)
        for path in (folder / name for name in names):
            if path.exists() and _hash(path.read_bytes()) not in ours:
                raise UserError(
                    f"{path} exists and is not as jaxrl-transfer wrote it. "
                    "Move it, or choose another folder."
                )
    except OSError as error:
        raise UserError(f"Cannot use {error.filename}: {error.strerror}.") from None


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    from jaxrl_transfer.core import storage  # it loads JAX, which `check_free` must not wait for

    check_free(folder, files)
    storage.make_folder(folder)
    # The record goes first, so that an interrupted run can be repeated.
    hashes = _recorded(folder) | set(map(_hash, files.values()))
    storage.write_atomically(folder / RECORD, b"\n".join(sorted(hashes)))
    for name, content in files.items():
        storage.write_atomically(folder / name, content)


def saved_bytes(agent: Any) -> bytes:
    """The file that `agent.save` writes, so that it is guarded as the other results are."""
    with tempfile.TemporaryDirectory() as folder:
        agent.save(path := Path(folder, "agent.safetensors"))
        return path.read_bytes()


def _recorded(folder: Path) -> set[bytes]:
    return set((folder / RECORD).read_bytes().split()) if (folder / RECORD).exists() else set()


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()
