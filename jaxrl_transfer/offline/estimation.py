"""A plan for finite states, and the values of two policies with draws of their errors."""

from typing import Any

import jax
import numpy as np

from jaxrl_transfer.offline import valuation
from jaxrl_transfer.offline.caution import Caution
from jaxrl_transfer.offline.named import NamedLogs
from jaxrl_transfer.offline.practice import Practice
from jaxrl_transfer.offline.question import Question
from jaxrl_transfer.offline.tally import Tally
from jaxrl_transfer.offline.valuation import Course, Draws

LEAST_DRAWS, MOST_DRAWS = 60, 300
WORK = 400_000_000
"""Within those limits, as many models are drawn as take this many backups of one edge or pair."""
PENALTIES = (0.0, 0.3, 1.0, 3.0)
"""Multiples of a pair's doubt that a plan may be made to pay."""
MOST_OPTIMISM = 1.3
"""In posterior deviations. One fold's plan may fail in a way that says nothing of the final one."""
LONGEST_PROBE = 50
"""The posterior compares next states by what they are worth over at most this many steps."""


class Estimation:
    """Of a policy, which is the plan unless one is given, and a baseline. Policies are [H, A, S].

    Attributes:
        counts: [2, T, A, S] the target's visits, and those of all sources.
        reach: [H] the least and the most that an episode can pay from each step on.
        plan: [H, S] actions.
        courses: Of both policies, in the posterior mean.
        values: [2, H, S] theirs, corrected by the target's rows and by cross-fitting.
        errors: [D, 2, S] draws of the truth less those values, at the first step.
        missed: [A, S] the policy's expected regret, shared out.
    """

    def __init__(
        self,
        named: NamedLogs,
        question: Question,
        start: np.ndarray,
        practice: Practice,
        given: np.ndarray | None,
        baseline: np.ndarray,
    ) -> None:
        steps = len(baseline) if question.by_step else min(question.typical_steps, LONGEST_PROBE)
        self.spec = named.spec(steps, question.by_step).replace(features=named.features)
        parts = named.rows(self.spec)
        self.tally = Tally(parts, self.spec.table_shape)
        model = self.tally.model()
        visits = np.asarray(model.visits)
        self.counts: Any = np.stack([visits[0], visits[1:].sum(0)]).swapaxes(2, 3)
        rounds = None if question.horizon else np.int32(question.steps)
        self.sweeps = valuation.Sweeps(len(baseline), np.float32(question.discount), rounds)
        self.start, self.baseline = start.astype(np.float32), baseline

        self.posterior = valuation.believe(model, self.spec)
        self.mean = valuation.mean_model(self.posterior)
        believed, shared = jax.device_get(
            (self.mean.rewards, valuation.shared_shift(self.posterior))
        )
        self.reach = question.reach(named.logs, believed[visits.any(0)])
        self.caution = Caution(model, believed, shared, parts[0], question.discount)
        penalty = self._best_penalty(np.broadcast_to(practice.policy, baseline.shape))
        best = self._plan(self.mean, np.asarray(self.counts.any(0)), penalty)
        self.plan, policies = best.argmax(1), (best if given is None else given, baseline)
        self.courses = [self._follow(self.mean, policy) for policy in policies]

        size = question.steps * (model.moves[0].size + baseline[0].size)
        draws = self._draw(policies[0], int(np.clip(WORK // size, LEAST_DRAWS, MOST_DRAWS)))
        gains = draws.parts.clip(0) * named.can_act
        self.missed = gains * draws.regret / max(gains.sum(), 1e-30)
        self._check(policies, draws.values.astype(float))

        # A given policy that is the plan of these very logs is flattered by them just as much.
        taken = self.courses[0].visits * np.expand_dims(self.counts.any((0, 2)), 1)
        if (taken * best).sum() >= 0.999 * taken.sum():
            most = MOST_OPTIMISM * (draws.values[:, 0] @ self.start).std()
            found = self._optimism(best, penalty)
            self.values[0] -= found * min(most / max(found[0] @ self.start, 1e-30), 1)

    def _best_penalty(self, practice: np.ndarray) -> np.ndarray:
        """[T, A, S] that of the plan whose value, less its risk, is greatest."""
        tried = self.counts.any(0)
        variance = self._draw(self._plan(self.mean, tried, 0.0 * tried), LEAST_DRAWS).variance
        variance = variance if len(tried) > 1 else variance.mean(0, keepdims=True)
        unit = self.caution.penalty(variance, self._follow(self.mean, practice))

        def safe_value(penalty: np.ndarray) -> float:
            course = self._follow(self.mean, self._plan(self.mean, tried, penalty))
            return course.values[0] @ self.start - self.caution.risk(variance, course)

        return max((scale * unit for scale in PENALTIES), key=safe_value)

    def _check(self, policies: Any, draws: np.ndarray) -> None:
        """Correct the values by the target's rows, and widen their `draws` [D, 2, S]."""
        caution, residuals = self.caution, [self.caution.residuals(x) for x in self.courses]
        believed = np.stack([course.values for course in self.courses], dtype=float)
        corrected = [
            self._follow(self.mean, policy, caution.trust(found) * found.table).values
            for policy, found in zip(policies, residuals, strict=True)
        ]
        self.values = np.stack(corrected, dtype=float)
        sizes, axes = np.linalg.eigh(caution.doubt(self.courses, residuals, draws @ self.start))
        noise = np.random.default_rng(1).normal(size=(2, len(draws)))
        value, gain = axes * np.sqrt(sizes.clip(0)) @ (noise / noise.std(1, keepdims=True))
        self.errors = draws - believed[:, 0] + np.stack([value, value - gain], 1)[..., None]

    def _optimism(self, best: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        """[H, S] how much the plan's values are flattered by the rows that chose it.

        A plan is made without each fold of the rows, and valued again once the fold is put back.
        Summed over the folds, the fall is what rows that had no part in a choice say against it.
        Some of it is only the posterior's own unsteadiness, which moves the final plan's value too.
        So it counts no more than its excess over that, which is 0 where the folds choose alike.
        """
        falls = np.zeros((2, *self.plan.shape))
        for rest in self.tally.folds():
            other = valuation.mean_model(valuation.believe(rest, self.spec))
            chosen = self._plan(other, np.any(rest.visits, 0).swapaxes(1, 2), penalty)
            for fall, policy in zip(falls, (chosen, best), strict=True):
                fall += self._follow(other, policy).values - self._follow(self.mean, policy).values
        return np.clip(falls[0], 0, np.maximum(falls[0] - falls[1], 0))

    def _plan(self, model: Any, tried: np.ndarray, penalty: np.ndarray) -> np.ndarray:
        return np.asarray(valuation.plan(model, tried, penalty.astype(np.float32), self.sweeps))

    def _follow(self, model: Any, policy: np.ndarray, bonus: Any = 0.0) -> Course:
        bonus = np.broadcast_to(np.float32(bonus), policy.shape)
        return jax.device_get(valuation.follow(model, policy, bonus, self.start, self.sweeps))

    def _draw(self, policy: np.ndarray, count: int) -> Draws:
        policies, course = np.stack([policy, self.baseline]), self._follow(self.mean, policy)
        inputs = jax.device_put((self.posterior, policies, course, self.start, self.sweeps))
        blocks, values, means = range(-(-count // valuation.BLOCK)), [], [0, 0, 0]
        for block in blocks:
            found, *terms = jax.device_get(valuation.draw_values(*inputs, block))
            values.append(found)
            means = [total + term / len(blocks) for total, term in zip(means, terms, strict=True)]
        return Draws(np.concatenate(values), *means)
