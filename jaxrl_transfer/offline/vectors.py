"""`fit` and `evaluate` on vector states, through the `residual` learner's model."""

import copy
import functools
import math
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import spatial, stats

from jaxrl_transfer.agent.agent import Agent
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.runtime import jitted
from jaxrl_transfer.learners.residual.learner import Residual
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.names import as_written, coordinates, tidy_name
from jaxrl_transfer.logs.policy import PolicyTable
from jaxrl_transfer.offline.imagining import Anchors, Trace, imagine, recommended
from jaxrl_transfer.offline.named import all_names
from jaxrl_transfer.offline.question import Estimate, Question, Worth

EPISODES = 64
"""Imagined in each posterior draw."""
LISTED, MOST_LISTED = 1024, 65_536
"""States in the tables that are written, and the most that a given policy may list."""
NEAR = 0.5
"""A step rests on a row of the same action within this many deviations, in a typical coordinate."""
MOST_COMPARED, DRAWS, FOLDS = 50_000, 1000, 2


def part_names(log: Log) -> list[str]:
    """The user's headers for the state's coordinates, if each has its own."""
    usual = [f"state_{index}" for index in range(log.state.shape[1])]
    own = [log.origin.headers.get(name, name) for name in usual]
    return own if len({*own, "action", "now", "value"}) == len(own) + 3 else usual


def spread_over(length: int, most: int) -> np.ndarray:
    """At most so many distinct rows, drawn fairly, in their order."""
    return np.sort(np.random.default_rng(0).choice(length, min(length, most), replace=False))


