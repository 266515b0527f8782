"""The numbers that `fit` and `evaluate` both answer with, and their check against the log."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.numbers import number, share
from jaxrl_transfer.learners.columns.smoothers import Rows
from jaxrl_transfer.offline.decide.judge import Choices, Estimate, Judge
from jaxrl_transfer.offline.decide.tables import Tables

BEYOND_CHANCE = 0.999

MOST_UNSEEN = 0.2
"""Of a policy's steps, the share that the target may lack before the answer begins by saying so."""


@dataclasses.dataclass(frozen=True)
class Worth:
    """What a policy is worth in the target. Intervals are 95%, and a cost is a negative value.

    Attributes:
        gain: Over the baseline, which by default is what the target's log does now.
        baseline: The baseline's value.
        no_data: The share of the policy's steps that no log has tried.
        source_only: The share that only the sources have.
        unlisted: The share in states that the policy's table lacks, where current practice acts.
        start: Where episodes are taken to begin, in words.
        mismatch: The estimate of current practice and the log's own mean return, if they disagree.
        notes: How the logs were read.
    """

    value: float | None
    interval: tuple[float, float] | None
    gain: float
    gain_interval: tuple[float, float]
    baseline: float
    baseline_interval: tuple[float, float]
    no_data: float
    source_only: float
    unlisted: float
    start: str
    mismatch: tuple[float, float] | None
    is_of_costs: bool
    notes: list[str]
    _tables: Tables = dataclasses.field(repr=False, compare=False)

    @property
    def shows_gain(self) -> bool:
        return self.gain_interval[0] > 0

    @property
    def warning(self) -> str | None:
        """Why the numbers may not be trusted, if there is a reason."""
        if self.mismatch:
            own, logged = (number(0 - x if self.is_of_costs else x) for x in self.mismatch)
            return (
                f"Do not rely on these numbers: current practice is estimated at {own}, but the "
                f"target's own episodes average {logged}. The state may lack a column that both "
                "the outcomes and the actions depend on, such as the step."
            )
        if (unseen := self.no_data + self.source_only) > MOST_UNSEEN:
            return (
                f"The target has no rows for {share(unseen)} of the policy's steps, so its value "
                "is partly a guess."
            )
        return None

    @functools.cached_property
    def values(self) -> pd.DataFrame:
        """For each state at step 0, its `value`, `low` and `high` (95%), and `has_data`."""
        return self._tables.values()


def judged(
    judge: Judge,
    own: Choices,
    from_rows: Callable[[Rows], Choices] | None,
    baseline: Choices | None,
    tell: Callable[[str], None],
) -> dict[str, Any]:
    """The fields of a `Worth`, for a policy that was given or is made `from_rows` of the target."""
    problem, fixed = judge.problem, [own, judge.as_now, *([baseline] if baseline else [])]
    value, practice, *given = judge.cross_fit(
        lambda rows: [*fixed, *([from_rows(rows)] if from_rows else [])], tell
    )
    if from_rows:  # the folds' policies stand for the final one only as far as they are like it
        held_out = given.pop()
        value = held_out._replace(unsettled=(value - held_out).variance)
    notes, mismatch = list(problem.notes), None
    if (logged := _logged_returns(judge)) is not None:
        low, high = (practice - logged).interval(BEYOND_CHANCE)
        slight = 0.01 * (abs(logged.mean) + logged.terms.std())
        if _depends_on_step(judge):
            notes.append("Current practice changes with the step, so its value is the log's own.")
            practice = logged
        elif low > slight or high < -slight:
            mismatch = practice.mean, logged.mean
    other = given[0] if given else practice
    if not np.isfinite([*value.interval(), *other.interval()]).all():
        raise UserError("The rewards are too large to add up. Express them in larger units.")
    fields: dict[str, Any] = {"start": problem.start_words, "mismatch": mismatch, "notes": notes}
    tables = fields["_tables"] = Tables(judge, own, baseline or judge.as_now, value.mean)
    fields["no_data"], fields["source_only"], fields["unlisted"] = tables.shares()
    reach = problem.span.least, problem.span.most
    excess = (fields["no_data"] + fields["source_only"] - MOST_UNSEEN) * tables.visits[0].sum()
    if excess > 0 and not problem.data.is_table:  # the features level off, but the task may not
        value = value._replace(unsettled=value.unsettled + excess**2 * np.mean(tables.noise**2))
        reach = -np.inf, np.inf
    fields["value"], fields["interval"] = _within(value, reach)
    fields["baseline"], fields["baseline_interval"] = _within(other, reach)
    fields["gain"], fields["gain_interval"] = _within(value - other, (-np.inf, np.inf))
    return fields | {"is_of_costs": problem.data.logs[0].is_of_costs}


def _within(estimate: Estimate, reach: Sequence[float]) -> tuple[float, tuple[float, float]]:
    """An interval stops at what an episode can pay, unless the estimate itself does not."""
    mean, (low, high) = estimate.mean + 0, estimate.interval()
    return mean, (
        float(max(low, min(reach[0], mean))) + 0,
        float(min(high, max(reach[1], mean))) + 0,
    )


def _logged_returns(judge: Judge) -> Estimate | None:
    """Those of the target's own episodes, if they answer the question as it was asked."""
    problem, rows = judge.problem, judge.rows
    log, horizon, step = problem.data.logs[0], problem.question.horizon, problem.steps[0]
    if not horizon or log.episode is None or log.weight is not None or judge.first is None:
        return None
    within = step < horizon
    finished = within & ((rows.carried == 0) | (step == horizon - 1))
    if step[judge.first].any() or finished.sum() != len(judge.counts):
        return None
    return Estimate(np.bincount(judge.unit, rows.reward * within), judge.counts, np.zeros(1))


def _depends_on_step(judge: Judge) -> bool:
    """Whether the step says more of the actions than the state does, by a chi-squared test."""
    rows, step = judge.rows, judge.problem.steps[0]
    if judge.problem.clock is not None or not step.any():
        return False
    period = step * min(step.max() + 1, 20) // (step.max() + 1)
    chances = judge.practice[rows.state].T
    excess = [np.bincount(period, (rows.action == at) - x) for at, x in enumerate(chances)]
    expected = np.array([np.bincount(period, x) for x in chances])
    statistic = (np.square(excess) / (expected + 1)).sum()
    return special.chdtr(max((len(chances) - 1) * period.max(), 1), statistic) > BEYOND_CHANCE
