"""Runs and source data on disk, many lanes to a file.

    STORE/runs/*.safetensors     lanes that are at one episode: their states and scores
    STORE/sources/*.safetensors  lanes' source rows

A lane is known by a hash of all that decides its result, and by its seed. A file is named by the
hash of its header, so a damaged header is found without reading the arrays. Every file is whole and
valid by itself, so processes that share a folder need no lock. Only a snapshot of unfinished lanes
is ever removed, once those lanes are stored further on.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_transfer.core import files, storage
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.storage import Arrays

LaneKey = tuple[str, int]
"""The hash of a cell or of its source, and a seed."""


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]


@dataclasses.dataclass
class Record:
    """Lanes that are at the same episode. Each array leads with an axis over them.

    Attributes:
        checkpoints: All that they are to be scored at. The last is their episode budget.
        platform, width: What they ran on, which can change a run's bits.
        code: `program.code_as_run`, as it was.
        scores: A column for each checkpoint passed.
    """

    lanes: list[LaneKey]
    checkpoints: list[int]
    platform: str
    width: int
    capacity: int
    episode: int
    versions: dict[str, str]
    scores: Arrays
    state: dict[str, Any]
    changed: Any = None
    code: str | None = None

    @property
    def finished(self) -> bool:
        return self.episode == self.checkpoints[-1]

    @property
    def header(self) -> dict[str, Any]:
        """All but the lanes and their arrays."""
        names = "checkpoints", "platform", "width", "capacity", "episode", "versions", "code"
        scored = self.scores["episode"][0].tolist()
        return {name: getattr(self, name) for name in names} | {"scored": scored}

    def arrays(self) -> Arrays:
        """By their names in a file, on the host, without the lanes that only fill the width."""
        named = {f"state{name}": array for name, array in self.state.items()}
        named |= {f"score.{name}": column for name, column in self.scores.items()}
        named |= {} if self.changed is None else {"changed": self.changed}
        return {name: np.asarray(array)[: len(self.lanes)] for name, array in named.items()}

    def take(self, rows: Sequence[int]) -> "Record":
        scores, state, changed = jax.tree.map(
            lambda x: np.asarray(x)[list(rows)], (self.scores, self.state, self.changed)
        )
        lanes = [self.lanes[row] for row in rows]
        return dataclasses.replace(self, lanes=lanes, scores=scores, state=state, changed=changed)


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A file and its header, which is read without its arrays."""

    path: Path
    header: dict[str, Any]


