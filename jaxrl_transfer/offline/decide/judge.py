"""What policies are worth, by the target's rows alone: a cross-fitted, doubly robust estimate.

Fitted Q evaluation on some folds gives a value. The other fold's Bellman residuals correct it,
each weighted by how much the policy's visits lean on its row. Visits that no row can stand for are
the estimate's *gap*, which widens its interval.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from jaxrl_transfer.learners.columns.smoothers import Coverage, Design, Regression, Rows
from jaxrl_transfer.learners.columns.sweeps import fixed_point
from jaxrl_transfer.offline.dataset import FEWEST_EPISODES, independent_units, whole_log
from jaxrl_transfer.offline.decide.question import Problem

LEVEL = 0.95
FOLDS, LARGE_FOLDS, LARGE = 5, 2, 100_000
"""A target with more rows than the last gains nothing from more folds than two."""

DRAWS = 24

Choices = Callable[[int], np.ndarray]
"""[S, A + 1] a policy's chances at a step. The last column is current practice's."""


class Estimate(NamedTuple):
    """A mean over independent units, which are episodes if the log has them.

    Attributes:
        terms, counts: [U] each unit's own estimate, and how many units it stands for.
        gap: Errors that no row bears on, in independent parts.
        unsettled: A further variance, of which policy the rows would choose.
    """

    terms: np.ndarray
    counts: np.ndarray
    gap: np.ndarray
    unsettled: float = 0.0

    def __sub__(self, other: "Estimate") -> "Estimate":
        gap, unsettled = self.gap - other.gap, self.unsettled + other.unsettled
        return Estimate(self.terms - other.terms, self.counts, gap, unsettled)

    @property
    def mean(self) -> float:
        return float(np.average(self.terms, weights=self.counts))

    @property
    def variance(self) -> float:
        return self.counts @ self._parts + self.gap @ self.gap + self.unsettled

    def interval(self, level: float = LEVEL) -> tuple[float, float]:
        """Student's t, with fewer degrees of freedom where a few units make the variance."""
        unevenness = self.counts @ (self._parts / (self.variance or 1)) ** 2
        freedom = min(max(self.counts.sum() - 1, 1), 1 / max(unevenness, 1e-300))
        half = special.stdtrit(freedom, (1 + level) / 2) * np.sqrt(self.variance)
        return self.mean - half, self.mean + half

    @property
    def _parts(self) -> np.ndarray:
        units = max(self.counts.sum(), 2)
        return (self.terms - self.mean) ** 2 / (units * (units - 1))


class Run(NamedTuple):
    """K policies' estimates, and their tables at the states shown, over T steps or one for all."""

    estimates: list[Estimate]
    q: np.ndarray  # [K, T, S, A + 1]
    visits: np.ndarray  # [K, T, S, A + 1]
    noise: np.ndarray  # [K, T] the deviation of a label