class VectorStudy:
    """The value of a given policy, or else of the best one, beside that of a baseline."""

    def __init__(
        self,
        logs: list[Log],
        question: Question,
        given: PolicyTable | None,
        baseline: PolicyTable | None,
        exact_names: bool,
    ) -> None:
        if question.by_step:
            raise UserError("--by-step needs finite states. Make the step a part of the vector.")
        self.logs, self.question, self.target = logs, question, logs[0]
        self.names, self.actions = part_names(self.target), all_names(logs, "action", exact_names)
        self.points: Any = self.target.state
        self.unit = np.concatenate([x.state for x in logs]).std(0, dtype=float).clip(1e-30)
        self.rng, self.by_practice = np.random.default_rng(0), baseline is None
        self.learner = Residual(discount=None if question.horizon else question.discount)
        starts, self.start_words = self._starts()
        listed = [self._practice() if x is None else self._listed(x) for x in (given, baseline)]
        size = max(LISTED, *(len(points) for points, _, _ in listed))
        self.anchors = [Anchors.of(*table, size) for table in (*listed, self._practice())]
        # Each draw has its own sample of the first states, which are an estimate too.
        samples = (self.rng.choice(starts, len(starts)) for _ in range(self.learner.draws))
        self.starts = np.stack([self.rng.choice(x, EPISODES).T for x in samples])

        before = Agent(
            self.learner,
            horizon=question.typical_steps,
            actions=as_written(self.actions).tolist(),
            obs_shape=self.points.shape[1:],
            logs=logs[1:],
        )
        self.learned = _taught(before, self.target)
        state, planned = self.learned.state, given is None
        self.returns, self.trace = self._imagine(state, state if planned else None, 0)
        self.baseline = self._imagine(state, None, 1)[0]
        self.practised = self.baseline if self.by_practice else self._imagine(state, None, 2)[0]

        # As on finite states: how far the rows that had no part in a plan lower its value.
        self.optimism = np.zeros(0)
        if planned and len(self.target) >= 2 * FOLDS:
            fold = np.arange(len(self.target)) * FOLDS // len(self.target)
            weight = 1 if self.target.weight is None else self.target.weight
            rests = (self.target.replace(weight=weight * (fold != k) * 1.0) for k in range(FOLDS))
            others = (_taught(before, rest).state for rest in rests)
            falls = [self._imagine(x, x, 0)[0] - self._imagine(state, x, 0)[0] for x in others]
            self.optimism = np.mean(falls, (1, 2))

    def _starts(self) -> tuple[np.ndarray, str]:
        if (start := self.question.start) is None:
            rows, words = self.question.start_rows(self.logs)
            points = np.concatenate([log.state[first] for log, first in rows])
            return points[spread_over(len(points), MOST_COMPARED)], words
        name = tidy_name(start.strip("()[]").split(",") if isinstance(start, str) else start)
        if (point := coordinates([name])) is None or point.shape[1] != len(self.names):
            raise UserError(f"The start must be {len(self.names)} numbers, not {start!r}.")
        return point.astype(np.float32), f"the state {name}"

    def _numbers(self, actions: pd.Categorical) -> np.ndarray:
        return self.actions.get_indexer(actions.categories)[actions.codes]

    def _practice(self) -> tuple[np.ndarray, None, np.ndarray]:
        rows = spread_over(len(self.target), LISTED)
        return (
            self.points[rows],
            None,
            np.eye(len(self.actions))[self._numbers(self.target.action)[rows]],
        )

    def _listed(self, given: PolicyTable) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        points, action = coordinates(given.state.categories), self._numbers(given.action)
        if points is None or points.shape[1] != len(self.names):
            raise given.origin.error(
                0, "state", f"it is not {len(self.names)} numbers, as in the logs"
            )
        if (unknown := action < 0).any():
            reason = f"no log has {given.action[unknown.argmax()]!r}, so its effect is unknown"
            raise given.origin.error(unknown.argmax(), "action", reason)
        step = 0 if given.step is None else given.step
        place, keys = pd.factorize(given.state.codes.astype(np.int64) << 31 | step)
        if len(keys) > MOST_LISTED:
            raise UserError(
                f"{given.origin.name} lists {len(keys):,} states; the limit is {MOST_LISTED:,}."
            )
        chances = np.zeros((len(keys), len(self.actions)))
        np.add.at(chances, (place, action), given.probability)
        return points[keys >> 31], None if given.step is None else keys % 2**31, chances

    def _imagine(self, model: Any, planned: Any, which: int) -> tuple[np.ndarray, Trace]:
        """Under the plan of the state `planned` or, with none, under one of the anchors."""
        question = self.question
        policy = (
            model if planned is None else planned,
            self.anchors[which],
            np.bool(planned is not None),
        )
        steps = question.horizon or min(question.steps, 4 * question.typical_steps)
        found = jitted(imagine, "steps")(
            self.learner, model, *policy, self.starts, np.float32(question.discount), steps
        )
        return jax.device_get(found)

    def _logged_returns(self) -> np.ndarray:
        """Those of the target's own episodes, if they answer the question as it was asked."""
        log, horizon = self.target, self.question.horizon
        if (
            not horizon
            or log.step is None
            or log.weight is not None
            or self.question.start is not None
        ):
            return np.zeros(0)
        within, episodes = log.step < horizon, log.first.sum()
        finished = (within & (log.terminated | (log.step == horizon - 1))).sum()
        if log.episode is None or log.step[log.first].any() or finished != episodes or episodes < 3:
            return np.zeros(0)
        return np.bincount(pd.factorize(log.episode)[0], log.reward * within)

    def worth(self) -> Worth:
        means = np.stack([x.mean(1, dtype=float) for x in (self.returns, self.baseline)], 1)
        count = len(means)
        # A few draws of the model stand for many, with the spread of Student's t.
        mixing = self.rng.normal(size=(DRAWS, count)) / np.sqrt(
            self.rng.chisquare(count - 1, (DRAWS, 1))
        )
        values, errors = means.mean(0), mixing @ (means - means.mean(0))
        values[0] -= self.optimism.sum()
        doubt = np.sum(self.optimism**2)
        if len(logged := self._logged_returns()):
            # What the model gets wrong about the logged episodes, it may get wrong about any.
            missed = self.practised.mean() - logged.mean()
            doubt += max(missed**2 - stats.sem(logged) ** 2, 0)
            if self.by_practice:
                errors[:, 1] = stats.sem(logged) * self.rng.standard_t(len(logged) - 1, DRAWS)
                values[1] = logged.mean()
        errors[:, 0] += math.sqrt(doubt) * self.rng.normal(size=DRAWS)
        bounds = [bound[0] for bound in self.question.reach(self.logs, self.target.reward)]
        own, baseline = (
            Estimate(x, x + y).within(*bounds) for x, y in zip(values, errors.T, strict=True)
        )
        steps = self._steps
        shares = [
            np.average(steps["rests_on"] == x, weights=steps["visits"])
            for x in ("nothing", "sources")
        ]
        return Worth.of(own, baseline, self.start_words, *shares, 0)

    @functools.cached_property
    def _steps(self) -> pd.DataFrame:
        """Some of the policy's imagined steps, and how far each is from the target's rows."""
        alive = self.trace.weight > 0
        points, action = self.trace.points.swapaxes(1, 2)[alive], self.trace.action[alive]
        new, old = (self._distance(x, points, action) for x in (self.logs[:1], self.logs[1:]))
        return self._table(points).assign(
            action=as_written(self.actions)[action],
            visits=self.trace.weight[alive],
            distance=new,
            rests_on=np.select([new <= NEAR, old <= NEAR], ["target", "sources"], "nothing"),
        )

    def _distance(self, logs: list[Log], points: np.ndarray, action: np.ndarray) -> np.ndarray:
        """[N] to the nearest row of the same action, in deviations of a typical coordinate."""
        nearest, unit = np.full(len(points), np.inf), self.unit * math.sqrt(len(self.unit))
        for log in logs:
            rows = spread_over(len(log), MOST_COMPARED)
            taken = self._numbers(log.action[rows])
            for each in np.intersect1d(action, taken):
                tree, asked = spatial.KDTree(log.state[rows[taken == each]] / unit), action == each
                nearest[asked] = np.minimum(nearest[asked], tree.query(points[asked] / unit)[0])
        return nearest

    def _table(self, points: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(points, columns=self.names)

    def _recommended(self, points: np.ndarray) -> np.ndarray:
        padded = np.resize(points, (LISTED, points.shape[1]))
        return np.asarray(recommended(self.learner, self.learned.state, padded))[: len(points)]

    def policy(self) -> pd.DataFrame:
        """Its actions in a sample of the states that the target has, and that it would reach."""
        both = self.points, self._steps[self.names].to_numpy()
        points = np.unique(np.vstack([x[spread_over(len(x), LISTED // 2)] for x in both]), axis=0)
        action = self._recommended(points)
        has_data = self._distance(self.logs, points, action) <= NEAR
        return self._table(points).assign(
            action=as_written(self.actions)[action], has_data=has_data
        )

    def changes(self) -> pd.DataFrame:
        """For each action now and each new one: its `share` of the target's rows; their mean."""
        rows, actions = spread_over(len(self.target), LISTED), as_written(self.actions)
        now = self._numbers(self.target.action)[rows]
        if not self.by_practice:
            listed, _, chances = self.anchors[1]
            nearest = spatial.KDTree(listed.T / self.unit).query(self.points[rows] / self.unit)[1]
            now = chances[nearest].argmax(1)
        table = self._table(self.points[rows])
        table = table.assign(now=actions[now], action=actions[self._recommended(self.points[rows])])
        groups = table[table["now"] != table["action"]].groupby(["now", "action"])
        table = pd.concat([(groups.size() / len(rows)).rename("share"), groups.mean()], axis=1)
        return table.sort_values("share", ascending=False).reset_index()

    def values(self) -> pd.DataFrame:
        """The mean imagined return from each first state that was drawn."""
        table = self._table(self.starts.swapaxes(1, 2).reshape(self.returns.size, -1))
        table["value"] = self.returns.ravel() - self.optimism.sum()
        return table.groupby(self.names, as_index=False).mean()

    def more_data(self) -> pd.DataFrame:
        """The policy's steps that lie farthest from the target's rows."""
        far = self._steps[self._steps["distance"] > NEAR].drop(columns="visits")
        return far.sort_values("distance", ascending=False, ignore_index=True).drop_duplicates()

    def support(self) -> pd.DataFrame:
        """The share of the policy's steps that each action has, by what they rest on."""
        visits = self._steps.groupby(["action", "rests_on"])["visits"].sum()
        return (visits / visits.sum()).rename("share").reset_index()

    def dead_ends(self) -> pd.Series:
        return pd.Series(dtype=int)

    def agent(self) -> Agent:
        return copy.deepcopy(self.learned)


def _taught(agent: Agent, log: Log) -> Agent:
    agent = copy.deepcopy(agent)
    agent.observe_log(log)
    return agent
