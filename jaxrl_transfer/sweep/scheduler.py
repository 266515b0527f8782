"""Run a plan's batches in short jobs, a thread for each, while this one stores what they find."""

import collections
import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_transfer.core.runtime import in_32_bits
from jaxrl_transfer.sweep import jobs
from jaxrl_transfer.sweep.plan import Batch, Lane, SweepPlan
from jaxrl_transfer.sweep.program import code_as_run, program_for
from jaxrl_transfer.sweep.source_bank import SourceBank
from jaxrl_transfer.sweep.store import Arrays, Record, RunStore, Shelf
from jaxrl_transfer.sweep.tracing import Variant
from jaxrl_transfer.sweep.workers import Pool, Workers

SAVE_SECONDS = 20.0
"""With one job's length, the most work that a killed sweep loses."""

MOST_UNSAVED_BYTES = 2**26

Listener = Callable[[Batch, Record, int], None]
"""Told of a batch, all that it has so far, and the episode that it was at when last reported."""


class Pace:
    """How many episodes of one program to ask for, so that a job takes about `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.episodes, self._quickest = seconds, 1, float("inf")

    def observe(self, played: int, seconds: float) -> None:
        if played:
            # Each call also builds and solves the task. Where that is slow, calls grow to match.
            self._quickest = min(self._quickest, seconds)
            wanted = max(self.seconds, min(8 * self._quickest, SAVE_SECONDS))
            self.episodes = max(1, int(played * min(wanted / max(seconds, 1e-6), 1000)))


class Scheduler:
    def __init__(self, plan: SweepPlan, workers: Workers, store: RunStore, sources: Shelf) -> None:
        self.plan, self.workers, self.store = plan, workers, store
        self._bank = SourceBank(sources, plan.batches)
        self._paces: dict[Variant, Pace] = collections.defaultdict(
            lambda: Pace(workers.call_seconds)
        )
        self._waiting = {pool.platform: collections.deque[Batch]() for pool in workers.pools}
        for batch in plan.batches:
            self._waiting[batch.pool.platform].append(batch)
        # Bounded, since each holds a state, which must not pile up on a card while a disk is slow.
        room = 8 if all(batch.pool.platform == "cpu" for batch in plan.batches) else 1
        self._news: queue.Queue[tuple[Batch, Record] | BaseException] = queue.Queue(room)
        self._stopping, self._threads = threading.Event(), collections.Counter[str]()
        self._latest: dict[Batch, Record] = {}
        self._unsaved: list[Record] = []
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    def run(self, listener: Listener) -> None:
        left, reached = len(self.plan.batches), dict[Batch, int]()
        largest = max((batch.bytes for batch in self.plan.batches), default=1)
        if self.workers.share_memory:
            threading.Thread(target=self._compile_ahead).start()
        try:
            while left:
                for pool in self.workers.pools:
                    self._add_threads(pool, largest)
                with contextlib.suppress(queue.Empty):
                    if isinstance(news := self._news.get(timeout=1), BaseException):
                        raise news
                    batch, record = news
                    self._keep(batch, record)
                    listener(batch, record, reached.get(batch, batch.first_episode))
                    reached[batch], left = record.episode, left - record.finished
                overdue = time.monotonic() - self._saved_at > SAVE_SECONDS
                if overdue or self._unsaved_bytes > MOST_UNSAVED_BYTES:
                    self._save(snapshots=overdue)
        finally:
            self._stopping.set()
            self._save(snapshots=True)

    @in_32_bits
    def _compile_ahead(self) -> None:
        """Loops take longest to compile, so they begin while batches still collect and start."""
        fixed = (x for x in self.plan.batches if not x.lanes[0][0].facts.margin)
        with contextlib.suppress(Exception):  # the batch that needs the loop will raise it
            for variant in dict.fromkeys(batch.variant for batch in fixed):
                if not self._stopping.is_set():
                    self.workers.run(jobs.compile_loop, 0, [], variant)

    def _keep(self, batch: Batch, record: Record) -> None:
        if self.store.folder and not record.finished:
            self._latest[batch] = record
        elif self.store.folder:
            self._latest.pop(batch, None)
            self._unsaved.append(record)
            self._unsaved_bytes += sum(array.nbytes for array in record.state.values())

    def _save(self, snapshots: bool) -> None:
        finished, self._unsaved, self._unsaved_bytes = self._unsaved, [], 0
        self.store.write(finished)
        if snapshots:
            while self._latest:
                self.store.snapshot(self._latest.popitem()[1])
            self._saved_at = time.monotonic()
        self._bank.flush()

    def _add_threads(self, pool: Pool, largest_bytes: int) -> None:
        wanted = self.workers.threads(pool)
        if pool.platform == "cpu" and self.workers.share_memory:
            wanted = max(1, min(wanted, pool.memory // (2 * largest_bytes)))
        while self._threads[pool.platform] < wanted and self._waiting[pool.platform]:
            arguments = self._waiting[pool.platform], self._threads[pool.platform]
            threading.Thread(target=self._work, args=arguments).start()
            self._threads[pool.platform] += 1

    def _work(self, waiting: collections.deque[Batch], thread: int) -> None:
        try:
            while not self._stopping.is_set():
                try:
                    batch = waiting.popleft()
                except IndexError:
                    return
                self._drive(batch, thread)
        except BaseException as error:
            self._tell(error)

    def _tell(self, news: tuple[Batch, Record] | BaseException) -> None:
        while not self._stopping.is_set():
            with contextlib.suppress(queue.Full):
                return self._news.put(news, timeout=0.2)

    @in_32_bits  # each thread has its own setting
    def _drive(self, batch: Batch, thread: int) -> None:
        """Take one batch to its last episode. Its state stays on the device throughout."""
        variant, facts, stops = batch.variant, batch.lanes[0][0].facts, batch.checkpoints
        leaves, pace = self._inputs(variant, batch.lanes, thread), self._paces[variant]
        record = self._first_record(batch, variant, leaves, thread)
        stopped = False
        while not record.finished and not self._stopping.is_set():
            sized = dataclasses.replace(variant, capacity=record.capacity)
            span = record.episode, stops[-1] if stopped else record.episode + pace.episodes
            ahead = stops[np.searchsorted(stops, record.episode, "right") :]
            outcome: jobs.Outcome = self.workers.run(
                jobs.advance, thread, leaves, sized, record.state, span, ahead, facts
            )
            pace.observe(outcome.played, outcome.seconds)
            stopped = not outcome.played and outcome.episode > record.episode
            # A finished run needs no more room, and may be at a learner's limit.
            capacity = record.capacity if outcome.episode == stops[-1] else outcome.capacity
            scores = {name: x[: len(batch.lanes)] for name, x in outcome.scores.items()}
            for name, earlier in record.scores.items():
                scores[name] = np.hstack([earlier, scores[name]])
            record = dataclasses.replace(
                record,
                state=outcome.state,
                capacity=capacity,
                code=self._code(variant, capacity),
                episode=outcome.episode,
                changed=outcome.changed,
                scores=scores,
            )
            self._tell((batch, record))

    def _code(self, variant: Variant, capacity: int) -> str | None:
        if not self.store.folder:
            return None
        return code_as_run(variant.signature, variant.platform, variant.width, capacity)

    def _first_record(
        self, batch: Batch, variant: Variant, leaves: list[Any], thread: int
    ) -> Record:
        fixed = batch.keys, list(batch.checkpoints), batch.pool.platform, batch.width
        if batch.stored is None:
            rows = self._source_rows(batch, variant, thread)
            facts = batch.lanes[0][0].facts
            state, capacity = self.workers.run(jobs.start, thread, leaves, variant, rows, facts)
            return Record(*fixed, capacity, 0, self.workers.versions, {}, state)
        entry, places = batch.stored
        stored = self.store.record(entry)
        if stored is None:  # another process has gone further, and removed their snapshot
            afresh = dataclasses.replace(batch, stored=None)
            return self._first_record(afresh, variant, leaves, thread)
        versions = merged_versions([stored.versions, self.workers.versions])
        state = stored.take(places + places[-1:] * (batch.width - len(places))).state
        scores = stored.take(places).scores
        return Record(*fixed, stored.capacity, stored.episode, versions, scores, state)

    def _source_rows(self, batch: Batch, variant: Variant, thread: int) -> Arrays:
        if (collector := variant.collector) is None:
            return {}

        def collect(lanes: list[Lane]) -> Arrays:
            leaves = self._inputs(collector, lanes, thread)
            return self.workers.run(jobs.collect, thread, leaves, collector)

        rows = self._bank.rows(batch.lanes, collect)
        rows += rows[-1:] * (batch.width - len(rows))
        return {name: np.stack([lane[name] for lane in rows]) for name in rows[0]}

    def _inputs(self, variant: Variant, lanes: list[Lane], thread: int) -> list[Any]:
        count = len(variant.signature.leaves)  # the seed is the last, and a collector has fewer
        each = [[*cell.leaves[-count:-1], np.int32(seed)] for cell, seed in lanes]
        return self.workers.place(program_for(variant).arguments(each), variant.platform, thread)


def merged_versions(versions: list[dict[str, str]]) -> dict[str, str]:
    """Every version of each library, as in "0.10.1, 0.12.2"."""
    found: dict[str, set[str]] = collections.defaultdict(set)
    for each in versions:
        for name, version in each.items():
            found[name].update(version.split(", "))
    return {name: ", ".join(sorted(found[name])) for name in found}
