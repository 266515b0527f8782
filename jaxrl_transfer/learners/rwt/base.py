"""What the three RWT learners share: their data and its ratios, the sweep, and how they choose."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner, Policy, Preferences
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.learners.rwt.forms import Backups, Form, Later
from jaxrl_transfer.learners.rwt.memory import Memory, MergedMemory, Sides
from jaxrl_transfer.learners.rwt.ratios import (
    ESTIMATORS,
    MOST_COORDINATES,
    LearnedRatio,
    refit_ratios,
)
from jaxrl_transfer.models.approximator import Examples
from jaxrl_transfer.ops.alignment import aligned_labels
from jaxrl_transfer.ops.density_ratio import effective_sample_size, shrunk_ratio
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.device.lanes import when
from jaxrl_transfer.ops.planning import masked_argmax


class RWTState(PyTree):
    """Attributes:
    ratios: One for each source, stacked, where they are learned from features.
    next_refit: The episode after which slow fits are next made. Each wait is half as long again.
    """

    spec: Spec
    memory: Memory
    ratios: LearnedRatio | None
    episodes: Array
    next_refit: Array

    @property
    def refit_due(self) -> Array:
        return self.episodes == self.next_refit


class RWTLearner(Learner):
    """Re-weighted targeting (Chai et al., 2026): a baseline from sources, plus a correction."""

    heeds_allowed = True

    transfer: Literal["rwt", "pooled", "none"] = setting(
        "rwt", doc="Align and correct source data, pool it as it is, or ignore it.", static=True
    )
    ratio: Literal["auto", "one", "known", "counts", "ulsif", "kliep", "classifier"] = setting(
        "auto", doc="The density ratio. auto: counts on a finite task, else kliep.", static=True
    )
    ratio_shrinkage: float = setting(
        10.0, doc="How many target samples the belief in a ratio of 1 is worth.", above=0
    )
    ratio_samples: int = setting(
        512, doc="Target draws behind a learned ratio.", static=True, least=16, most=8192
    )
    centre: bool = setting(
        True, doc="Centre values before re-weighting them. false is eq. 4 as written.", static=True
    )
    stages: Literal["auto", "shared", "apart"] = setting(
        "auto", doc="Whether steps share data. auto: unless the task differs by stage.", static=True
    )
    discount: float = setting(1.0, doc="The paper's gamma.", above=0, most=1)

    def action_values(self, state: Any, exploring: bool) -> Preferences:
        """Q [A] at an observation and step, up to a constant and a scale."""
        raise NotImplementedError

    def random_chance(self, state: Any) -> Array | float:
        return 0.0

    def act(self, key: Array, state: Any, obs: Array, h: Array) -> Array:
        q = self.action_values(state, True)(obs, h)
        return epsilon_greedy(key, q, self.random_chance(state), _allowed(state.spec, obs))

    def recommend(self, state: Any) -> Policy:
        q = self.action_values(state, False)
        return lambda obs, h: masked_argmax(q(obs, h), _allowed(state.spec, obs))

    def preferences(self, key: Array, state: Any, exploring: bool) -> Preferences:
        q, chance = self.action_values(state, exploring), self.random_chance(state)
        if not exploring:
            return q
        return lambda obs, h: _ranking(key, q(obs, h), chance, _allowed(state.spec, obs))

    @property
    def uses_known_ratio(self) -> bool:
        return self.reads_ratio and self.ratio == "known"

    @property
    def reads_ratio(self) -> bool:
        return self.transfer == "rwt"

    def slots_used(self, state: Any) -> Array:
        return state.memory.size

    def diagnostics(self, key: Array, state: Any) -> dict[str, Array]:
        memory: Memory = state.memory
        if not (self.reads_ratio and memory.sources):
            return {}
        weight = memory.rows.weight
        sources = jnp.where(memory.data_set > 0, weight, 0)
        ratio = jnp.ones(weight.shape) if memory.ratio is None else memory.ratio
        found = {"effective_sample_size": effective_sample_size(sources, ratio)}
        if isinstance(memory, MergedMemory):
            covered = jnp.where(memory.pair_visits[1:].any(0), weight[0], 0)
            missing = jnp.where(sources.any(0), 0, covered)
            found["source_coverage"] = covered.sum() / jnp.maximum(weight[0].sum(), 1)
            found["missing_mass"] = missing.sum() / jnp.maximum(covered.sum(), 1)
        return found

    def corrects(self, memory: Memory) -> bool:
        """Whether there are two stages. With no source, RWT is the target-only learner."""
        return self.transfer == "rwt" and memory.sources > 0

    def centres_ratio(self, memory: Memory) -> bool:
        """Whether labels are centred on the value of staying put. A ratio of 1 needs no centre."""
        return self.centre and self.corrects(memory) and memory.ratio is not None

    def ratio_method(self, spec: Spec) -> str:
        if not self.reads_ratio:
            return "one"
        if self.ratio == "counts" and not spec.num_states:
            raise UserError('ratio = "counts" needs a task with a finite set of states.')
        if self.ratio in ESTIMATORS and spec.by_stage:
            raise UserError(f'ratio = "{self.ratio}" cannot serve a task that differs by stage.')
        if self.ratio != "auto":
            return self.ratio
        if spec.num_states:
            return "counts"
        learnable = not spec.by_stage and math.prod(spec.obs_shape) <= MOST_COORDINATES
        return "kliep" if learnable else "one"

    def shared_fields(self, spec: Spec, sources: Transitions) -> dict[str, Any]:
        """The fields of an `RWTState` that holds the sources and no target data."""
        if self.stages == "shared" and spec.by_stage:
            raise UserError('This task differs by stage, so it cannot have stages = "shared".')
        stages = spec.horizon if spec.by_stage or self.stages == "apart" else 1
        count = 0 if self.transfer == "none" else len(sources.weight)
        if self.uses_known_ratio and not count:
            raise UserError('ratio = "known" needs source data, and this run has none.')
        method, ratios = self.ratio_method(spec) if count else "one", None
        if method in ESTIMATORS:
            one = LearnedRatio.one(method, spec)
            ratios = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), one)
        memory = Memory.create(spec, count, stages, method != "one")
        memory = memory.add_sources(self.with_ratios(spec, None, sources))
        counters = {"episodes": jnp.int32(0), "next_refit": jnp.int32(0)}
        return {"spec": spec, "memory": memory, "ratios": ratios, **counters}

    def add_sources(self, state: Any, sources: Transitions) -> Any:
        sources = self.with_ratios(state.spec, state.ratios, sources)
        return state.replace(memory=state.memory.add_sources(sources))

    def observe(self, key: Array, state: Any, episode: Transitions) -> tuple[Any, Array]:
        """The state with a target episode stored and ratios brought up to date, and its slots."""
        memory, slots = state.memory.add_episode(episode)
        wait = jnp.where(state.refit_due, 1 + state.episodes // 2, 0)
        state = state.replace(episodes=state.episodes + 1, next_refit=state.next_refit + wait)
        if (learned := state.ratios) is None:
            return self.recounted(state.replace(memory=memory)), slots
        bits = sampling.bits(key, (3, self.ratio_samples))
        ratios, table = when(
            state.refit_due,
            lambda: refit_ratios(learned, bits, state.spec, memory, self.ratio_shrinkage),
            (learned, memory.ratio),
        )
        return state.replace(memory=memory.replace(ratio=table), ratios=ratios), slots

    def refilled(self, state: Any, rows: Transitions) -> Any:
        """`state` with the rows [1 + M, N] of each data set in its memory, which was empty."""
        target, sources = (jax.tree.map(lambda x, at=at: x[at], rows) for at in (0, slice(1, None)))
        memory = state.memory.add_sources(self.with_ratios(state.spec, state.ratios, sources))
        return self.recounted(state.replace(memory=memory.add_episode(target)[0]))

    def recounted(self, state: Any) -> Any:
        """The state with the ratios that its counts give, if that is where they come from."""
        if state.memory.ratio is None or self.ratio_method(state.spec) != "counts":
            return state
        moves, visits = state.memory.rows.weight, state.memory.pair_visits
        ratio = shrunk_ratio(moves[0], visits[0], moves, visits, self.ratio_shrinkage)
        return state.replace(memory=state.memory.replace(ratio=ratio))

    def sweep(
        self,
        state: RWTState,
        form: Form,
        sides: Sides,
        level: Array | float,
        value: Callable[[Array, Array], Array],
    ) -> tuple[Array, Later]:
        """Lines 15 to 25: from the last step to the first, rebuild all labels and fit them.

        Gives each step's coefficients of Q less its prior mean, and the fit that they came from.

        Args:
            level: The prior mean of a reward.
            value: [P] the values at the points ahead, from their Q [A, P] and the step.
        """
        _, points, last = form.ahead(state.memory)
        backups = form.backups(state.memory, sides)

        def backup(later: Later, h: Array) -> tuple[Later, tuple[Array, Later]]:
            rows = backups(h, later)
            labels, prior_mean = self.labels(state.memory, rows, level)
            fitted = form.two_stages(h).fit(
                Examples(rows.inputs, labels[0], rows.weight[0]),
                Examples(rows.inputs, rows.reward[-1] - prior_mean, rows.weight[-1]),
                rows.next_value[-1],
                self.discount,
            )
            total = fitted.baseline.coefficients
            if fitted.correction is not None:
                total = fitted.correction.coefficients.at[: len(total)].add(total)
            return Later(value(prior_mean + form.predict(total, points), h), total), (total, later)

        return jax.lax.scan(backup, last, jnp.arange(state.spec.horizon), reverse=True)[1]

    def labels(self, memory: Memory, rows: Backups, level: Array | float) -> tuple[Array, Array]:
        """Each side's labels (eq. 4) less the prior mean of Q, and that mean."""
        centre = rows.staying_value if self.centres_ratio(memory) else 0.0
        labels = aligned_labels(rows.reward, rows.ratio, rows.next_value, self.discount, centre)
        prior_mean = level + self.discount * rows.mean_value * self.centre
        return labels - prior_mean, prior_mean

    def with_ratios(self, spec: Spec, ratios: Any, sources: Transitions) -> Transitions:
        """Source rows [M, N] with the ratio that each has until the next is estimated."""
        if self.uses_known_ratio:
            if sources.ratio is None and sources.weight.size:
                raise UserError(
                    "This source data has no known density ratio. Choose an estimated one."
                )
            return sources
        if ratios is None:
            return sources.replace(ratio=jnp.ones(sources.weight.shape))
        return sources.replace(
            ratio=jax.vmap(lambda ratio, rows: ratio(spec, rows))(ratios, sources)
        )


