"""`fit` and `evaluate` on finite states: from logs to tables, through the posterior."""

import functools
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.agent.agent import Agent
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.logs.names import as_written, misspelling_of, plain_spelling, tidy_name
from jaxrl_transfer.logs.policy import PolicyTable
from jaxrl_transfer.offline.estimation import Estimation
from jaxrl_transfer.offline.named import NamedLogs
from jaxrl_transfer.offline.practice import Practice
from jaxrl_transfer.offline.question import Estimate, Question, Worth

MOST_ENTRIES = 50_000_000
"""Of a table over steps, states and actions."""
MOST_CHECKED_NAMES = 20
"""Of those searched for a near match, which compares each with every name in the logs."""


class FiniteStudy:
    """The value of a given policy, or else of the best one, beside that of a baseline."""

    def __init__(
        self,
        logs: list[Log],
        question: Question,
        given: PolicyTable | None,
        baseline: PolicyTable | None,
        exact_names: bool,
    ) -> None:
        further = [name for x in (given, baseline) if x for name in x.action.categories]
        self.named = named = NamedLogs.of(logs, exact_names, further).with_few_sources()
        self.question, self.exact_names = question, exact_names
        self.states, self.actions = as_written(named.states), as_written(named.actions)
        self.shape = question.horizon or 1, len(self.actions), len(self.states)
        if question.steps * len(self.states) * len(self.actions) > MOST_ENTRIES:
            raise UserError(
                f"{question.steps:,} steps x {len(self.states):,} states x {len(self.actions):,} "
                f"actions is more than the limit of {MOST_ENTRIES:,}. "
                f"{'Shorten the horizon' if question.horizon else 'Lower the discount'}, "
                "or group states."
            )
        self.starts, self.start_words = self._starts()
        self.practice = Practice.of(named, question.horizon)
        (own, self.unlisted), (self.baseline, self.by_practice) = map(
            self._table, (given, baseline)
        )
        self.unlisted &= given is not None
        start, policy = self.starts / self.starts.sum(), None if given is None else own
        self.found = Estimation(named, question, start, self.practice, policy, self.baseline)

    def _starts(self) -> tuple[np.ndarray, str]:
        named, start = self.named, self.question.start
        if start is None:
            rows, words = self.question.start_rows(named.logs)
            return np.sum([named.tally(log, "state", first) for log, first in rows], 0), words
        if not (chosen := named.states == tidy_name(start)).any():
            chosen = named.states == tidy_name(str(start).split(","))
        if not chosen.any():
            examples = ", ".join(map(repr, named.states[:8]))
            raise UserError(f"The start {start!r} is in no log. The states include {examples}.")
        return chosen.astype(float), f"the state {named.states[chosen][0]}"

    def _table(self, given: PolicyTable | None) -> tuple[np.ndarray, Any]:
        """[H, A, S] a policy, with current practice where it is silent; [H, 1, S] those places."""
        policy, named = np.zeros(self.shape, np.float32), self.named
        if given is not None:
            state = named.numbers(given.state)
            self._check_names(given, state < 0)
            action = named.actions.get_indexer(given.action.categories)[given.action.codes]
            step = np.zeros_like(state) if given.step is None else given.step
            known = state >= 0
            np.add.at(policy, (step[known], action[known], state[known]), given.probability[known])
            if given.step is None:
                policy[1:] = policy[0]
        silent = ~policy.any(1, keepdims=True)
        return np.where(silent, self.practice.policy, policy), silent

    def _check_names(self, given: PolicyTable, unknown: np.ndarray) -> None:
        """A state or action that no log has is allowed, unless it looks like a misspelling."""
        states = self.named.states
        if unknown.all():
            reason = f"none of its states is in a log, whose states include {states[0]!r}"
            raise given.origin.error(0, "state", reason)
        taken = {name for log in self.named.logs for name in log.action.categories}
        for kind, logged in () if self.exact_names else (("state", states), ("action", taken)):
            cells = getattr(given, kind)
            # A state has its own rows, so one that the table lists is not meant by another name.
            others = set(logged) - (set(cells.categories) if kind == "state" else set())
            strangers = sorted(set(cells.categories) - set(logged))
            spellings = {plain_spelling(name): name for name in logged} if strangers else {}
            for place, name in enumerate(strangers):
                alike = spellings.get(plain_spelling(name))
                if not alike and place < MOST_CHECKED_NAMES:
                    alike = misspelling_of(name, others)
                if alike:
                    raise given.origin.error(
                        np.argmax(cells == name),
                        kind,
                        f"{name!r} may be the logs' {alike!r}. Spell them alike or, if they "
                        "differ, pass --exact-names",
                    )

    def _first_values(self, which: int) -> Estimate:
        """[S] of the policy, or of the baseline."""
        values = self.found.values[which, 0]
        both = np.vstack([values, values + self.found.errors[:, which]])
        both = np.clip(both, *(bound[0] for bound in self.found.reach)) * self.named.can_act
        return Estimate(both[0], both[1:])

    def worth(self) -> Worth:
        rng, can_act = np.random.default_rng(0), self.named.can_act
        # The start's distribution is an estimate too, so each draw reweights it. So is practice.
        weights = rng.gamma(
            self.starts + 1e-3 * (self.starts > 0), size=self.found.errors[:, 0].shape
        )
        weights /= np.maximum(weights.sum(1, keepdims=True), 1e-300)
        noise, estimates = rng.normal(size=len(weights)), []
        for which, silent in enumerate((self.unlisted, self.by_practice)):
            (value, draws), course = self._first_values(which), self.found.courses[which]
            doubt = noise * self.practice.deviation(course.visits * silent, course.q)
            estimate = Estimate(
                np.average(value, weights=self.starts), (weights * draws).sum(1) + doubt
            )
            if self.starts[can_act].any():
                estimate = estimate.within(*(bound[0] for bound in self.found.reach))
            estimates.append(estimate)
        visits, (new, old) = self.found.courses[0].visits * can_act, self.found.counts > 0
        parts = ~new & ~old, ~new & old, self.unlisted
        shares = [np.clip((visits * x).sum() / max(visits.sum(), 1e-30), 0, 1) for x in parts]
        return Worth.of(estimates[0], estimates[1], self.start_words, *shares)

    @functools.cached_property
    def _has_data(self) -> np.ndarray:
        """[H, S]"""
        return np.broadcast_to(self.found.counts.any((0, 2)), self.found.plan.shape)

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        """[H, S] the plan, with the target's commonest action where no log acts."""
        return np.where(self._has_data, self.found.plan, self.found.counts[0].sum((0, 2)).argmax())

    def policy(self) -> pd.DataFrame:
        values = self.found.values[0]
        values = np.clip(values, *(x[:, None] for x in self.found.reach)) * self.named.can_act + 0
        table = pd.DataFrame(
            {
                "step": np.arange(self.shape[0]).repeat(len(self.states)),
                "state": np.tile(self.states, self.shape[0]),
                "action": self.actions[self._chosen.ravel()],
                "value": values.ravel().astype(np.float32),
                "has_data": self._has_data.ravel(),
            }
        )
        return table if self.question.horizon else table.drop(columns="step")

    def values(self) -> pd.DataFrame:
        estimate = self._first_values(0)
        numbers = zip(("value", "low", "high"), (estimate.value, *estimate.interval()), strict=True)
        columns = {name: (x * self.named.can_act + 0).astype(np.float32) for name, x in numbers}
        return pd.DataFrame({"state": self.states, **columns, "has_data": self._has_data[0]})

    def changes(self) -> pd.DataFrame:
        """The states where the baseline often takes another action than the plan's."""
        (own, baseline), chosen = (
            self.found.courses,
            np.arange(self.shape[1])[:, None] == self._chosen[:, None],
        )
        others = self.baseline * ~chosen
        usual, reached = others.argmax(1), own.visits.sum(1).round(6).clip(0)
        known = self.practice.counts.any((0, 1)) | ~self.by_practice[:, 0]
        differs = others.max(1) > (self.baseline * chosen).sum(1) / 2
        differs &= self._has_data & (known | (reached > 1e-3))
        step, state = np.nonzero(differs)
        action = self._chosen[step, state]
        advantage = baseline.q[step, action, state] - baseline.values[step, state]
        table = pd.DataFrame(
            {
                "state": self.states[state],
                "now": self.actions[usual[step, state]],
                "action": self.actions[action],
                "step": step,
                "visits": reached[step, state],
                "gain": reached[step, state] * advantage + 0,  # the performance difference lemma
            }
        )
        totals: dict[str, Any] = {name: (name, "sum") for name in ("visits", "gain")}
        if self.question.horizon:
            totals = {"first_step": ("step", "min"), "last_step": ("step", "max")} | totals
        table = table.groupby(["state", "now", "action"], as_index=False, sort=False).agg(**totals)
        return table.sort_values("gain", ascending=False, kind="stable", ignore_index=True)

    def more_data(self) -> pd.DataFrame:
        table = self._pairs().assign(gain=self.found.missed.T.ravel())
        table = table[table["gain"] > 0]
        return table.sort_values("gain", ascending=False, kind="stable", ignore_index=True)

    def support(self) -> pd.DataFrame:
        """The pairs that the policy takes, with those that the target has never tried first."""
        visits = (self.found.courses[0].visits * self.named.can_act).sum(0).T.ravel()
        table = self._pairs().assign(visits=visits)[visits > 1e-6 * visits.sum()]
        tried = 2 * (table["target_count"] > 0) + (table["source_count"] > 0) * (
            table["target_count"] == 0
        )
        return table.iloc[np.lexsort([-table["visits"], tried])].reset_index(drop=True)

    def dead_ends(self) -> pd.Series:
        entries = pd.Series(np.ceil(self.named.entries).astype(int), self.states)
        return entries[self.named.can_act & ~self.named.is_left].sort_values(ascending=False)

    def agent(self) -> Agent:
        named, question = self.named, self.question
        target, *sources = (x if question.by_step else x.replace(step=None) for x in named.logs)
        agent = Agent(
            horizon=question.typical_steps,
            states=self.states.tolist(),
            actions=self.actions.tolist(),
            logs=sources,
            by_stage=question.by_step,
            features=named.features,
        )
        agent.observe_log(target)
        return agent

    def _pairs(self) -> pd.DataFrame:
        new, old = (np.ceil(x.sum(0).T.ravel()).astype(int) for x in self.found.counts)
        return self.named.pairs().assign(source_count=old, target_count=new)