class Shelf:
    """One folder of files, each of which lists its lanes. With no folder, it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self.load = folder, functools.lru_cache(3)(self._load)
        self.places: dict[LaneKey, list[tuple[Entry, int]]] = collections.defaultdict(list)
        for path in sorted(folder.glob("*.safetensors")) if folder else ():
            with contextlib.suppress(storage.DamagedFileError):
                if digest(header := storage.load_header(path)) == path.stem:
                    self._list(Entry(path, header))

    def save(
        self, lanes: Sequence[LaneKey], arrays: Arrays, header: dict[str, Any]
    ) -> Entry | None:
        if not self.folder:
            return None
        header = header | {"lanes": lanes}
        path = self.folder / f"{digest(header)}.safetensors"
        files.make_folder(self.folder)
        storage.save(path, arrays, header)
        return Entry(path, header)

    def keep(self, lanes: Sequence[LaneKey], arrays: Arrays) -> None:
        """Save these lanes, and list them for this process too."""
        if entry := self.save(lanes, arrays, {}):
            self._list(entry)

    def _list(self, entry: Entry) -> None:
        for row, (key, seed) in enumerate(entry.header["lanes"]):
            self.places[key, seed].append((entry, row))

    def _load(self, entry: Entry) -> tuple[Arrays, dict[str, Any]] | None:
        """None for a damaged file, whose lanes are then computed again."""
        try:
            return storage.load(entry.path)
        except storage.DamagedFileError:
            return None


class RunStore(Shelf):
    """The shelf of runs."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__(folder)
        self._serves = functools.cache(self._can_serve)
        self._snapshots: dict[str, list[Entry]] = collections.defaultdict(list)
        for entry in {entry for places in self.places.values() for entry, _ in places}:
            lanes, checkpoints = entry.header["lanes"], entry.header["checkpoints"]
            if entry.header["episode"] < checkpoints[-1]:
                self._snapshots[digest([lanes, checkpoints])].append(entry)

    def record(self, entry: Entry) -> Record | None:
        if (content := self.load(entry)) is None:
            return None
        arrays, header = content
        fields = {x: header[x] for x in header.keys() - {"format", "lanes", "scored"}}
        return Record(
            [(key, seed) for key, seed in header["lanes"]],
            **fields,
            scores=storage.section(arrays, "score."),
            state=storage.section(arrays, "state"),
            changed=arrays.get("changed"),
        )

    def finished(self, entry: Entry, rows: Sequence[int]) -> Record:
        """These lanes' scores, without their states."""
        if (record := self.record(entry)) is None:
            raise UserError(f"{entry.path} changed during the sweep. Run the same command again.")
        return dataclasses.replace(record, state={}).take(rows)

    def write(self, records: Sequence[Record]) -> None:
        """As few files as their shapes allow. Each one's snapshot is then removed."""
        groups = collections.defaultdict(list)
        for record in records:
            arrays = record.arrays()
            shapes = [(name, x.shape[1:], x.dtype.str) for name, x in arrays.items()]
            groups[digest([record.header, shapes])].append((record, arrays))
        for group in groups.values():
            lanes = [lane for record, _ in group for lane in record.lanes]
            arrays = jax.tree.map(lambda *parts: np.concatenate(parts), *(x for _, x in group))
            self.save(lanes, arrays, group[0][0].header)
        for record in records:
            self._remove_snapshots(record)

    def snapshot(self, record: Record) -> None:
        if entry := self.save(record.lanes, record.arrays(), record.header):
            self._remove_snapshots(record, but=entry.path)
            self._snapshots[digest([record.lanes, record.checkpoints])].append(entry)

    def _remove_snapshots(self, record: Record, but: Path | None = None) -> None:
        for entry in self._snapshots.pop(digest([record.lanes, record.checkpoints]), ()):
            if entry.header["episode"] <= record.episode and entry.path != but:
                entry.path.unlink(missing_ok=True)

    def checkpoints_to_continue(self, lane: LaneKey, spaced: np.ndarray) -> np.ndarray:
        """Spaced checkpoints, moved onto those of a shorter stored run so that it can go on."""

        def near_enough(moved: np.ndarray) -> bool:
            if moved.shape != spaced.shape or moved[-1] != spaced[-1]:
                return False
            return bool(np.abs(moved - spaced).max() <= spaced[0] / 2 and all(np.diff(moved) > 0))

        headers = [entry.header for entry, _ in self.places.get(lane, ())]
        tried = [np.array(header["checkpoints"]) for header in headers]
        tried.sort(key=lambda moved: not np.array_equal(moved, spaced))
        shorter = [x for x in headers if x["scored"] and x["episode"] < spaced[-1]]
        if header := max(shorter, key=lambda header: header["episode"], default=None):
            stored = np.array(header["scored"])
            after = np.searchsorted(stored, spaced).clip(max=len(stored) - 1)
            before = (after - 1).clip(0)
            nearer = np.where(spaced - stored[before] <= stored[after] - spaced, before, after)
            tried.append(np.where(spaced <= header["episode"], stored[nearer], spaced))
        return next(filter(near_enough, tried), spaced)

    def furthest(
        self, lane: LaneKey, checkpoints: tuple[int, ...], is_current: Callable[[Entry], bool]
    ) -> tuple[Entry, int] | None:
        """The furthest sound run of this lane that can go on to give every checkpoint."""
        places = sorted(self.places.get(lane, ()), key=lambda place: -place[0].header["episode"])
        sound = (place for place in places if self._serves(place[0], checkpoints))
        return next((place for place in sound if is_current(place[0])), None)

    def _can_serve(self, entry: Entry, checkpoints: tuple[int, ...]) -> bool:
        episode, scored = entry.header["episode"], set(entry.header["scored"])
        passed = {at for at in checkpoints if at <= episode}
        return episode <= checkpoints[-1] and passed <= scored and self.load(entry) is not None
