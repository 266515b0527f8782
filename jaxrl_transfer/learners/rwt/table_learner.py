"""RWT Q-learning with lookup tables (Chai et al., Appendix D)."""

from typing import Any, Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.rwt.base import best_value
from jaxrl_transfer.learners.rwt.forms import CountForm
from jaxrl_transfer.learners.rwt.replay import ReplayLearner, ReplayState
from jaxrl_transfer.models.approximator import TwoStages
from jaxrl_transfer.models.network import Network


class Lookup(nn.Module):
    """From steps and states [N] to their rows of a table [H, S, A]."""

    def __call__(self, inputs: tuple[Array, Array]) -> Array:
        return self.get_variable("params", "table")[inputs]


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

    @property
    def is_unit_free(self) -> bool:
        return self.standardise_rewards and (self.centre or self.method == "adam")

    def init(self, key: Array, spec: Spec, sources: Transitions) -> ReplayState:
        table = jnp.zeros((spec.horizon, *spec.table_shape[1:]))
        state = self.unstarted(spec, sources)
        if self.method == "sweep":
            return self.train(key, state)
        parts = ("baseline", "correction")[: 1 + self.corrects(state.memory)]
        return self.pretrained(key, state, dict.fromkeys(parts, table))

    def inputs(self, state: ReplayState, obs: Array, h: Array) -> Any:
        return h, obs

    def networks(self, state: ReplayState, params: Any) -> TwoStages:
        networks = (Network(Lookup(), {"params": {"table": params[x]}}) for x in sorted(params))
        return TwoStages.of(networks, detached=True)

    def train(self, key: Array, state: ReplayState, pretraining: bool = False) -> ReplayState:
        """A sweep keeps only the sum of the two stages, less a constant at each step."""
        if self.method == "adam":
            return super().train(key, state, pretraining)
        corrects = self.corrects(state.memory)
        q, _ = self.sweep(
            state,
            CountForm((self.ridge, self.correction_ridge)[: 1 + corrects]),
            state.memory.sides(corrects),
            state.scalings["reward"].mean if self.is_unit_free else 0.0,
            lambda q, h: best_value(state.spec, q, slice(None)),
        )
        return state.replace(params={"q": q.mT})
