"""What a log does now, as a policy, and how well its rows pin that down."""

from typing import NamedTuple, Self

import numpy as np

from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.offline.named import NamedLogs

MEMORIES = (1.0, 0.8, 0.5, 0.2, 0.02)
"""How much a row may count toward the rule one step away. At 1, the rule ignores the step."""


class Practice(NamedTuple):
    """Attributes:
    policy: [T, A, S] chance of each action, where T is 1 if the rule ignores the step.
    counts: [T, A, S] the target's rows.
    memory: The entry of `MEMORIES` that predicts those rows best.
    """

    policy: np.ndarray
    counts: np.ndarray
    memory: float

    @classmethod
    def of(cls, named: NamedLogs, horizon: int | None) -> Self:
        """Where the target never acts, it is taken to act as the sources did."""
        target, *sources = named.logs
        counts, memory = _fitted([target], named, horizon)
        policy = _shares(_smoothed(counts, memory))
        if sources and not policy.any(1).all():
            older = _shares(_smoothed(*_fitted(sources, named, horizon)))
            policy = np.where(policy.any(1, keepdims=True), policy, older)
        commonest = np.arange(len(named.actions))[:, None] == counts.sum((0, 2)).argmax()
        policy = np.where(policy.any(1, keepdims=True), policy, commonest)
        return cls(policy.astype(np.float32), counts, memory)

    def deviation(self, visits: np.ndarray, q: np.ndarray) -> float:
        """Of the rule's value, because its chances are estimates, given its [H, A, S] tables."""
        # The value moves with each chance by the state's visits times the action's advantage.
        advantage = q - (self.policy * q).sum(1, keepdims=True)
        effect = visits.sum(1, keepdims=True) * advantage
        if len(self.counts) == 1:
            effect = effect.sum(0, keepdims=True)
        rows = self.counts.sum(1, keepdims=True)
        total = _smoothed(rows, self.memory)
        of_row = _smoothed(effect / np.where(total > 0, total, np.inf), self.memory)
        unseen = (effect * (total == 0)).sum(0) ** 2 * self.policy.mean(0)
        return float(np.sqrt((self.counts * of_row**2).sum() + unseen.sum()))


def _fitted(logs: list[Log], named: NamedLogs, horizon: int | None) -> tuple[np.ndarray, float]:
    """[T, A, S] counts, and the memory under which each row is likeliest given the others."""
    # Steps mean something only in episodes as long as those that are asked about.
    timed = all(x.step is not None and x.step.max() < (horizon or 0) for x in logs)
    shape = (horizon if timed and horizon else 1), len(named.actions), len(named.states)
    counts = np.zeros(shape, np.float32)
    for log in logs:
        action = named.actions.get_indexer(log.action.categories)[log.action.codes]
        step = log.step if timed and log.step is not None else 0
        weight = 1 if log.weight is None else log.weight
        index = (np.int64(step) * shape[1] + action) * shape[2] + named.numbers(log.state)
        distinct = np.bincount(index, np.broadcast_to(weight, len(log)))
        counts.ravel()[: len(distinct)] += distinct
    seen = counts[..., counts.any((0, 1))]

    def score(memory: float) -> float:
        near, own = _smoothed(seen, memory), np.minimum(seen, 1)
        others = np.maximum(near.sum(1, keepdims=True) - own, 1e-30)
        chance = np.maximum(near - own, 0) / others
        # Brier's score, since an action tried once has no chance at all under the other rows.
        squares = (near**2).sum(1, keepdims=True) - near**2
        return float(
            (seen * (2 * chance - chance**2 - squares / np.maximum(others**2, 1e-30))).sum()
        )

    memory = max(MEMORIES, key=score) if shape[0] > 1 else 1.0
    return (counts.sum(0, keepdims=True) if memory == 1 else counts), memory


def _smoothed(table: np.ndarray, memory: float) -> np.ndarray:
    """Each step's entries, plus those of a step k away times `memory` ** k."""
    earlier, later = table.astype(float), table.astype(float)
    for step in range(1, len(table)):
        earlier[step] += memory * earlier[step - 1]
        later[-step - 1] += memory * later[-step]
    return earlier + later - table + 1e-9 * table.sum(0) * (len(table) > 1)


def _shares(counts: np.ndarray) -> np.ndarray:
    totals = counts.sum(1, keepdims=True)
    return counts / np.where(totals > 0, totals, 1)
