"""One rule for every file that we write: replace or delete only what is ours and unedited.

It imports nothing heavy, so that a command can check its folder before any other work.
"""

import contextlib
import fcntl
import hashlib
import itertools
import logging
import os
import re
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from jaxrl_transfer.core.errors import UserError

RECORD = ".jaxrl-transfer-files"
"""In a folder, the hashes of all that we have written there."""
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")
_log = logging.getLogger(__name__)


def check(folder: Path, names: Iterable[str]) -> None:
    """Refuse if writing these files might replace one of the user's."""
    for name in names:
        if not _is_free(folder, name):
            raise refusal(folder / name)


def write(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write all of these files, or none if one of the user's is in the way."""
    for name, content in contents.items():
        if not _is_free(folder, name, content):
            raise refusal(folder / name)
    for name, content in contents.items():
        make_folder((folder / name).parent)
        claim(folder, name, content)  # first, so that an interrupted run can be repeated
        replace(folder / name, content)


def write_beside(folder: Path, name: str, content: bytes) -> Path:
    """Write a file, as NAME.new.SUFFIX if one of the user's has its name. Gives its path."""
    chosen = free_name(folder, name, content)
    write(folder, {chosen: content})
    spares = itertools.dropwhile(chosen.__ne__, _names(name, "new"))
    for spare in itertools.takewhile(lambda x: (folder / x).exists(), spares):
        if spare != chosen:  # it stood beside a file that has since gone
            remove(folder, spare)
    if chosen != name:
        _log.warning("Kept your %s. The new one is %s.", folder / name, folder / chosen)
    return folder / chosen


def write_moving_aside(folder: Path, name: str, content: bytes) -> None:
    """Write a file that is found by its name. One of the user's becomes NAME.edited.SUFFIX."""
    if not _is_free(folder, name, content):
        aside = next(x for x in _names(name, "edited") if not os.path.lexists(folder / x))
        with as_user_error("move", folder / name):
            (folder / name).rename(folder / aside)
        _log.warning("%s had changed, and is kept as %s.", folder / name, folder / aside)
    write(folder, {name: content})


def remove(folder: Path, name: str) -> None:
    """Delete a file if it is ours and unedited. A link is always the user's."""
    with as_user_error("remove", path := folder / name):
        if path.is_file() and not path.is_symlink() and _hash(path) in _recorded(folder, name):
            path.unlink(missing_ok=True)


def free_name(folder: Path, name: str, content: bytes) -> str:
    """`name`, or else the first of NAME.new.SUFFIX and so on that holds nothing of the user's."""
    return next(x for x in _names(name, "new") if _is_free(folder, x, content))


def claim(folder: Path, name: str, content: bytes) -> None:
    """Record that this content is ours. Where that fails, the file will pass for the user's."""
    digest = hashlib.sha256(content).hexdigest().encode()
    for record in _records(folder, name):
        # Only ever appended to, so that processes which share the folder need no lock.
        with contextlib.suppress(OSError), record.open("a+b") as file:
            file.seek(0)
            if digest not in file.read():
                file.write(b"\n" + digest)


def is_vacant(path: Path) -> bool:
    """Whether nothing is there to lose: no file, or an empty one such as `tempfile` makes."""
    with as_user_error("use", path):
        try:
            found = path.stat()
        except FileNotFoundError:
            return True
    return stat.S_ISREG(found.st_mode) and not found.st_size


def refusal(path: Path) -> UserError:
    return UserError(f"{path} exists and is not as jaxrl-transfer wrote it. Move it first.")


def replace(path: Path, content: bytes) -> None:
    """Write over what is there, for a caller who knows that it is ours. Readers see the old file
    or the new one, even if this process is killed. Follows a link, and keeps the file's mode.
    """
    with as_user_error("write", path):
        target = Path(os.path.realpath(path))
        clear_partials(target.parent)
        with _partial_in(target.parent) as (partial, file):
            if target.exists():
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(content)
            file.flush()
            partial.replace(target)


def clear_partials(folder: Path) -> None:
    """Delete what killed processes left half written. A living writer holds its file's lock."""
    with contextlib.suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):  # noqa: PTH208
            with contextlib.suppress(OSError), (folder / name).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                (folder / name).unlink()


def make_folder(path: Path) -> None:
    with as_user_error("create the folder", path):
        path.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def as_user_error(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot {verb} {path}: {error.strerror}.") from None


@contextlib.contextmanager
def _partial_in(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    while True:
        partial = folder / f".{uuid.uuid4().hex}.partial"
        with partial.open("xb") as file:
            try:
                with contextlib.suppress(OSError):  # where nothing can lock, nothing is cleared
                    fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # or another process cleared it before it was locked
                    yield partial, file
                    return
            finally:
                partial.unlink(missing_ok=True)


def _is_free(folder: Path, name: str, content: bytes | None = None) -> bool:
    """Whether a write would lose nothing of the user's. Nor does writing what is already there."""
    if is_vacant(path := folder / name):
        return True
    same = set() if content is None else {hashlib.sha256(content).hexdigest().encode()}
    with as_user_error("use", path):
        return path.is_file() and _hash(path) in _recorded(folder, name) | same


def _records(folder: Path, name: str) -> list[Path]:
    """A file behind a link may be written by either of its names."""
    path = folder / name
    return [folder / RECORD, *([path.resolve().parent / RECORD] if path.is_symlink() else ())]


def _recorded(folder: Path, name: str) -> set[bytes]:
    readable = (path for path in _records(folder, name) if os.access(path, os.R_OK))
    return {digest for path in readable for digest in path.read_bytes().split()}


def _hash(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().encode()


def _names(name: str, mark: str) -> Iterator[str]:
    yield name
    for number in itertools.chain([""], itertools.count(2)):
        yield str(Path(name).with_suffix(f".{mark}{number}{Path(name).suffix}"))
