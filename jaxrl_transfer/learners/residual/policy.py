"""The policy, and the two ways to train it: on a log's best episodes, and by PPO."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.learners.residual import training, tuning
from jaxrl_transfer.learners.residual.baseline import standard
from jaxrl_transfer.learners.residual.correction import squared_distances
from jaxrl_transfer.learners.residual.reservoir import Rows, spread_evenly
from jaxrl_transfer.models.network import MLP
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.scaling import Scaling, coordinates

BARRED = -1e9
MINIBATCH = 256


class Actor(PyTree):
    """Categorical, or Gaussian over actions between -1 and 1.

    Attributes:
        params: The network's, and the log deviation [A] of continuous actions.
    """

    hidden: tuple[int, ...] = static()
    scaling: Scaling
    params: tuple[Any, Array]

    @classmethod
    def create(cls, key: Array, hidden: tuple[int, ...], scaling: Scaling, outputs: int) -> Self:
        network = MLP(hidden, outputs, activation=jnp.tanh).quick_init(key, scaling.mean[None])
        return cls(hidden, scaling, (network, jnp.full(outputs, jnp.log(tuning.FIRST_NOISE))))

    def __call__(self, obs: Array) -> Array:
        network = MLP(self.hidden, len(self.params[1]), activation=jnp.tanh, precision="highest")
        return jnp.asarray(network.apply(self.params[0], standard(self.scaling, obs)))

    def rescaled(self, new: Scaling) -> Self:
        """The same function, of states that are standardised in another way."""
        layers, old = dict(self.params[0]["params"]), self.scaling
        layers["bias_0"] += (layers["kernel_0"] * old(new.mean)).sum(1, keepdims=True)
        layers["kernel_0"] *= new.unit / old.unit
        return type(self)(self.hidden, new, ({"params": layers}, self.params[1]))

    def scores(self, spec: Spec, obs: Array) -> Array:
        """[N, A] logits, or mean actions."""
        if spec.allowed is None:
            return self(obs)
        return jnp.where(spec.allowed[nearest_states(spec, obs)], self(obs), BARRED)

    def draw(self, spec: Spec, obs: Array, uniform: Array, noise: Any) -> Array:
        """[N, A] one-hot or unclipped actions. With no `noise`, the most likely ones."""
        scores = self.scores(spec, obs)
        if spec.action_bounds is not None:
            return scores + noise * jnp.exp(self.params[1]) * sampling.normal(uniform)
        chosen = (scores - noise * jnp.log(-jnp.log(uniform))).argmax(1)
        return jax.nn.one_hot(chosen, spec.num_actions)

    def log_chance(self, spec: Spec, obs: Array, action: Array) -> tuple[Array, Array]:
        """[N] of each action, up to a constant, and the policy's entropy there."""
        scores, log_noise = self.scores(spec, obs), self.params[1]
        if spec.action_bounds is not None:
            squares = ((action - scores) / jnp.exp(log_noise)) ** 2
            # A mean past a bound would never come back, since all its draws are the same action.
            beyond = (jnp.maximum(jnp.abs(scores) - 1, 0) ** 2).sum(1)
            return -(squares / 2 + log_noise).sum(1), log_noise.sum() - beyond
        logs = jax.nn.log_softmax(scores)
        return (action * logs).sum(1), -(jnp.exp(logs) * logs).sum(1)

    def cloned(self, key: Array, spec: Spec, log: Rows, steps: Any) -> tuple[Self, Array]:
        """The rule behind a log's best episodes, and their mean return.

        It takes their median or most common action, which random ones among them do not move.
        """

        def loss(params: Any, batch: Rows) -> Array:
            actor = self.replace(params=params)
            if spec.action_bounds is None:
                return -actor.log_chance(spec, batch.obs, batch.action)[0].mean()
            return jnp.abs(actor(batch.obs) - batch.action).mean()

        returns = log.earned[spread_evenly(log.weight * log.first, 256)]
        least = jnp.quantile(returns, 1 - tuning.ELITE)
        # The other episodes count a little, for the states that the best never reach.
        weight = log.weight * jnp.where(log.earned >= least, 1, 0.05)
        network, log_noise = training.fitted(key, loss, self.params, log, weight, steps)
        params = network, jnp.full_like(log_noise, jnp.log(tuning.LEAST_NOISE))
        return self.replace(params=params), returns.mean(where=returns >= least)


