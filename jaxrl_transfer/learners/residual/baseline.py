"""RWT's first stage: networks that stand for the sources, be they logs or a simulator's runs."""

from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.learners.residual import training
from jaxrl_transfer.learners.residual.reservoir import Rows
from jaxrl_transfer.models.network import MLP
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.scaling import Scaling

FARTHEST = 20.0
"""No network is shown a number of more deviations than this."""


def standard(scaling: Scaling, values: Array) -> Array:
    return jnp.clip(scaling(values), -FARTHEST, FARTHEST)


def by_ending(ended: Array, rewards: Array) -> Array:
    """[N] from `rewards` [N, 2] of a step that goes on, and of one that ends."""
    return jnp.where(ended, rewards[:, 1], rewards[:, 0])


class Units(NamedTuple):
    obs: Scaling
    change: Scaling
    reward: Scaling  # [2] of a step that goes on, and of one that ends its episode

    @classmethod
    def of(cls, rows: Rows) -> Self:
        kinds = rows.weight * jnp.stack([~rows.terminated, rows.terminated])
        # Next states too, since the first ones of short episodes may all be the same.
        return cls(
            Scaling.of(jnp.vstack([rows.obs, rows.next_obs]), jnp.tile(rows.weight, 2)),
            Scaling.of(rows.next_obs - rows.obs, kinds[0]),
            jax.vmap(Scaling.of, (None, 0))(rows.reward, kinds),
        )


class Motion(NamedTuple):
    """The change of state in standard units, which is linear in the action's features."""

    drift: Array  # [N, d]
    effects: Array  # [N, A, d]
    log_noise: Array  # [N, d]

    def change(self, action: Array) -> Array:
        return self.drift + (action[:, :, None] * self.effects).sum(1)


class Baseline(PyTree):
    """Attributes:
    members: [E] networks from a state and a context to its `Motion`. They differ off the data.
    judge: A network from a step to its chance of ending the episode, and its reward either way.
    """

    hidden: tuple[int, ...] = static()
    actions: int = static()
    is_discrete: bool = static()
    units: Units
    members: Any
    judge: Any

    @classmethod
    def create(
        cls, key: Array, rows: Rows, hidden: tuple[int, ...], members: int, is_discrete: bool
    ) -> Self:
        self = cls(hidden, rows.action.shape[1], is_discrete, Units.of(rows), None, None)
        row, (judge_key, *keys) = rows.take(slice(1)), sampling.split(key, 1 + members)
        inputs = jnp.c_[row.obs, row.context]
        return self.replace(
            members=jax.vmap(self._dynamics.quick_init, (0, None))(jnp.stack(keys), inputs),
            judge=self._judge.quick_init(judge_key, self._step(row, row.next_obs)),
        )

    def motion(self, member: Any, obs: Array, context: Array) -> Motion:
        context = jnp.broadcast_to(context, (len(obs), context.shape[-1]))
        outputs: Any = self._dynamics.apply(member, jnp.c_[standard(self.units.obs, obs), context])
        outputs = outputs.reshape(len(obs), -1, obs.shape[1])
        effects = outputs[:, 2:] - self.is_discrete * outputs[:, 2:].mean(1, keepdims=True)
        return Motion(outputs[:, 0], effects, 6 * jax.nn.sigmoid(outputs[:, 1] + 1.5) - 5)

    def change(self, rows: Rows) -> Array:
        """[N, d] what `motion` predicts."""
        return self.units.change(rows.next_obs - rows.obs)

    def moved(self, obs: Array, change: Array) -> Array:
        return obs + self.units.change.mean + self.units.change.unit * change

    def judged(self, rows: Rows, reached: Array) -> tuple[Array, Array]:
        """Log odds [N] that a step to `reached` ends, and its reward [N, 2] if not and if so."""
        outputs: Any = self._judge.apply(self.judge, self._step(rows, reached))
        reward = self.units.reward
        return _odds(outputs), reward.mean + jnp.sqrt(reward.variance) * outputs[:, 1:]

    def with_dynamics(self, key: Array, rows: Rows, steps: Any) -> Self:
        """Endings are left out: their last state is often made up, and nothing follows it."""

        def member_loss(member: Any, batch: Rows) -> Array:
            motion = self.motion(member, batch.obs, batch.context)
            noise = jnp.exp(motion.log_noise)
            misses = (self.change(batch) - motion.change(batch.action)) / noise
            # The likelihood alone would give up on the rows that it finds hard (Seitzer, 2022).
            return ((misses**2 / 2 + motion.log_noise) * jax.lax.stop_gradient(noise)).mean()

        def fit(each: tuple[Array, Any]) -> Any:
            weight = rows.weight * ~rows.terminated
            return training.fitted(each[0], member_loss, each[1], rows, weight, steps)

        keys = jnp.stack(sampling.split(key, len(jax.tree.leaves(self.members)[0])))
        return self.replace(members=jax.lax.map(fit, (keys, self.members)))

    def with_judge(self, key: Array, rows: Rows, pays: Array, trust: Array, steps: Any) -> Self:
        """Args:
        rows: With next states as a plan would predict them. A real one may give its ending away.
        pays: [N] the rows whose rewards it learns. All teach it the endings.
        trust: The weight of those rows' endings, against 1 for the others'.
        """

        def loss(judge: Any, batch: tuple[Array, ...]) -> Array:
            step, ended, rewards, pays = batch
            outputs: Any = self._judge.apply(judge, step)
            misses = by_ending(ended, outputs[:, 1:] - rewards)
            surprise = optax.sigmoid_binary_cross_entropy(_odds(outputs), ended)
            return (jnp.where(pays, trust, 1) * surprise + pays * misses**2 / 2).mean()

        rewards = self.units.reward(rows.reward[:, None])
        data = self._step(rows, rows.next_obs), rows.terminated, rewards, pays
        return self.replace(judge=training.fitted(key, loss, self.judge, data, rows.weight, steps))

    def _step(self, rows: Rows, reached: Array) -> Array:
        change = standard(self.units.change, reached - rows.obs)
        action = rows.action if self.is_discrete else jnp.c_[rows.action, rows.action**2]
        return jnp.c_[standard(self.units.obs, reached), change, action, rows.context]

    @property
    def _dynamics(self) -> MLP:
        outputs = (2 + self.actions) * len(self.units.obs.mean)
        return MLP(self.hidden, outputs, activation=nn.silu, skip=True, precision="highest")

    @property
    def _judge(self) -> MLP:
        return MLP(self.hidden, 3, activation=nn.silu, skip=True, precision="highest")


def _odds(outputs: Array) -> Array:
    """Endings are rare and sharp, so their odds start low and move fast."""
    return 4 * (outputs[:, 0] - 1)
