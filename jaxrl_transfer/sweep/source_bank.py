"""Source rows, collected once for all the learners of a sweep and kept for a resume."""

import collections
import concurrent.futures
import threading
from collections.abc import Callable, Sequence

import numpy as np

from jaxrl_transfer.sweep.plan import Batch, Lane
from jaxrl_transfer.sweep.store import Arrays, LaneKey, Shelf

MOST_HELD_BYTES = 2**31
"""Beyond this, rows that a later batch needs are read or collected again."""

MOST_FILE_BYTES = 2**26


class SourceBank:
    """Any thread may ask for rows. `flush` writes those that are new."""

    def __init__(self, shelf: Shelf, batches: Sequence[Batch]) -> None:
        self._shelf, self._lock, self._held_bytes = shelf, threading.Lock(), 0
        self._wanted = collections.Counter(
            _key(lane) for batch in batches if not batch.stored for lane in batch.lanes
        )
        self._held: dict[LaneKey, concurrent.futures.Future[Arrays]] = {}
        self._unwritten: dict[str, dict[LaneKey, Arrays]] = collections.defaultdict(dict)

    def rows(self, lanes: list[Lane], collect: Callable[[list[Lane]], Arrays]) -> list[Arrays]:
        """Each lane's rows. `collect` is asked for those that no one has, or is working on."""
        with self._lock:
            mine = {_key(lane): lane for lane in lanes if _key(lane) not in self._held}
            self._held |= {key: concurrent.futures.Future() for key in mine}
            futures = {_key(lane): self._held[_key(lane)] for lane in lanes}
        try:
            found = {key: rows for key in mine if (rows := self._stored(key))}
            if missing := [key for key in mine if key not in found]:
                columns = collect([mine[key] for key in missing])
                new = {key: _row(columns, row) for row, key in enumerate(missing)}
                found |= new
                with self._lock:
                    for key, rows in new.items() if self._shelf.folder else ():
                        self._unwritten[repr(_shapes(rows))][key] = rows
        except BaseException as error:
            for key in mine:
                futures[key].set_exception(error)
            raise
        for key, rows in found.items():
            futures[key].set_result(rows)
        result = [futures[_key(lane)].result() for lane in lanes]
        with self._lock:
            self._held_bytes += sum(map(_bytes, found.values()))
            self._wanted.subtract(map(_key, lanes))
            for key, future in futures.items():
                done = self._wanted[key] <= 0 or self._held_bytes > MOST_HELD_BYTES
                if done and self._held.get(key) is future:
                    self._held_bytes -= _bytes(self._held.pop(key).result())
        return result

    def flush(self) -> None:
        with self._lock:
            groups, self._unwritten = self._unwritten, collections.defaultdict(dict)
        for group in groups.values():
            keys, first = list(group), next(iter(group.values()))
            size = max(1, MOST_FILE_BYTES // max(_bytes(first), 1))
            for lanes in (keys[start : start + size] for start in range(0, len(keys), size)):
                arrays = {name: np.stack([group[key][name] for key in lanes]) for name in first}
                self._shelf.keep(lanes, arrays)

    def _stored(self, key: LaneKey) -> Arrays | None:
        for entry, row in self._shelf.places.get(key, ()):
            if content := self._shelf.load(entry):
                return _row(content[0], row)
        return None


def _key(lane: Lane) -> LaneKey:
    return lane[0].source_key or "", lane[1]


def _row(columns: Arrays, row: int) -> Arrays:
    return {name: column[row] for name, column in columns.items()}


def _shapes(rows: Arrays) -> list[tuple[str, tuple[int, ...], str]]:
    return [(name, column.shape, column.dtype.str) for name, column in sorted(rows.items())]


def _bytes(rows: Arrays) -> int:
    return sum(column.nbytes for column in rows.values())
