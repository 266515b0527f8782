"""RWT Q-learning with neural networks (Chai et al., section 5 and Appendix D)."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.rwt_replay import Batch, ReplayLearner, ReplayState
from jaxrl_transfer.models.memory import coordinates, moments, spread
from jaxrl_transfer.ops.moments import merge_moments


class Network(nn.Module):
    """A ReLU network from inputs [d, N] to values [A, N], which start at zero.

    With the batch on the last axis, the narrow first and last layers vectorise on a CPU, which
    nearly halves the time of an update against `nn.Dense`.
    """

    hidden: tuple[int, ...]
    actions: int

    @nn.compact
    def __call__(self, x: Array, offset_scale: ArrayLike = 1.0) -> Array:
        weights = nn.initializers.lecun_normal(in_axis=1, out_axis=0)
        for index, width in enumerate(self.hidden):
            # Biases start apart, or every unit's kink would pass through the mean state.
            bias = self.param(f"bias_{index}", nn.initializers.normal(0.5), (width, 1))
            x = nn.relu(self.param(f"kernel_{index}", weights, (width, len(x))) @ x + bias)
        kernel = self.param("kernel_out", nn.initializers.zeros, (self.actions, len(x)))
        offset = self.param("bias_out", nn.initializers.zeros, (self.actions, 1))
        return kernel @ x + offset_scale * offset


class DQNState(ReplayState):
    """Attributes:
    mean, variance: [d] of the coordinates of all observations in the memory.
    """

    mean: Array
    variance: Array


class RWTDQN(ReplayLearner):
    """Re-weighted targeting with a network for each stage, replay, and epsilon-greedy actions."""

    hidden: tuple[int, ...] = setting(
        (128,), doc="The baseline's hidden layers.", static=True, least=1, most=8192
    )
    correction_hidden: tuple[int, ...] = setting(
        (32,), doc="The correction's; [] makes it linear.", static=True, least=1, most=8192
    )
    fit: Literal["joint", "two-stage"] = setting(
        "joint", doc="joint lets target data repair the baseline's error too.", static=True
    )
    correction_ridge: float = setting(
        10.0, doc="Eq. 8's lambda tilde, on the weights of the correction's last layer.", least=0
    )
    offset_speed: float = setting(
        10.0, doc="How much faster the correction learns each action's constant.", above=0
    )
    step_input: bool = setting(True, doc="Give the networks the step too.", static=True)
    standardise: bool = setting(True, doc="Scale inputs by their running moments.", static=True)
    input_scale: float = setting(
        1.0, doc="Multiplies the state's inputs. Larger learns fine detail sooner.", above=0
    )
    discount: float = setting(0.99, doc="The paper's gamma.", above=0, most=1)

    def validate(self) -> None:
        super().validate()
        if not self.step_input and self.stages != "apart" and self.discount == 1:
            raise UserError("With step_input = false no horizon ends the sum: lower the discount.")

    @property
    def sees_step(self) -> bool:
        return self.step_input

    @property
    def is_joint(self) -> bool:
        return self.fit == "joint"

    def init(self, key: Array, spec: Spec, sources: Transitions) -> DQNState:
        if spec.by_stage and not self.step_input:
            raise UserError("This task differs by stage, so it needs step_input = true.")
        shared = self.shared_fields(spec, sources)
        memory = shared["memory"]
        mean, variance = moments(coordinates(spec.features, memory.obs), memory.weight.sum(0))
        state = DQNState(
            **shared, params=None, lagged=None, optimiser=None, mean=mean, variance=variance
        )
        example = self.inputs(state, memory.obs[:1], memory.step[:1])
        *keys, train_key = jax.random.split(key, 3)
        parts = ("baseline", "correction")[: 1 + self.corrects(memory)]
        params = {
            part: self._network(spec, part).init(key, example)
            for part, key in zip(parts, keys, strict=False)
        }
        return self.pretrained(train_key, state.replace(params=params))

    def update(self, key: Array, state: DQNState, episode: Transitions) -> DQNState:
        return super().update(key, self._with_moments(state, episode), episode)

    def add_sources(self, state: DQNState, sources: Transitions) -> DQNState:
        if not state.memory.sources:
            return state
        return super().add_sources(self._with_moments(state, sources.flatten()), sources)

    def inputs(self, state: DQNState, obs: Array, h: Array) -> Array:
        spec = state.spec
        if spec.num_states and spec.features is None:
            x = jax.nn.one_hot(obs, spec.num_states)
        else:
            x = coordinates(spec.features, obs)
            if self.standardise:
                x = (x - state.mean) / spread(state.mean, state.variance)
        x = self.input_scale * x.T
        return jnp.vstack([x, (2 * h + 1) / spec.horizon - 1]) if self.step_input else x

    def outputs(self, state: DQNState, part: str, params: Any, inputs: Array) -> Array:
        # Adam's steps ignore scale, so a multiplied parameter moves its output that much faster.
        scale = self.offset_speed if part == "correction" else 1.0
        return jnp.asarray(self._network(state.spec, part).apply(params, inputs, scale))

    def loss(self, params: Any, state: DQNState, batch: Batch) -> Array:
        loss = super().loss(params, state, batch)
        if "correction" not in params:
            return loss
        # Without it, the correction fits the noise of the first episodes and spoils the baseline.
        size = (params["correction"]["params"]["kernel_out"] ** 2).sum()
        return loss + self.correction_ridge * size / (2 * jnp.maximum(state.memory.totals[0], 1))

    def _network(self, spec: Spec, part: str) -> Network:
        hidden = self.hidden if part == "baseline" else self.correction_hidden
        return Network(hidden, spec.num_actions)

    def _with_moments(self, state: DQNState, rows: Transitions) -> DQNState:
        added = rows.weight.sum()
        share = added / jnp.maximum(added + state.memory.totals.sum(), 1)
        new = moments(coordinates(state.spec.features, rows.obs), rows.weight)
        mean, variance = merge_moments(state.mean, state.variance, *new, share)
        return state.replace(mean=mean, variance=variance)
