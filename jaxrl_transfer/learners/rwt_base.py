"""What the three RWT learners share: their data, its ratios, and the baselines' settings."""

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.models.memory import Memory
from jaxrl_transfer.models.ratios import ESTIMATORS, MOST_COORDINATES, LearnedRatio
from jaxrl_transfer.ops import sampling
from jaxrl_transfer.ops.density_ratio import effective_sample_size, shrunk_ratio
from jaxrl_transfer.ops.lanes import when

DIAGNOSTIC_SAMPLES = 4096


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


class Sides(PyTree):
    """The memory as the regressions see it, [n, C]: the target, then all sources pooled (eq. 7).

    Without a correction there is one side, which holds all the data. Each entry is a mean.
    """

    weight: Array
    reward: Array
    reward_variance: Array
    ratio: Array


class RWTLearner(Learner):
    """Re-weighted targeting (Chai et al., 2026): a baseline from sources, plus a correction."""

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

    @property
    def uses_known_ratio(self) -> bool:
        return self.transfer == "rwt" and self.ratio == "known"

    def slots_used(self, state: Any) -> Array:
        return state.memory.size

    def add_sources(self, state: Any, sources: Transitions) -> Any:
        return state.replace(memory=state.memory.add_sources(sources))

    def diagnostics(self, key: Array, state: Any) -> dict[str, Array]:
        memory: Memory = state.memory
        if not self.corrects(memory):
            return {}
        if memory.visits is None:
            bits = sampling.bits(key, (DIAGNOSTIC_SAMPLES,))
            weight = memory.totals[1:].sum() / DIAGNOSTIC_SAMPLES * jnp.ones(DIAGNOSTIC_SAMPLES)
            ratio = self.drawn_ratio(state, *memory.draw(bits, 1, memory.sources))
            return {"effective_sample_size": effective_sample_size(weight, ratio)}
        target, sources = memory.weight[0], memory.weight[1:]
        covered = jnp.where(memory.visits[1:].any(0)[memory.pair], target, 0)
        missing = jnp.where(sources.any(0), 0, covered)
        return {
            "effective_sample_size": effective_sample_size(sources, self.source_ratios(state)),
            "source_coverage": covered.sum() / jnp.maximum(target.sum(), 1),
            "missing_mass": missing.sum() / jnp.maximum(covered.sum(), 1),
        }

    def corrects(self, memory: Memory) -> bool:
        """Whether there are two stages. With no source, RWT is the target-only learner."""
        return self.transfer == "rwt" and memory.sources > 0

    def centres_ratio(self, state: RWTState) -> bool:
        """Whether labels are centred on the value of staying put. A ratio of 1 needs no centre."""
        return (
            self.centre and self.corrects(state.memory) and self.ratio_method(state.spec) != "one"
        )

    def ratio_method(self, spec: Spec) -> str:
        if self.transfer != "rwt":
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
        memory = Memory.create(spec, count, stages, self.uses_known_ratio).add_sources(sources)
        ratios = None
        if (method := self.ratio_method(spec)) in ESTIMATORS and count:
            one = LearnedRatio.one(method, spec, memory)
            ratios = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), one)
        counters = {"episodes": jnp.int32(0), "next_refit": jnp.int32(0)}
        return {"spec": spec, "memory": memory, "ratios": ratios, **counters}

    def observe(self, key: Array, state: Any, episode: Transitions) -> tuple[Any, Array]:
        """The state with a target episode stored and ratios brought up to date, and its slots."""
        memory, slots = state.memory.add_episode(episode)
        wait = jnp.where(state.refit_due, 1 + state.episodes // 2, 0)
        state = state.replace(
            memory=memory, episodes=state.episodes + 1, next_refit=state.next_refit + wait
        )
        if state.ratios is None:
            return state, slots

        def refit(source: tuple[LearnedRatio, Array]) -> LearnedRatio:
            ratio, data_set = source
            bits = sampling.bits(key, (3, self.ratio_samples))
            return ratio.refit(bits, state.spec, memory, data_set, self.ratio_shrinkage)

        sources = state.ratios, 1 + jnp.arange(memory.sources, dtype=jnp.int32)
        ratios = when(state.refit_due, lambda: jax.lax.map(refit, sources), state.ratios)
        return state.replace(ratios=ratios), slots

    def source_ratios(self, state: RWTState, slot: Any = slice(None)) -> Array:
        """[M, N] each source's ratio for the transitions in these slots; by default, all."""
        memory, method = state.memory, self.ratio_method(state.spec)
        if memory.ratio is not None:
            return memory.ratio[1:, slot]
        if state.ratios is not None:
            index = jnp.arange(len(memory.action)) if isinstance(slot, slice) else slot
            return jax.vmap(lambda ratio: ratio(state.spec, memory, index))(state.ratios)
        moves = memory.weight[:, slot]
        if method == "counts" and memory.visits is not None:
            visits = memory.visits[:, memory.pair[slot]]
            return shrunk_ratio(moves[0], visits[0], moves[1:], visits[1:], self.ratio_shrinkage)
        return jnp.ones(moves[1:].shape)

    def drawn_ratio(self, state: RWTState, data_set: Array, slot: Array) -> Array:
        """[N] the ratio of source visits from `Memory.draw`."""
        return self.source_ratios(state, slot)[data_set - 1, jnp.arange(len(slot))]

    def sides(self, state: RWTState) -> Sides:
        memory = state.memory
        ratio = jnp.concatenate([jnp.ones((1, len(memory.action))), self.source_ratios(state)])
        sets = Sides(memory.weight.astype(float), memory.reward, memory.reward_variance, ratio)
        kept = int(self.corrects(memory))
        if memory.sources == kept:
            return sets
        rest = jax.tree.map(lambda x: x[kept:], sets)
        weight = rest.weight.sum(0)
        share = rest.weight / jnp.maximum(weight, 1)
        reward = (share * rest.reward).sum(0)
        variance = (share * (rest.reward_variance + (rest.reward - reward) ** 2)).sum(0)
        pooled = Sides(weight, reward, variance, (share * rest.ratio).sum(0))
        return jax.tree.map(lambda x, last: jnp.concatenate([x[:kept], last[None]]), sets, pooled)


def epsilon_greedy(key: Array, q: Array, epsilon: Array | float = 0.0) -> Array:
    """A uniform action with chance `epsilon`, else a uniform one among the best of `q` [A]."""
    draws = sampling.uniforms(key, (len(q) + 1,))(0)
    # XLA may compute q twice and round it differently. If none reaches the best, the nearest wins.
    best = q.max()
    return jnp.where((draws[0] < epsilon) | (q >= best), draws[1:], q - best).argmax()
