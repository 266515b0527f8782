"""RWT Q-learning with lookup tables (Chai et al., Appendix D)."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.rwt_replay import ReplayLearner, ReplayState
from jaxrl_transfer.ops.alignment import aligned_labels


class RWTTabular(ReplayLearner):
    """Re-weighted targeting with a table [H, S, A] for each stage, and epsilon-greedy actions."""

    method: Literal["sweep", "adam"] = setting(
        "sweep", doc="Solve both stages exactly each episode, or take Adam steps.", static=True
    )
    ridge: float = setting(1.0, doc="The sweep's lambda.", above=0)
    correction_ridge: float = setting(
        1.0, doc="The sweep's lambda tilde: target samples that the baseline is worth.", above=0
    )
    learning_rate: float = setting(0.05, doc="Adam's step size.", above=0)
    batch_size: int = setting(
        64, doc="Samples in an update; half are the sources'.", static=True, least=2, most=65_536
    )

    def init(self, key: Array, spec: Spec, sources: Transitions) -> ReplayState:
        table = jnp.zeros((spec.horizon, *spec.table_shape[1:]))
        shared = self.shared_fields(spec, sources)
        parts = ("baseline", "correction")[: 1 + self.corrects(shared["memory"])]
        state = ReplayState(
            **shared, params=dict.fromkeys(parts, table), lagged=None, optimiser=None
        )
        return self.pretrained(key, state) if self.method == "adam" else self.sweep(state)

    def inputs(self, state: ReplayState, obs: Array, h: Array) -> Any:
        return h, obs

    def outputs(self, state: ReplayState, part: str, params: Array, inputs: Any) -> Array:
        return params[inputs].T

    def train(self, key: Array, state: ReplayState) -> ReplayState:
        return super().train(key, state) if self.method == "adam" else self.sweep(state)

    def sweep(self, state: ReplayState) -> ReplayState:
        """Eqs. 7 and 8 with one-hot features, from the last step to the first."""
        memory, sides = state.memory, self.sides(state)

        def backup(later: Array, h: Array) -> tuple[Array, dict[str, Array]]:
            centre = later[memory.obs] if self.centres_ratio(state) else 0.0
            next_value = jnp.where(memory.terminated, 0, later[memory.next_obs])
            labels = aligned_labels(sides.reward, sides.ratio, next_value, self.discount, centre)
            weight = memory.at_step(sides.weight, h)
            counts, sums = memory.by_pair(jnp.stack([weight, weight * labels]))
            prior_mean = self.discount * later.mean() * self.centre
            q = (sums[-1] + self.ridge * prior_mean) / (counts[-1] + self.ridge)
            tables = {"baseline": q.T}
            if self.corrects(memory):
                correction = (sums[0] - counts[0] * q) / (counts[0] + self.correction_ridge)
                q, tables["correction"] = q + correction, correction.T
            return q.max(0), tables

        last, steps = jnp.zeros(state.spec.table_shape[1]), jnp.arange(state.spec.horizon)
        return state.replace(params=jax.lax.scan(backup, last, steps, reverse=True)[1])