def nearest_states(spec: Spec, obs: Array) -> Array:
    """[N] the states of a finite task whose coordinates are nearest."""
    states = coordinates(spec.features, jnp.arange(spec.num_states or 0))
    scaling = Scaling.of(states, jnp.ones(len(states)))
    return squared_distances(scaling(obs), scaling(states)).argmin(1)


class Trainee(NamedTuple):
    """An actor and a critic, with Adam's moments for each."""

    actor: Actor
    critic: Actor
    moments: tuple[Any, Any]

    @classmethod
    def of(cls, actor: Actor, critic: Actor) -> Self:
        return cls(
            actor, critic, (training.ADAM.init(actor.params), training.ADAM.init(critic.params))
        )


def advantages(errors: Array, carried: Array) -> Array:
    """[T, N] from Bellman `errors`, and the discount on each next step, or 0 if there is none."""

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + tuning.TRACE * step[1] * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(errors[0]), (errors, carried), reverse=True)[1]


class PPO(PyTree):
    """Proximal policy optimisation (Schulman et al., 2017).

    Attributes:
        rewards: The mean and the size of a typical reward. Values are learned around that mean
            for ever, so that the rewards' units do not matter.
    """

    spec: Spec
    discount: Any
    learning_rate: Any
    exploration: Any
    rewards: tuple[Array, Array]

    def improve(
        self, key: Array, trainee: Trainee, steps: Rows, cut: Array, epochs: Any, done: Array
    ) -> Trainee:
        """From `steps` [T, N] that its actor drew, some `cut` short, this share into a plan."""
        actor, critic, moments = trainee
        rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)
        values, later = (critic(x).reshape(cut.shape) for x in (rows.obs, rows.next_obs))
        reward = self._rewards(rows, actor.scaling).reshape(cut.shape)
        carried = self.discount * ~steps.terminated
        advantage = advantages(steps.weight * (reward + carried * later - values), carried * ~cut)
        labels, advantage = (advantage + values).ravel(), advantage.ravel()
        advantage = Scaling.of(advantage, rows.weight)(advantage)
        before = actor.log_chance(self.spec, rows.obs, rows.action)[0]
        left = jnp.minimum(2 * (1 - done), 1)

        def actor_loss(params: Any, batch: tuple[Array, ...]) -> Array:
            obs, action, before, advantage = batch
            now, entropy = actor.replace(params=params).log_chance(self.spec, obs, action)
            ratio = jnp.exp(jnp.minimum(now - before, 10))
            clipped = jnp.clip(ratio, 1 - tuning.CLIP, 1 + tuning.CLIP)
            gain = jnp.minimum(ratio * advantage, clipped * advantage)
            return -(gain + left * tuning.ENTROPY * entropy).mean()

        def critic_loss(params: Any, batch: tuple[Array, Array]) -> Array:
            return ((critic.replace(params=params)(batch[0])[:, 0] - batch[1]) ** 2).mean()

        def trained(net: Actor, moments: Any, loss: Any, data: Any, rate: Any) -> tuple[Actor, Any]:
            count = epochs * len(labels) // MINIBATCH * rows.weight.any()
            pool, start = spread_evenly(rows.weight, len(labels)), (net.params, moments)
            params, moments = training.descend(
                key, loss, start, data, pool, count, lambda _: rate, MINIBATCH
            )
            return net.replace(params=params), moments

        # The actor waits for a critic that knows it, or it would unlearn a good start.
        rate, data = left * self.learning_rate, (rows.obs, rows.action, before, advantage)
        actor, first = trained(
            actor, moments[0], actor_loss, data, rate * jnp.minimum(20 * done, 1)
        )
        critic, second = trained(critic, moments[1], critic_loss, (rows.obs, labels), 2 * rate)
        return Trainee(actor, critic, (first, second))

    @property
    def value_unit(self) -> Array:
        """A typical reward for ever is worth 3 to the critic, and the mean one 0."""
        return self.rewards[1] / (1 - self.discount) / 3

    def _rewards(self, rows: Rows, scaling: Scaling) -> Array:
        mean, size = self.rewards
        reward = rows.reward - mean - rows.terminated * mean * self.discount / (1 - self.discount)
        # Where every step pays the same, all that can be learned is how to get somewhere else.
        is_flat = Scaling.of(rows.reward, rows.weight).is_flat & ~rows.terminated.any()
        distance = jnp.sqrt((standard(scaling, rows.next_obs) ** 2).mean(1))
        return (reward + is_flat * self.exploration * size * distance) / self.value_unit
