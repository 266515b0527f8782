"""Run a plan's lanes in short jobs, storing each run as it goes."""

import collections
import concurrent.futures
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

from jaxrl_transfer.core.data import FIRST_CAPACITY
from jaxrl_transfer.sweep.plan import Plan, PlannedCell
from jaxrl_transfer.sweep.program import Job, Outcome
from jaxrl_transfer.sweep.store import Arrays, Record
from jaxrl_transfer.sweep.workers import Workers

SAVE_SECONDS = 20.0
"""With one job's length, the most work that a killed sweep loses."""


@dataclasses.dataclass
class Lane:
    cell: PlannedCell
    seed: int
    record: Record
    is_first: bool

    def release(self) -> None:
        """Keep only what the tables need, which has a map of changed pairs for the first seed."""
        self.record.state = None
        self.record.changed = self.record.changed if self.is_first else None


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


class Batch:
    """Lanes that are at the same episode and go on together."""

    def __init__(self, lanes: list[Lane], pace: Pace) -> None:
        self.lanes, self.pace, self.saved_at = lanes, pace, time.monotonic()
        first = lanes[0].record
        self.checkpoints, self.episode, self.capacity = (
            first.checkpoints,
            first.episode,
            first.capacity,
        )
        # The last lane is repeated to fill the batch, because a run's bits can depend on the width.
        full = lanes + lanes[-1:] * (lanes[0].cell.width - len(lanes))
        self.runs = [lane.cell.run.replace(seed=np.int32(lane.seed)) for lane in full]
        self.state: Arrays | None = None
        if first.state is not None:
            states = [lane.record.state or {} for lane in full]
            self.state = {name: np.stack([state[name] for state in states]) for name in first.state}
        self._unsaved: list[Arrays] = []
        self._changed: np.ndarray | None = None

    @property
    def finished(self) -> bool:
        return self.episode == self.checkpoints[-1]

    def job(self) -> Job:
        ahead = self.checkpoints[np.searchsorted(self.checkpoints, self.episode, "right") :]
        until = self.episode + self.pace.episodes
        code = self.lanes[0].cell.code_digest
        return Job(self.runs, self.state, self.capacity, self.episode, until, ahead, code)

    def absorb(self, outcome: Outcome) -> None:
        self.pace.observe(outcome.played, outcome.seconds)
        self.state, self.capacity, self.episode = outcome.state, outcome.capacity, outcome.episode
        self._unsaved.append(outcome.scores)
        self._changed = outcome.changed

    def save(self) -> None:
        unsaved, self._unsaved = self._unsaved, []
        if not unsaved or self.state is None:
            return
        scores = {name: np.concatenate([part[name] for part in unsaved], 1) for name in unsaved[0]}
        for index, lane in enumerate(self.lanes):
            old = lane.record.scores
            lane.record = Record(
                self.checkpoints,
                self.capacity,
                self.episode,
                {
                    name: np.append(old.get(name, x[index, :0]), x[index])
                    for name, x in scores.items()
                },
                {name: array[index] for name, array in self.state.items()},
                None if self._changed is None else self._changed[index].copy(),
            )
            lane.cell.store.save(lane.seed, lane.record)
            lane.release()
        self.saved_at = time.monotonic()


class Scheduler:
    """`report` is told of each number of episodes that is done or found in the store."""

    def __init__(self, plan: Plan, workers: Workers, report: Callable[[int], None]) -> None:
        self.plan, self.workers, self.report = plan, workers, report
        self.lanes: dict[PlannedCell, list[Lane]] = {cell: [] for cell in plan.cells}
        self.computed_episodes = 0

    def run(self) -> None:
        self.workers.limit(self.plan.batch_bytes)
        waiting = self._batches()
        running: dict[concurrent.futures.Future[Outcome], Batch] = {}
        try:
            while True:
                # Twice the workers: none waits for this thread, and the last runs end together.
                for batch in itertools.islice(
                    waiting, max(0, 2 * self.workers.count() - len(running))
                ):
                    running[self.workers.submit(batch.job())] = batch
                if not running:
                    return
                done, _ = concurrent.futures.wait(running, 1, concurrent.futures.FIRST_COMPLETED)
                for future in done:
                    outcome, batch = self.workers.outcome(future), running.pop(future)
                    episodes = len(batch.lanes) * (outcome.episode - batch.episode)
                    self.computed_episodes += episodes
                    self.report(episodes)
                    batch.absorb(outcome)
                    if not batch.finished:  # before saving, so that the device does not wait
                        running[self.workers.submit(batch.job())] = batch
                    if batch.finished or time.monotonic() - batch.saved_at > SAVE_SECONDS:
                        batch.save()
        finally:
            for batch in running.values():
                batch.save()

    def _batches(self) -> Iterator[Batch]:
        """Programs take turns, so that they compile side by side and the time left is steady."""
        programs = collections.defaultdict(list)
        for cell in self.plan.cells:
            programs[cell.layout, cell.width].append(cell)
        turns = itertools.zip_longest(*map(self._batches_of_program, programs.values()))
        return (batch for turn in turns for batch in turn if batch)

    def _batches_of_program(self, cells: list[PlannedCell]) -> Iterator[Batch]:
        """Reads the store only as batches are needed, so few states are in memory at once."""
        pace = Pace(self.workers.call_seconds)
        filling: dict[tuple[object, ...], list[Lane]] = collections.defaultdict(list)
        for cell, seed in itertools.product(cells, self.plan.config.seed_list):
            record = cell.store.load(seed, cell.checkpoints)
            record = record or Record(cell.checkpoints, FIRST_CAPACITY)
            lane = Lane(cell, seed, record, is_first=not self.lanes[cell])
            self.lanes[cell].append(lane)
            self.report(lane.record.episode)
            if lane.record.episode == cell.checkpoints[-1]:
                lane.release()
                continue
            shapes = tuple(array.shape for array in (lane.record.state or {}).values())
            key = cell.arrays, cell.checkpoints, lane.record.episode, lane.record.capacity, shapes
            filling[key].append(lane)
            if len(filling[key]) == cell.width:
                yield Batch(filling.pop(key), pace)
        for lanes in filling.values():
            yield Batch(lanes, pace)
