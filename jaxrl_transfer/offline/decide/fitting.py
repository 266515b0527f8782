"""A policy for the target from logs, or the worth of a given one."""

import dataclasses
import functools
import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.progress import progress
from jaxrl_transfer.core.space import Space
from jaxrl_transfer.learners.columns.learning import Policy
from jaxrl_transfer.logs.names import as_written
from jaxrl_transfer.logs.policy import PolicyTable, read_policy
from jaxrl_transfer.logs.roles import Columns
from jaxrl_transfer.offline.compare.comparison import compared
from jaxrl_transfer.offline.dataset import Dataset, read_together
from jaxrl_transfer.offline.decide import given
from jaxrl_transfer.offline.decide.judge import Choices, Judge
from jaxrl_transfer.offline.decide.question import ANYWHERE, Problem, Question
from jaxrl_transfer.offline.decide.worth import Worth, judged

if TYPE_CHECKING:
    from jaxrl_transfer.agent.agent import Agent


@dataclasses.dataclass(frozen=True)
class Fit(Worth):
    """A policy and its worth. `value` and `interval` are None if the start is unknown."""

    _policy: Policy = dataclasses.field(repr=False, compare=False)

    def recommend(self, states: pd.DataFrame, step: int = 0) -> pd.Series:
        """The action for each row of a DataFrame that has the state's columns."""
        problem = self._tables.problem
        last = (problem.question.horizon or sys.maxsize) - 1
        if not isinstance(step, int | np.integer) or not 0 <= step <= last:
            raise UserError(f"step must be a whole number from 0 to {last}, not {step!r}.")
        cells = given.read_states(problem.data, states)
        cells = np.c_[cells, np.full((len(cells), int(problem.adds_step)), step)]
        chosen = self._policy.advice(cells, step).scores.argmax(1)
        return pd.Series(self._tables.actions[chosen], states.index, name="action")

    def agent(self) -> "Agent":
        """An `Agent` that recommends just this policy, and goes on learning."""
        from jaxrl_transfer.agent.agent import Agent  # these load JAX
        from jaxrl_transfer.agent.refitting import Refitter
        from jaxrl_transfer.core.data import Spec

        problem, data = self._tables.problem, self._tables.data
        states, offset = data.agent_space()
        actions = Space.of(as_written(data.actions).tolist())
        spec = Spec.of(problem.question.steps, states, actions)
        settings = problem.span, problem.question.discount, offset, problem.clock is not None
        episodes = int(data.logs[0].first.sum()) or -(-len(data.logs[0]) // spec.horizon)
        refitter = Refitter.of(spec, self._policy, problem.logs, *settings, episodes=episodes)
        return Agent.of(refitter, states, actions)

    @functools.cached_property
    def policy(self) -> pd.DataFrame:
        """`step`, the state, `action`, `value` and `has_data`."""
        return self._tables.policy()

    @functools.cached_property
    def changes(self) -> pd.DataFrame:
        """Where its `action` is not the one taken `now`, with that part of the `gain`."""
        return self._tables.changes()

    @functools.cached_property
    def more_data(self) -> pd.DataFrame:
        """Pairs by `gain`: what the policy may be missing there."""
        return self._tables.more_data(self._policy)

    @functools.cached_property
    def dead_ends(self) -> pd.Series:
        """How often the logs enter each state that they never leave or show as an ending."""
        return self._tables.dead_ends()

    @property
    def untried(self) -> list[str]:
        """The actions that only the sources have, which the policy therefore never takes."""
        data = self._tables.data
        taken = [np.unique(rows.action) for rows in data.rows]
        return list(data.actions[np.setdiff1d(np.concatenate(taken), taken[0])])

    @functools.cached_property
    def changed(self) -> list[str]:
        """What `shift` finds, in words."""
        data = self._tables.data
        return compared(data).attrs["shared"] if len(data.logs) > 1 else []

    @property
    def rule(self) -> pd.DataFrame:
        """A few lines near to the policy: `where`, the `action`, and the `share` of the rows."""
        return self._rule[0]

    @property
    def rule_keeps(self) -> float | None:
        """The share of the policy's gain that the rule keeps; None if there is no gain."""
        return self._rule[1]

    @functools.cached_property
    def _rule(self) -> tuple[pd.DataFrame, float | None]:
        return self._tables.rule(self._policy)


@dataclasses.dataclass(frozen=True)
class Evaluation(Worth):
    """A given policy's worth."""

    @functools.cached_property
    def support(self) -> pd.DataFrame:
        """The pairs that it takes: its `visits` to each, and the rows that each log has."""
        return self._tables.support()


def fit(
    sources: Any,
    target: Any,
    horizon: int | None = None,
    *,
    discount: float | None = None,
    start: Any = None,
    baseline: Any = None,
    columns: Columns | None = None,
    by_step: bool = False,
    exact_names: bool = False,
) -> Fit:
    """Choose a policy with the sources' help, and judge it by held-out episodes of the target.

    Args:
        sources: A log or a list of them. A log is anything that `read_log` takes.
        discount: In place of a horizon, for a system that never ends.
        start: The first state. By default, it is distributed as in the first rows of episodes.
        baseline: A policy to compare with, as in `evaluate`. By default, what the target does now.
        columns: The header, or headers, of each role that the logs do not name as usual.
        by_step: Rewards or dynamics depend on the step, so make it a part of the state.
        exact_names: Accept names that differ only in case or leading zeros.
    """
    question, tell = Question.checked(horizon, discount, start, by_step), progress()
    with threadpool_limits(1):  # the matrices are small, and threads only slow them
        judge, (other,) = _set_up(question, sources, target, [baseline], columns, exact_names)
        logs, span = judge.problem.logs, judge.problem.span
        tell("Read the logs.")
        policy, actions = logs.learn(span)
        if span.is_stationary and len(actions) > 1:  # the policy has a table for each step
            span = judge.problem.span = span._replace(is_stationary=False)
            judge = Judge(judge.problem)
        tell("Chose a policy.")

        def from_rows(rows: Any) -> Choices:
            return judge.choices(logs.learn(span, rows)[1])

        fields = judged(judge, judge.choices(actions), from_rows, other, tell)
    if fields["start"] == ANYWHERE and (question.horizon or 0) > 1:
        fields |= {"value": None, "interval": None}
    return Fit(**fields, _policy=policy)


def evaluate(
    policy: Any,
    sources: Any,
    target: Any,
    horizon: int | None = None,
    *,
    discount: float | None = None,
    start: Any = None,
    baseline: Any = None,
    columns: Columns | None = None,
    by_step: bool = False,
    exact_names: bool = False,
) -> Evaluation:
    """What a policy is worth in the target. The other arguments are as in `fit`.

    Args:
        policy: A table, in any form that a log may take, of `state` and `action`, and optionally
            `step` and `probability`. Or a function of a DataFrame of states and the step, which
            gives an action for each row. Where it gives none, current practice goes on.
    """
    question, tell = Question.checked(horizon, discount, start, by_step), progress()
    if policy is None:
        raise UserError("evaluate needs a policy: a table of states and actions, or a function.")
    with threadpool_limits(1):
        judge, (own, other) = _set_up(
            question, sources, target, [policy, baseline], columns, exact_names
        )
        return Evaluation(**judged(judge, own, None, other, tell))


def _set_up(
    question: Question,
    sources: Any,
    target: Any,
    policies: list[Any],
    columns: Columns | None,
    exact_names: bool,
) -> tuple[Judge, list[Any]]:
    logs = read_together(
        target, sources, columns, question.horizon or sys.maxsize, question.by_step
    )
    roles = {**(columns or {}), "state": list(logs[0].states)}
    policies = [
        x if x is None or callable(x) else read_policy(x, question.horizon, roles) for x in policies
    ]
    more = [name for x in policies if isinstance(x, PolicyTable) for name in x.action.categories]
    problem = Problem(Dataset(logs, exact_names, more), question)
    found = [None if x is None else given.choices(problem, x) for x in policies]
    return Judge(problem), found
