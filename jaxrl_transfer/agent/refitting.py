"""The policy that `fit` valued, as an agent's learner. It learns by being fitted again."""

import dataclasses
from typing import Any, Self

import numpy as np

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.storage import Arrays, section
from jaxrl_transfer.learners.columns.learning import Advice, Logs, Policy
from jaxrl_transfer.learners.columns.smoothers import Rows
from jaxrl_transfer.learners.columns.sweeps import Span

MOST_KEPT = 200_000
"""Rows of each log that it starts with. Of a longer one, it keeps a fair sample."""

GROWTH = 1.05
"""It is fitted again once the target's rows have grown by this factor."""


@dataclasses.dataclass
class Refitter:
    """It has the methods of a `Stepper`. Its rows are durable, and its policy is their cache.

    Attributes:
        state: The policy.
        cells, is_number, rows: As in `Logs`, with the target's rows first.
        offset: What turns a finite state's code into its cell.
        has_clock: Whether a column counts the steps. If the state has no such column, it is added.
        fitted_on: The target's visits behind the policy.
    """

    spec: Spec
    state: Policy
    cells: np.ndarray
    is_number: np.ndarray
    rows: list[Rows]
    span: Span
    discount: float
    offset: int
    has_clock: bool
    fitted_on: float = 0.0
    episodes: int = 0
    seed: int = 0
    learner = Learner()

    @classmethod
    def of(cls, spec: Spec, policy: Policy, logs: Logs, *settings: Any, episodes: int) -> Self:
        rng = np.random.default_rng(0)
        kept = [x.among(np.sort(rng.permutation(len(x.state))[:MOST_KEPT])) for x in logs.given]
        self = cls(spec, policy, logs.cells, logs.is_number, kept, *settings)
        self.fitted_on, self.episodes = float(kept[0].count.sum()), episodes
        self._compact()
        return self

    def act(self, obs: Any, episode: int, step: int, left: np.ndarray | None) -> int:
        """Hopeful, and free to try what the target has not, so that it can come to vouch for it."""
        advice = self._advice(obs, step)
        return _best(advice.mean + advice.deviation, left)

    def recommend(self, obs: Any, step: int, left: np.ndarray | None) -> int:
        advice = self._advice(obs, step)
        if left is not None and not (advice.is_vouched & left).any():
            advice = advice._replace(is_vouched=left)
        return _best(advice.scores, left)

    def learn(self, episode: Any) -> None:
        self.learn_log(episode, 1)

    def learn_log(self, rows: Any, episodes: int) -> None:
        used, steps = rows.weight > 0, self.span.steps
        step = np.zeros(used.sum(), int) if rows.step is None else rows.step[used]
        cells = [self._cells(rows.obs[used], step), self._cells(rows.next_obs[used], step + 1)]
        state, count = len(self.cells) + np.arange(len(step)), rows.weight[used].astype(float)
        is_over = rows.terminated[used] | (self.has_clock & (step == steps - 1))
        outcome = rows.reward[used], state + len(step), self.discount * ~is_over
        added = state, rows.action[used], *outcome, count, count
        self.cells = np.vstack([self.cells, *cells])
        self.rows[0] = target = Rows(*map(np.append, self.rows[0], added))
        self.episodes += episodes
        if episodes > 1 or target.count.sum() >= GROWTH * self.fitted_on:
            self._compact()
            reach = steps * target.reward.min(), steps * target.reward.max()
            span = self.span._replace(
                least=min(self.span.least, reach[0]), most=max(self.span.most, reach[1])
            )
            logs = Logs(
                self.cells, self.is_number, self.spec.num_actions, self.rows[0], self.rows[1:]
            )
            self.state, self.fitted_on = logs.learn(span)[0], float(target.count.sum())

    def diagnostics(self) -> dict[str, Any]:
        return {"rows": float(self.rows[0].count.sum()), "rows_fitted": self.fitted_on}

    def plan_within(self, allowed: np.ndarray) -> None:
        """It keeps to a mask in each decision, and does not plan with one."""

    def stored(self) -> tuple[dict[str, Any], Arrays]:
        arrays = {f"policy.{name}": x for name, x in self.state.arrays().items()}
        for at, rows in enumerate(self.rows):
            arrays |= {f"rows[{at}].{name}": x for name, x in rows._asdict().items()}
        header = {name: getattr(self, name) for name in _PLAIN} | {"logs": len(self.rows)}
        return header, arrays | {"cells": self.cells, "is_number": self.is_number}

    @classmethod
    def from_stored(cls, spec: Spec, header: dict[str, Any], arrays: Arrays) -> Self:
        rows = [Rows(**section(arrays, f"rows[{at}].")) for at in range(header["logs"])]
        plain: Any = {name: header[name] for name in _PLAIN} | {"span": Span(*header["span"])}
        policy = Policy.from_arrays(section(arrays, "policy."))
        return cls(spec, policy, arrays["cells"], arrays["is_number"], rows, **plain)

    def _advice(self, obs: Any, step: int) -> Advice:
        cells = self._cells(np.array([obs]), np.array([step]))
        return Advice(*(table[0] for table in self.state.advice(cells, step)))

    def _cells(self, obs: np.ndarray, step: np.ndarray) -> np.ndarray:
        cells = obs.reshape(len(obs), -1).astype(float) + self.offset
        return cells if cells.shape[1] == len(self.is_number) else np.c_[cells, step]

    def _compact(self) -> None:
        """List each state that some row has, once."""
        used = np.unique(np.concatenate([np.append(x.state, x.next_state) for x in self.rows]))
        place = np.zeros(len(self.cells), np.int32)
        self.cells, place[used] = np.unique(self.cells[used], axis=0, return_inverse=True)
        self.rows = [
            x._replace(state=place[x.state], next_state=place[x.next_state]) for x in self.rows
        ]


_PLAIN = "span", "discount", "offset", "has_clock", "fitted_on", "episodes", "seed"


def _best(scores: np.ndarray, left: np.ndarray | None) -> int:
    return int(np.where(True if left is None else left, scores, -np.inf).argmax())