def best_value(spec: Spec, q: Array, obs: Any) -> Array:
    """[N] the greatest entry of `q` [A, N] that is allowed at each observation."""
    return _only(q, None if spec.allowed is None else spec.allowed[obs].T).max(0)


def epsilon_greedy(
    key: Array, q: Array, epsilon: Array | float = 0.0, allowed: Array | None = None
) -> Array:
    """A uniform allowed action with chance `epsilon`, else one of the best of `q` [A]."""
    return masked_argmax(_ranking(key, q, epsilon, allowed), allowed)


def _ranking(key: Array, q: Array, epsilon: Array | float, allowed: Array | None) -> Array:
    """[A] scores that are random with chance `epsilon`, else follow `q` and shuffle its best."""
    draws, best = sampling.uniforms(key, (len(q) + 1,))(0), _only(q, allowed).max()
    # XLA may compute q twice and round it differently. If none reaches the best, the nearest wins.
    return jnp.where((draws[0] < epsilon) | (q >= best), draws[1:], q - best)


def _only(q: Array, allowed: Array | None) -> Array:
    return q if allowed is None else jnp.where(allowed, q, -jnp.inf)


def _allowed(spec: Spec, obs: Array) -> Array | None:
    return None if spec.allowed is None else jnp.asarray(spec.allowed)[obs]
