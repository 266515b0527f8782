"""Runs on disk, by cell content and seed.

    STORE/<cell>/cell.json                  its settings, and its batch width on each platform
    STORE/<cell>/<seed>.<plan>.safetensors  one run's state and scores

`cell` hashes all that decides a result, and `plan` the episodes and checkpoints asked for, so a new
config never overwrites an old one's files. Every file is whole and valid by itself, so processes
that share a folder need no lock.
"""

import collections
import contextlib
import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl_transfer.core import storage
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.core.settings import fields_of

Arrays = dict[str, np.ndarray]

REVISION = 1
"""Raise this when a release changes what a built-in learner or task computes."""


@dataclasses.dataclass
class Record:
    """One run so far.

    Attributes:
        checkpoints: All that it is to be scored at. The last is its episode budget.
        scores: A column for each score, with a row for each checkpoint passed.
        state: None before it starts, and once a finished run has been stored.
    """

    checkpoints: tuple[int, ...]
    capacity: int
    episode: int = 0
    scores: Arrays = dataclasses.field(default_factory=dict)
    state: Arrays | None = None
    changed: np.ndarray | None = None


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]


def describe(node: Any) -> Any:
    """All that a tree of settings holds, as JSON values, with arrays as their hashes."""
    if isinstance(node, PyTree):
        fields = {
            field.name: describe(getattr(node, field.name)) for field in fields_of(type(node))
        }
        return {type(node).__qualname__: fields}
    if isinstance(node, dict):
        return {str(key): describe(value) for key, value in node.items()}
    if isinstance(node, tuple | list):
        return [describe(item) for item in node]
    if hasattr(node, "dtype"):
        array = np.asarray(node)
        return [array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).hexdigest()]
    # A function or other object has no stable text; the digest of the traced code covers it.
    return node if node is None or isinstance(node, int | float | str) else type(node).__qualname__


class CellStore:
    """One cell's files. With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None, plan: str) -> None:
        self.folder, self.plan = folder, plan
        self._files = collections.defaultdict(list)
        for path in sorted(folder.glob("*.safetensors")) if folder else ():
            self._files[path.name.partition(".")[0]].append(path)

    @property
    def is_empty(self) -> bool:
        return not self._files

    def width(self, platform: str) -> int | None:
        """The batch width that this cell first ran at."""
        return self._description().get("batch_width", {}).get(platform)

    def create(self, resolved: dict[str, Any], platform: str, width: int) -> None:
        if self.folder and self.width(platform) is None:
            widths = self._description().get("batch_width", {}) | {platform: width}
            content = {"format": storage.FORMAT_VERSION, **resolved, "batch_width": widths}
            storage.make_folder(self.folder)
            storage.write_atomically(self.folder / "cell.json", json.dumps(content).encode())

    def checkpoints_to_continue(self, spaced: np.ndarray) -> np.ndarray:
        """Spaced checkpoints, moved onto those of a shorter stored run so that it can go on."""
        own = (path for paths in self._files.values() for path in paths if self._is_own(path))
        if record := next(filter(None, map(_read, own)), None):
            return np.array(record.checkpoints)
        records = filter(None, map(_read, next(iter(self._files.values()), [])))
        shorter = [record for record in records if record.scores and record.episode < spaced[-1]]
        if not shorter:
            return spaced
        record = max(shorter, key=lambda record: record.episode)
        stored = record.scores["episode"]
        if not len(stored):
            return spaced
        after = np.searchsorted(stored, spaced).clip(max=len(stored) - 1)
        before = (after - 1).clip(0)
        nearest = stored[np.where(spaced - stored[before] <= stored[after] - spaced, before, after)]
        moved = np.where(spaced <= record.episode, nearest, spaced)
        near_enough = np.abs(moved - spaced).max() <= spaced[0] / 2
        return moved if near_enough and (np.diff(moved) > 0).all() else spaced

    def load(self, seed: int, checkpoints: tuple[int, ...]) -> Record | None:
        """The furthest stored run of this seed that can go on to give every checkpoint."""

        def usable(record: Record) -> bool:
            passed = [at for at in checkpoints if at <= record.episode]
            return record.episode <= checkpoints[-1] and set(passed) <= set(
                record.scores["episode"]
            )

        records = filter(usable, filter(None, map(_read, self._files.get(str(seed), []))))
        record = max(records, key=lambda record: record.episode, default=None)
        return record and dataclasses.replace(record, checkpoints=checkpoints)

    def save(self, seed: int, record: Record) -> None:
        if not self.folder or record.state is None:
            return
        path = self.folder / f"{seed}.{self.plan}.safetensors"
        if record.episode < record.checkpoints[-1]:
            stored = _read(path)
            if stored and stored.episode > record.episode:  # another process is further on
                return
        arrays = {f"state{name}": array for name, array in record.state.items()}
        arrays |= {f"score.{name}": column for name, column in record.scores.items()}
        if record.changed is not None:
            arrays["changed"] = record.changed
        header = {name: getattr(record, name) for name in ("checkpoints", "capacity", "episode")}
        storage.save(path, arrays, header)

    def _is_own(self, path: Path) -> bool:
        return path.name.split(".")[1] == self.plan

    def _description(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.folder / "cell.json").read_bytes()) if self.folder else {}
        return {}


def _read(path: Path) -> Record | None:
    """None for a damaged file, whose run is then computed again."""
    try:
        arrays, header = storage.load(path)
    except storage.DamagedFileError:
        return None

    del header["format"]

    def section(prefix: str) -> Arrays:
        return {name[len(prefix) :]: x for name, x in arrays.items() if name.startswith(prefix)}

    return Record(
        **header, scores=section("score."), state=section("state"), changed=arrays.get("changed")
    )
