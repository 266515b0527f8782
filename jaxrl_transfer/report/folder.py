"""Whose a results folder is, and who may write its tables now."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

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
    return folder / STORE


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
