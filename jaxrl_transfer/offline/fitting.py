"""A policy for the target from logs, or the worth of a given one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pandas as pd

from jaxrl_transfer.agent.agent import Agent
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.columns import Columns
from jaxrl_transfer.logs.policy import read_policy
from jaxrl_transfer.offline.finite import FiniteStudy
from jaxrl_transfer.offline.question import ANYWHERE, Question, Worth
from jaxrl_transfer.offline.reading import read_logs
from jaxrl_transfer.offline.vectors import VectorStudy


@dataclasses.dataclass(frozen=True)
class Fit(Worth):
    """A policy and its worth. `value` and `interval` are None if the start is unknown.

    These are the tables of finite states. docs/logs.md gives those of vectors.

    Attributes:
        policy: `step`, `state`, `action`, `value` and `has_data`.
        changes: Where its `action` is not the one taken `now`, with that part of the `gain`.
        values: For each `state` at step 0, its `value`, `low` and `high` (95%), and `has_data`.
        more_data: Pairs by `gain`: their part of the value that the policy may be missing.
        dead_ends: How often the logs enter each state that they never leave or show as an ending.
        agent: Builds an `Agent` that has learned from all the logs.
    """

    policy: pd.DataFrame
    changes: pd.DataFrame
    values: pd.DataFrame
    more_data: pd.DataFrame
    dead_ends: pd.Series
    agent: Callable[[], Agent] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class Evaluation(Worth):
    """A given policy's worth.

    Attributes:
        values: As in `Fit`.
        support: The pairs that it takes: its `visits` to each, and the rows that each log has.
    """

    values: pd.DataFrame
    support: pd.DataFrame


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
    """Plan on the target's posterior, which uses each source as far as it agrees with the target.

    Args:
        sources: A log or a list of them. A log is anything that `read_log` takes.
        discount: In place of a horizon, for a system that never ends.
        start: The first state. By default, it is distributed as in the first rows of episodes.
        baseline: A policy to compare with, as in `evaluate`. By default, what the target does now.
        columns: The header, or headers, of each role that the logs do not name as usual.
        by_step: Rewards or dynamics depend on the step, so estimate each step apart.
        exact_names: Accept names that differ only in case, leading zeros or decimal mark.
    """
    question = Question.checked(horizon, discount, start, by_step)
    study = _study(question, sources, target, None, baseline, columns, exact_names)
    worth = study.worth()
    if worth.start == ANYWHERE and question.horizon:
        worth = dataclasses.replace(worth, value=None, interval=None)
    tables = "policy", "changes", "values", "more_data", "dead_ends"
    return Fit(**vars(worth), **{x: getattr(study, x)() for x in tables}, agent=study.agent)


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
            `step` and `probability`. In states that it lacks, current practice goes on.
    """
    question = Question.checked(horizon, discount, start, by_step)
    if policy is None:
        raise UserError("evaluate needs a policy: a table of states and actions.")
    study = _study(question, sources, target, policy, baseline, columns, exact_names)
    return Evaluation(**vars(study.worth()), values=study.values(), support=study.support())


def _study(
    question: Question,
    sources: Any,
    target: Any,
    policy: Any,
    baseline: Any,
    columns: Columns | None,
    exact_names: bool,
) -> Any:
    given = [
        None if x is None else read_policy(x, question.horizon, columns) for x in (policy, baseline)
    ]
    logs = read_logs(target, sources, columns)
    study = VectorStudy if logs[0].has_vectors else FiniteStudy
    return study(logs, question, given[0], given[1], exact_names)