class Judge:
    """Attributes:
    rows: The target's. One that counts many visits is shared out among the folds.
    unit, fold: [N] of each row.
    counts: [U] how many independent units each stands for.
    practice: [S, A] how often the target takes each action.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.span = problem, problem.span
        self.design = design = problem.logs.design.at(slice(problem.judged))
        self._split(problem)
        rows, single = self.rows, Design(design.x, design.group, 1, design.has_pairs)
        anyhow = rows._replace(action=np.zeros_like(rows.action), weight=rows.count)
        taken = 1.0 * (rows.action == np.arange(design.actions)[:, None])
        fitted = Regression(single, anyhow, taken[taken.any(1)]).fit(taken).table[..., 0].T.clip(0)
        self.practice = fitted / fitted.sum(1, keepdims=True)
        # How much pairs differ beyond their features is all that the weights take from the labels.
        pairs = 0.0
        if design.has_pairs:
            pairs = self._backward([self.as_now], np.ones(len(rows.state), bool), [])[3]
        self.coverage = Coverage(design, design.totals(rows, rows.weight), pairs)
        self.anyhow = Coverage(single, single.totals(anyhow, rows.count), pairs)

    def as_now(self, step: int) -> np.ndarray:
        """Current practice, as `Choices`."""
        return self.choices(np.full((1, len(self.practice)), -1))(step)

    def choices(self, actions: np.ndarray) -> Choices:
        """From a table [T, S] of actions, where -1 is current practice."""
        options, states = np.eye(self.design.actions + 1), len(self.practice)
        if self.span.is_stationary and len(actions) > 1:  # each state's own step is known
            step = self.problem.clock[:states].clip(max=len(actions) - 1)  # type: ignore[index]
            actions = actions[None, step, np.arange(states)]
        return lambda step: options[actions[min(step, len(actions) - 1), :states]]

    def cross_fit(
        self, policies: Callable[[Rows], Sequence[Choices]], tell: Callable[[str], None]
    ) -> list[Estimate]:
        """Of the policies that are made from some of the target's rows, by the other rows."""
        folds, runs = np.unique(self.fold), []
        for number, fold in enumerate(folds):
            held = self.fold == fold
            kept = ~held | (len(folds) == 1)
            runs.append(self._run(policies(self.rows.among(kept)), kept, held, []).estimates)
            tell(f"Judged {number + 1} of {len(folds)} folds of the target.")
        return [
            Estimate(sum(x.terms for x in each), self.counts, np.mean([x.gap for x in each], 0))  # type: ignore[arg-type]
            for each in zip(*runs, strict=True)
        ]

    def in_sample(self, policies: Sequence[Choices], shown: np.ndarray) -> Run:
        """With every row on both sides, which is for tables and not for intervals."""
        every = np.ones(len(self.fold), bool)
        return self._run(policies, every, every, shown)

    def errors(self, policy: Choices, noise: np.ndarray) -> np.ndarray:
        """[S] deviations of each state's value, from draws of the noise and of the wide prior."""
        rng, rows, design = np.random.default_rng(0), self.rows, self.design
        pairs, squares = self.coverage.pair_variance, np.zeros(len(design.x))
        for _ in range(DRAWS):
            luck = rng.normal(size=len(rows.state)) * rows.weight / np.sqrt(rows.count)
            prior = rng.normal(size=(design.actions, len(design.group)))
            own = rng.normal(size=self.practice.shape) * np.sqrt(pairs)
            drawn = design.totals(rows, luck) - self.coverage.counts * own
            fresh = self.coverage.smooth(drawn, prior).table + own

            def backup(values: np.ndarray, step: int = 0, fresh: np.ndarray = fresh) -> np.ndarray:
                later = design.totals(rows, rows.weight * rows.carried * values[rows.next_state])
                q = noise[step] * fresh + self.coverage.smooth(later).table
                return (policy(step) * self._with_practice(q)).sum(1)

            values = np.zeros(len(own))
            for step in () if self.span.is_stationary else reversed(range(self.span.steps)):
                values = backup(values, step)
            squares += (fixed_point(backup, values) if self.span.is_stationary else values) ** 2
        return special.stdtrit(DRAWS, (1 + LEVEL) / 2) * np.sqrt(squares / DRAWS)

    def drift(self, policy: Choices) -> np.ndarray:
        """[T] how far the policy's visits are from the rows that stand for them, in deviations.

        Where it leaves the data, its visits pile up at the edge, so no state looks new.
        """
        rows, mass, found = self.rows, self._first_mass(policy), []
        numbers = self.problem.cells[: self.problem.judged, self.problem.logs.is_number]
        spread = numbers[rows.state].std(0) + 1e-300
        for step in range(1 if self.span.is_stationary else self.span.steps):
            weights, _, later = self._flow(mass, chances := policy(step))
            met = np.bincount(rows.state, weights.sum(0), len(mass))
            mass = mass * (chances @ np.append(self.coverage.counts.any(0), True))
            apart = (mass / (mass.sum() or 1) - met / (met.sum() or 1)) @ numbers
            found.append(np.abs(apart / spread).max(initial=0))
            mass = later
        return np.array(found)

    def _first_mass(self, policy: Choices) -> np.ndarray:
        """[S] the start, or all of the policy's visits if one table serves every step."""
        start, chances = self.problem.start, policy(0)
        if not self.span.is_stationary:
            return start
        return fixed_point(lambda mass: start + self._flow(mass, chances)[2], start)

    def _split(self, problem: Problem) -> None:
        rng, rows, first = np.random.default_rng(0), problem.logs.target, problem.first
        episode = whole_log(problem.data.logs[0], "episode")
        folds = FOLDS if len(rows.state) <= LARGE else LARGE_FOLDS
        unit = np.arange(len(rows.state))
        if episode is not None:
            unit = independent_units(episode, problem.steps[0])
            first = first if len(pd.unique(episode)) >= FEWEST_EPISODES else None
        order = rng.permutation(unit.max() + 1)
        if episode is None:  # so that a pair with two rows is never left with none
            order = np.lexsort([order, rows.action, rows.state]).argsort()
        self.counts, self.fold = np.ones(len(order)), order[unit] % folds
        if episode is None and (rows.count != 1).any():
            shared = rng.multinomial(rows.count.astype(np.int64), np.full(folds, 1 / folds)) * 1.0
            shared[unit, self.fold] += rows.count % 1
            row, self.fold = np.nonzero(shared)
            self.counts, unit = shared[row, self.fold], np.arange(len(row))
            rows, first = rows.among(row), None if first is None else first[row]
            rows = rows._replace(count=self.counts, weight=rows.weight * self.counts / rows.count)
        self.rows, self.unit, self.first = rows, unit, first

    def _with_practice(self, q: np.ndarray) -> np.ndarray:
        return np.concatenate([q, (q * self.practice).sum(-1, keepdims=True)], -1)

    def _backward(
        self,
        policies: Sequence[Choices],
        kept: np.ndarray,
        shown: Sequence[int] | np.ndarray,
        held: np.ndarray | slice = slice(0),
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Fitted Q evaluation on the rows that are `kept`.

        Returns:
            Values [K, S]; the `held` rows' residuals [T, 2, K, N], against their own action and
            against practice; action values [T, K, shown, A + 1]; and the pairs' variance.
        """
        span, train, test = self.span, self.rows.among(kept), self.rows.among(held)  # type: ignore[arg-type]
        values, regression = np.zeros((len(policies), len(self.practice))), None
        found: list[tuple[np.ndarray, np.ndarray]] = []

        def backup(values: np.ndarray, step: int = 0) -> np.ndarray:
            assert regression
            q = self._with_practice(regression.fit(train.labels(values)).table)
            fitted = np.stack([q[:, test.state, test.action], q[:, test.state, -1]])
            del found[: len(found) * span.is_stationary]
            found.insert(0, ((test.labels(values) - fitted).astype(np.float32), q[:, shown]))
            chances = np.stack([policy(step) for policy in policies])
            return span.bounded((chances * q).sum(-1))

        for done, refits in enumerate(span.backups):
            if refits:
                regression = Regression(self.design, train, train.labels(values), regression)
            values = backup(values, 0 if span.is_stationary else span.steps - 1 - done)
        if span.is_stationary:  # the residuals must be of just the values that are reported
            values = backup(later := fixed_point(backup, values))
            found[0][0][:] += test.labels(values) - test.labels(later)
        assert regression
        residuals, q = map(np.array, zip(*found, strict=True))
        return values, residuals, q, regression.pair_variance

    def _run(
        self,
        policies: Sequence[Choices],
        kept: np.ndarray,
        held: np.ndarray,
        shown: Sequence[int] | np.ndarray,
    ) -> Run:
        values, residuals, q, _ = self._backward(policies, kept, shown, held)
        found = [self._forward(x, residuals[:, :, k], held, shown) for k, x in enumerate(policies)]
        corrections, gaps, visits, noise = map(np.array, zip(*found, strict=True))
        units, start, rows = self.counts.sum(), self.problem.start, self.rows
        is_held, estimates = np.bincount(self.unit, held) > 0, []
        for value, correction, gap in zip(values, corrections, gaps, strict=True):
            totals = np.bincount(self.unit[held], correction, len(self.counts))
            if self.first is not None:  # each unit brings its own start, and so that one's noise
                share = rows.count * self.first * held / (rows.count @ self.first)
                totals += np.bincount(self.unit, share * (value[rows.state] - start @ value))
            terms = (start @ value + totals * units / self.counts) * is_held
            estimates.append(Estimate(terms, self.counts, gap))
        return Run(estimates, q.swapaxes(0, 1), visits, noise)

    def _forward(
        self,
        policy: Choices,
        residuals: np.ndarray,
        held: np.ndarray,
        shown: Sequence[int] | np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The held rows' weighted residuals, the gap, the visits shown, and each step's noise."""
        mass, total, gap, visits, noise = self._first_mass(policy), 0, 0, [], []
        for step, residual in enumerate(residuals):
            chances = policy(step)
            visits.append(mass[shown, None] * chances[shown])
            weights, unmet, mass = self._flow(mass, chances)
            total += (weights[:, held] * residual).sum(0)
            sizes = self.rows.count[held], np.abs(weights[:, held]).sum(0)
            squares = residual[1].astype(float) ** 2
            noise.append(np.sqrt(max(x @ squares / max(x.sum(), 1e-300) for x in sizes)))
            gap += unmet * noise[-1]
        return total, gap, np.array(visits), np.array(noise)  # type: ignore[return-value]

    def _flow(self, mass: np.ndarray, chances: np.ndarray) -> tuple[np.ndarray, ...]:
        """One step of a policy's visits `mass` [S].

        Returns:
            The rows' weights [2, N], as their own action's and as practice's; the visits that they
            leave unmet, in the wide prior's units; and the next step's mass.
        """
        rows, wanted = self.rows, mass[:, None] * chances
        weights, unmet, left = np.zeros((2, len(rows.state))), [], np.zeros(len(mass))
        parts: Any = (
            (self.coverage, wanted[:, :-1], rows.action, rows.weight),
            (self.anyhow, wanted[:, -1:], 0, rows.count),
        )
        for own, (coverage, visits, action, weight) in zip(weights, parts, strict=True):
            if visits.any():
                table, coefficients = coverage.smooth(visits)
            else:
                table, coefficients = visits, np.zeros(coverage.covariance.shape[:2])
            own += table[rows.state, action] * weight
            missing = visits - coverage.counts * table
            unmet.append(coefficients.ravel())
            if coverage.pair_variance:
                unmet.append(np.sqrt(coverage.pair_variance) * missing.ravel())
            left += missing.sum(1)
        # Unmet visits go on as any row does, or an untried action's later steps would not count.
        moved = weights.sum(0) + self.anyhow.smooth(left[:, None]).table[rows.state, 0] * rows.count
        return (
            weights,
            np.concatenate(unmet),
            np.bincount(rows.next_state, moved * rows.carried, len(mass)),
        )
