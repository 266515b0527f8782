"""A policy's value and course state by state, as the tables that explain it."""

import functools
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from jaxrl_transfer.learners.columns.learning import Policy
from jaxrl_transfer.learners.columns.smoothers import Coverage
from jaxrl_transfer.logs.names import as_written
from jaxrl_transfer.offline.decide.judge import Choices, Judge
from jaxrl_transfer.offline.decide.rule import Line, short_rule

MOST_SHOWN, MOST_LISTED = 8192, 1024
"""Of states that do not repeat: the sample that tables are worked out on, and those listed."""

SUPPORTED = 0.5
"""A pair with no row has data if its variance under a wide prior is less than one row's."""

ADRIFT = 0.15
"""A step has no data if the rows that stand for its visits are this many deviations from them."""

_RESERVED = {
    "step",
    "state",
    "action",
    "now",
    "value",
    "cost",
    "low",
    "high",
    "gain",
    "visits",
    "share",
    "has_data",
}


class Tables:
    """Attributes:
    shown: [S] the states that it holds.
    q, visits: [2, T, S, A + 1] of the policy and of its baseline, with practice last.
    """

    def __init__(self, judge: Judge, own: Choices, baseline: Choices, value: float) -> None:
        self.judge, self.problem, self.data = judge, judge.problem, judge.problem.data
        self.policies, problem = (own, baseline), judge.problem
        self.shown, stands_for = np.arange(problem.judged), np.ones(problem.judged)
        if not self.data.is_table:
            chance = np.minimum(MOST_SHOWN * (problem.start + 1 / problem.judged) / 2, 1)
            self.shown = np.flatnonzero(np.random.default_rng(0).random(len(chance)) < chance)
            stands_for = 1 / chance[self.shown]
        run = judge.in_sample(self.policies, self.shown)
        self.cells, self.can_act = problem.cells[self.shown], problem.can_act[self.shown]
        self.q, self.noise, self.actions = run.q, run.noise[0], as_written(self.data.actions)
        self.visits = run.visits * (stands_for * self.can_act)[:, None]
        values = np.stack([(self._chances(0, h) * q).sum(1) for h, q in enumerate(self.q[0])])
        # The judge's correction is of the value from the start, and is taken to hold everywhere.
        start = problem.start[self.shown] * stands_for
        correction = value - start @ values[0] / start.sum()
        left = np.arange(len(values), 0, -1)[:, None] / len(values)
        self.state_values = (values + left * correction) * self.can_act

    def shares(self) -> tuple[float, float, float]:
        """Of the policy's steps: with no data, with the sources' alone, and left to practice."""
        visits, (new, old) = self.visits[0].clip(0), self._has_data
        adrift = (self.judge.drift(self.policies[0]) > ADRIFT) & (not self.data.is_table)
        taken, total = self._taken(visits[~adrift].sum(0)), max(visits.sum(), 1e-300)
        unseen = (taken * (~new & ~old)).sum() + visits[adrift].sum()
        parts = unseen, taken * (~new & old), visits[..., -1]
        return tuple(float(min(part.sum() / total, 1)) for part in parts)  # type: ignore[return-value]

    def policy(self) -> pd.DataFrame:
        steps, listed = self.problem.question.horizon or 1, self._listed
        step, state = np.arange(steps).repeat(len(listed)), np.tile(listed, steps)
        if self.problem.adds_step or (self.problem.clock is not None and not self.data.is_table):
            clock = self.problem.clock[self.shown][listed]  # type: ignore[index]
            step, state = (
                x[clock < steps][np.argsort(clock[clock < steps], kind="stable")]
                for x in (clock, listed)
            )
        at = np.minimum(step, len(self.state_values) - 1), state
        table = self._states(state).assign(action=self.actions[self._chosen[at]])
        table = self._valued(table, self.state_values[at]).assign(has_data=self._is_left[state])
        if self.problem.question.horizon:
            table.insert(0, "step", step)
        return table

    def values(self) -> pd.DataFrame:
        listed = self._listed
        if self.problem.adds_step:
            listed = listed[self.cells[listed, -1] == 0]
        half = self.judge.errors(self.policies[0], self.noise)[self.shown][listed]
        value, half, span = (
            self.state_values[0, listed],
            half * self.can_act[listed],
            self.problem.span,
        )
        low, high = (
            np.maximum(value - half, np.minimum(span.least, value)),
            np.minimum(value + half, np.maximum(span.most, value)),
        )
        table = self._valued(self._states(listed), value)
        return table.assign(low=low, high=high, has_data=self._is_left[listed])

    def changes(self) -> pd.DataFrame:
        """Where the baseline often takes another action, and that change's part of the gain."""
        parts, states = [], np.arange(len(self.shown))
        for step, (chosen, q, visits) in enumerate(
            zip(self._chosen, self.q[1], self.visits[0], strict=True)
        ):
            chances, reached = self._chances(1, step), visits.sum(1).round(6).clip(0)
            others, gain = self._taken(chances), q[states, chosen] - (chances * q).sum(1)
            same, others[states, chosen] = others[states, chosen], 0
            differs = (others.max(1) > same / 2) & self._is_left
            differs &= self._counts[0].any(1) | (reached > 1e-3)
            at = step if self.problem.clock is None else self.problem.clock[self.shown]
            columns = {"place": states, "now": self.actions[others.argmax(1)], "step": at}
            # The performance difference lemma shares the gain out.
            columns |= {"action": self.actions[chosen], "visits": reached, "gain": reached * gain}
            parts.append(pd.DataFrame(columns)[differs])
        table = pd.concat(parts, ignore_index=True)
        described = self._states(table["place"].to_numpy())
        if self.data.is_table:
            keys, totals = ["state"], {}
            if self.problem.question.horizon:
                totals = {"first_step": ("step", "min"), "last_step": ("step", "max")}
        else:
            numbers = described.select_dtypes("number")
            table["share"] = (
                self._counts[0].sum(1)[table["place"]] / self._counts[0].sum() / len(parts)
            )
            keys, totals = [], {"share": ("share", "sum")} | {x: (x, "mean") for x in numbers}
        totals |= {name: (name, "sum") for name in ("visits", "gain")}
        groups = table.join(described).groupby([*keys, "now", "action"], as_index=False, sort=False)
        return groups.agg(**totals).sort_values(
            "gain", ascending=False, kind="stable", ignore_index=True
        )

    def more_data(self, policy: Policy) -> pd.DataFrame:
        """Pairs by how much the policy may be missing there: the expected improvement on it."""
        gain, states = np.zeros(self._counts[0].shape), np.arange(len(self.shown))
        unknown = np.sqrt(self.judge.coverage.variance[self.shown].clip(max=1))
        for advice, chosen, visits, noise in zip(
            self._advice(policy), self._chosen, self.visits[0], self.noise, strict=True
        ):
            spread = np.where(
                advice.is_vouched, advice.deviation, np.maximum(advice.deviation, noise * unknown)
            )
            spread = np.hypot(spread, spread[states, chosen, None]).clip(1e-300)
            ahead = (advice.mean - advice.mean[states, chosen, None]).clip(-40 * spread)
            z = (ahead / spread).clip(max=40)
            better = ahead * special.ndtr(z) + spread * np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5
            better[states, chosen] = 0
            gain += visits.sum(1, keepdims=True).clip(0) * better
        table = self._pairs(gain > 1e-6 * gain.max(), gain=gain)
        return table.sort_values("gain", ascending=False, kind="stable", ignore_index=True).head(
            None if self.data.is_table else MOST_LISTED
        )

    def support(self) -> pd.DataFrame:
        """What the policy's steps rest on, with those that the target has never tried first."""
        visits, (new, old) = self._taken(self.visits[0].sum(0).clip(0)), self._has_data
        kind, used = np.where(new, 2, old), visits > 1e-4 * visits.sum()
        if self.data.is_table:
            table = self._pairs(used, visits=visits, kind=kind)
            return table.sort_values(
                ["kind", "visits"], ascending=[True, False], ignore_index=True
            ).drop(columns="kind")
        rests_on = np.array(["nothing", "sources", "target"])[kind.ravel()]
        table = pd.DataFrame({"action": np.tile(self.actions, len(kind)), "rests_on": rests_on})
        shares = (
            table.assign(share=visits.ravel() / visits.sum()).groupby(["action", "rests_on"]).sum()
        )
        return shares[shares["share"] > 0].reset_index()

    def dead_ends(self) -> pd.Series:
        """How often the logs enter each state that they never leave or show as an ending."""
        data, size = self.data, len(self.data.cells)
        entered = np.sum(
            [np.bincount(x.next_state, x.count * x.carried, size) for x in data.rows], 0
        )
        left = sum(np.bincount(x.state, x.count, size) for x in data.rows)
        is_dead = (entered > 0) & (left == 0) & (data.is_table and self.problem.clock is None)
        found = pd.Series(np.ceil(entered[is_dead]), data.state_names(data.cells[is_dead]), int)
        return found.sort_values(ascending=False, kind="stable")

    def rule(self, policy: Policy) -> tuple[pd.DataFrame, float | None]:
        """A short rule, and the share of the policy's gain that it keeps, if there is any."""
        worth, usual = np.zeros(self._counts[0].shape), self._counts[0].sum(1)
        for advice, visits in zip(self._advice(policy), self.visits[0], strict=True):
            behind = advice.scores - advice.scores.max(1, keepdims=True)
            behind = np.where(advice.is_vouched, behind, 2 * behind[advice.is_vouched].min() - 1e-9)
            reached = visits.sum(1).clip(0)
            worth += (reached + usual * reached.sum() / usual.sum() / 4)[:, None] * behind
        logs, judge = self.problem.logs, self.judge
        lines = short_rule(self.cells, logs.is_number, worth)
        cells = self.problem.cells[: self.problem.judged]
        actions = np.select([line.holds(cells) for line in lines], [line.action for line in lines])
        run = judge.in_sample([*self.policies, judge.choices(actions[None])], self.shown[:0])
        own, baseline, rule = (estimate.mean for estimate in run.estimates)
        kept = min((rule - baseline) / (own - baseline), 1) if own > baseline else None
        return pd.DataFrame([self._line(line) for line in lines]), kept

    def _line(self, line: Line) -> dict[str, Any]:
        where, rows = line.where(self.problem.columns), self._counts[0].sum(1)
        return {
            "where": where,
            "action": self.actions[line.action],
            "share": rows @ line.holds(self.cells) / rows.sum(),
        }

    def _advice(self, policy: Policy) -> Any:
        return (policy.advice(self.cells, step) for step in range(len(self.noise)))

    def _chances(self, which: int, step: int) -> np.ndarray:
        return self.policies[which](step)[self.shown]

    def _taken(self, table: np.ndarray) -> np.ndarray:
        """[S, A] from [S, A + 1], with practice's part shared out among its actions."""
        return table[:, :-1] + table[:, -1:] * self.judge.practice[self.shown]

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        return np.stack([self._chances(0, step).argmax(1) for step in range(len(self.noise))])

    @functools.cached_property
    def _counts(self) -> np.ndarray:
        """[2, S, A] the target's visits, and those of all sources."""
        logs = self.problem.logs
        found = [
            logs.design.totals(x, x.count)[self.shown] for x in (logs.target, *logs.sources[:1])
        ]
        return np.stack([found[0], found[-1] * (len(found) > 1)])

    @functools.cached_property
    def _has_data(self) -> np.ndarray:
        """[2, S, A] whether the target's rows bear on a pair, and whether the sources' do."""
        found, logs = self._counts > 0, self.problem.logs
        for table, rows in zip(found, (logs.target, *logs.sources[:1]), strict=False):
            if self.data.is_table and not logs.is_number.any() and len(logs.is_number) == 1:
                continue
            covariance = Coverage(logs.design, logs.design.totals(rows, rows.count)).covariance
            near = logs.design.at(self.shown).variances(covariance) < SUPPORTED
            for action in np.unique(rows.action):  # the features level off beyond the data
                seen = logs.cells[np.unique(rows.state[rows.action == action])]
                inside = (self.cells >= seen.min(0)) & (self.cells <= seen.max(0))
                table[:, action] |= near[:, action] & inside[:, logs.is_number].all(1)
        return found

    @functools.cached_property
    def _is_left(self) -> np.ndarray:
        return self._has_data.any((0, 2)) & self.can_act

    @functools.cached_property
    def _listed(self) -> np.ndarray:
        listed = np.arange(len(self.shown))
        if not self.data.is_table:
            listed = np.random.default_rng(0).permutation(listed[self.can_act])[:MOST_LISTED]
        return listed[np.lexsort(self.cells[listed].T[::-1])]

    def _states(self, places: np.ndarray) -> pd.DataFrame:
        """A name for each state, unless it is measurements alone; then any parts that it has."""
        distinct, inverse = np.unique(places, return_inverse=True)
        frame = self.data.frame(self.cells[distinct])
        is_named = self.data.is_table or not self.data.is_number.all() or _RESERVED & set(frame)
        if is_named:
            frame = frame.drop(columns=[x for x in frame if x in _RESERVED or frame.shape[1] == 1])
            frame.insert(0, "state", self.data.state_names(self.cells[distinct]))
        return frame.iloc[inverse].reset_index(drop=True)

    def _valued(self, table: pd.DataFrame, values: np.ndarray) -> pd.DataFrame:
        costs = {"cost": 0 - values} if self.data.logs[0].is_of_costs else {}
        return table.assign(value=values + 0, **costs)

    def _pairs(self, kept: np.ndarray, **tables: np.ndarray) -> pd.DataFrame:
        (state, action), (new, old) = (
            np.nonzero(kept),
            np.ceil(self._counts[:, kept] - 1e-6).astype(int),
        )
        table = self._states(state)
        table = table[["state"]] if self.data.is_table else table
        if self.problem.adds_step:
            table = table.assign(step=self.cells[state, -1].astype(int))
        table = table.assign(action=self.actions[action])
        counts = {"source_count": old, "target_count": new} if self.data.is_table else {}
        return table.assign(**counts, **{name: x[kept] for name, x in tables.items()})
