"""Whose a results folder is, and who may write its tables now."""

import contextlib
import fcntl
import json
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxrl_transfer.core import files, storage
from jaxrl_transfer.core.errors import UserError

STORE = "jaxrl-transfer-store"
"""Made before anything else, so its presence marks the folder as ours."""


def store_in(folder: Path) -> Path:
    """Where runs are kept in a results folder. Refuses a folder that holds something else."""
    with files.as_user_error("use", folder):
        names = sorted(path.name for path in folder.iterdir()) if folder.exists() else []
    others = [name for name in names if not name.startswith(".")]
    if others and STORE not in names:
        raise UserError(
            f"{folder} holds other files, such as {others[0]}. Choose a new or empty folder."
        )
    _format_of(folder)
    return folder / STORE


def keep_earlier_format(folder: Path) -> None:
    """Copy an earlier release's tables and report into a subfolder. It kept no record of what it
    wrote, so only a copy makes them safe to replace.
    """
    version = _format_of(folder)
    kept = folder / f"format-{version}"
    if version in (None, storage.FORMAT_VERSION) or (kept / "run.json").exists():
        return
    paths = filter(Path.is_file, [*folder.glob("[!.]*"), *folder.glob("figures/[!.]*")])
    with files.as_user_error("keep the earlier results in", kept):
        for path in sorted(paths, key=lambda path: path == folder / "run.json"):  # it marks the end
            name, content = str(path.relative_to(folder)), path.read_bytes()
            copy = kept / files.free_name(kept, name, content)
            files.make_folder(copy.parent)
            files.replace(copy, content)
            shutil.copymode(path, copy)
            files.claim(folder, name, content)
    logging.getLogger(__name__).warning("Copied the earlier tables and report to %s.", kept)


def _format_of(folder: Path) -> int | None:
    """Of its last finished sweep, if there is one. Refuses a newer one."""
    try:
        version = int(json.loads((folder / "run.json").read_bytes())["format"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return storage.check_format(folder / "run.json", version)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps two processes from mixing their tables. The lock ends with its process."""
    with files.as_user_error("write in", folder):
        lock = (folder / ".lock").open("a")
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
