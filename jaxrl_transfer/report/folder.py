"""Whose a results folder is, and who may write its tables now."""

import contextlib
import fcntl
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxrl_transfer.core import storage
from jaxrl_transfer.core.errors import UserError

STORE = "jaxrl-transfer-store"
"""Made before anything else, so its presence marks the folder as ours."""


def store_in(folder: Path) -> Path:
    """Where runs are kept in a results folder. Refuses a folder that holds something else."""
    try:
        names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    except OSError as error:
        raise UserError(f"Cannot use {folder} for results: {error.strerror}.") from None
    others = [name for name in names if not name.startswith(".")]
    if others and STORE not in names:
        raise UserError(
            f"{folder} holds other files, such as {others[0]}. Choose a new or empty folder."
        )
    _format_of(folder)
    return folder / STORE


def keep_earlier_format(folder: Path) -> None:
    """Copy an earlier release's tables and report into a subfolder, before they are replaced."""
    version = _format_of(folder)
    kept = folder / f"format-{version}"
    if version in (None, storage.FORMAT_VERSION) or (kept / "run.json").exists():
        return
    try:
        if (folder / "figures").is_dir():
            shutil.copytree(folder / "figures", kept / "figures", dirs_exist_ok=True)
        storage.make_folder(kept)
        files = (path for path in folder.glob("[!.]*") if path.is_file())
        for path in sorted(files, key=lambda path: path.name == "run.json"):  # it marks the end
            storage.write_atomically(kept / path.name, path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot keep the earlier results in {kept}: {error}.") from None


def _format_of(folder: Path) -> int | None:
    """Of its last finished sweep, if there is one. Refuses a newer one."""
    try:
        version = json.loads((folder / "run.json").read_bytes())["format"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return storage.check_format(folder / "run.json", version)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps two processes from mixing their tables. The lock ends with its process."""
    try:
        lock = (folder / ".lock").open("a")
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
