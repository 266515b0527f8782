"""Logs counted into the learners' store on the host, where weights may be fractions."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxrl_transfer.ops.counts import EmpiricalModel
from jaxrl_transfer.ops.device.edges import SparseEdges
from jaxrl_transfer.ops.moments import group_moments

FOLDS = 5


class Tally:
    """Merged rows of a target and its sources in one list, so memory follows their total."""

    def __init__(self, parts: Sequence[Any], pairs: tuple[int, int, int]) -> None:
        rows = self.rows = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
        stages, states, actions = pairs
        self.shape = len(parts), *pairs
        data_set = np.arange(len(parts)).repeat([len(part.weight) for part in parts])
        stage = np.zeros_like(data_set) if rows.step is None else rows.step.astype(np.int64)
        self.pair = np.ravel_multi_index((data_set, stage, rows.obs, rows.action), self.shape)

        self.moved = ~rows.terminated
        spans = stages, actions * states, states
        edges = stage, rows.action.astype(np.int64) * states + rows.obs, rows.next_obs
        edge, distinct = pd.factorize(np.ravel_multi_index(edges, spans)[self.moved], sort=True)
        at, pair, successor = np.unravel_index(distinct, spans)
        size = np.bincount(at, minlength=stages)
        slot = np.arange(len(at)) - (size.cumsum() - size)[at]
        lists: Any = np.zeros((2, stages, _rounded_up(int(size.max()))), np.int32)
        lists[:, at, slot] = pair, successor
        self.edges = SparseEdges(pairs, lists[0], lists[1], size.astype(np.int32))  # type: ignore[arg-type]
        index = data_set[self.moved], at[edge], slot[edge]
        self.edge = np.ravel_multi_index(index, (len(parts), *self.edges.shape))

    def model(self, rows: Any = None) -> EmpiricalModel:
        """The counts of all rows, or of these, which differ only in their weights and rewards."""
        rows = self.rows if rows is None else rows
        weight = rows.weight.astype(float)

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(self.pair, values, np.prod(self.shape)).reshape(self.shape)

        shape = self.shape[0], *self.edges.shape
        moves = np.bincount(self.edge, weight[self.moved], np.prod(shape)).reshape(shape)
        moments = group_moments(
            weight, rows.reward, rows.reward_variance, total, lambda x: x.ravel()[self.pair]
        )
        tables: Any = [x.astype(np.float32) for x in (moves, total(weight * ~self.moved), *moments)]
        return EmpiricalModel(self.edges, *tables)

    def folds(self) -> Iterator[EmpiricalModel]:
        """The counts without each fold in turn. The order of a file's rows cannot matter.

        A merged row has kept only its rewards' moments, so each fold's sum is drawn given those.
        """
        rng, rows, weight = np.random.default_rng(0), self.rows, self.rows.weight.astype(float)
        held = rng.multinomial(weight.astype(np.int64), np.full(FOLDS, 1 / FOLDS)).T.astype(float)
        held[rng.integers(FOLDS, size=len(weight)), np.arange(len(weight))] += weight % 1
        excess = np.sqrt(held) * rng.normal(size=held.shape)
        excess -= held / weight * excess.sum(0)
        excess *= np.sqrt(rows.reward_variance * weight / np.maximum(weight - 1, 1))
        for kept, taken in zip(weight - held, excess, strict=True):
            reward, variance = rows.reward - taken / kept.clip(1), rows.reward_variance * (kept > 1)
            yield self.model(rows.replace(weight=kept, reward=reward, reward_variance=variance))


def _rounded_up(size: int) -> int:
    """So that a log with a few more edges reuses the programs. Large ones gain an eighth."""
    unit = 1 << (max(size - 1, 63).bit_length() - 4 * (size > 2**14))
    return max(-(-size // unit), 1) * unit
