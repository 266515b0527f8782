"""Policy iteration inside a learned model: a value network trained on imagined episodes.

The network values the state that an action is expected to reach. That takes the noise of the step
into account at no cost when acting, and it need not learn the small differences between actions,
which the model supplies. It has two outputs. The careful one, behind the recommended policy, pays
for leaving the data. The curious one, behind exploration, is paid for that, and for doubt.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.models import landmarks
from jaxrl_transfer.models.approximator import Examples
from jaxrl_transfer.models.network import MLP, Network
from jaxrl_transfer.models.regression import taken
from jaxrl_transfer.models.scaling import coordinates
from jaxrl_transfer.models.world import World
from jaxrl_transfer.ops import sampling
from jaxrl_transfer.ops.planning import masked_argmax

CAREFUL, CURIOUS = 0, 1
LANES = 128
STEPS = 16
"""A round imagines this many steps in each lane, then trains on them."""
COVER = 96
"""Landmarks that tell how far a state is from the data."""
X = {"trace": 0.9, "random": 0.15, "restart": 0.3, "scale": 0.3, "gain": 1.5, "soft": 0.15}
LN = True
PASSES = 2


class Lookahead(NamedTuple):
    """An action's value is `reward + carried * network(reached)`, in the planner's units."""

    reached: Array  # [A, d, N]
    reward: Array  # [A, N]
    carried: Array  # [A, N] the discount, times the chance that the episode goes on


class Planner(PyTree):
    """Attributes:
    caution, curiosity: The price and the prize of a step far from the data, in typical rewards.
    """

    spec: Spec
    world: World
    hidden: tuple[int, ...] = static()
    discount: ArrayLike
    caution: ArrayLike
    curiosity: ArrayLike
    learning_rate: ArrayLike
    x: Any

    def init(self, key: Array) -> Any:
        return MLP(self.hidden, 2, layer_norm=LN).init(key, self.world.frame.states.mean[None])

    def action_values(self, params: Any, point: Array, head: int, draw: ArrayLike = 0) -> Array:
        """[A] from one state [d], in no particular units."""
        draws, points = jnp.reshape(draw, 1), point[:, None]
        ahead = self._look(points, self.world.predict(points, draws)[0])
        return self._values(params, ahead)[head, :, 0]

    def improve(self, key: Array, params: Any, starts: Array, rounds: Array) -> Any:
        """The network after this many rounds. Imagined episodes begin at `starts` [d, P]."""
        cover_key, round_key = sampling.split(key)
        standard = self.world.frame.standard(starts)
        cover = landmarks.choose(cover_key, standard, jnp.ones(starts.shape[1], bool), COVER)
        radius = jnp.sqrt(landmarks.squared_distances(cover, standard).min(0).max())
        adam = optax.flatten(optax.scale_by_adam(b2=0.99))

        def novelty(points: Array) -> Array:
            nearest = landmarks.squared_distances(cover, self.world.frame.standard(points)).min(0)
            return jnp.clip(jnp.sqrt(nearest) - radius, 0, 1)

        def one_round(number: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            params, moments, points = carry
            uniform = sampling.uniforms(round_key, (STEPS + 1, len(points) + 4, LANES))(number)
            fresh = starts[:, (uniform[:, 0] * starts.shape[1]).astype(jnp.int32)].swapaxes(0, 1)
            points = jnp.where(
                (number == 0) | (uniform[-1, 1] < self.x["restart"]), fresh[-1], points
            )
            draws = jnp.array([0, 1 + number % self.world.draws])
            points, batches = self._imagine(params, points, fresh, uniform[:, 1:], draws, novelty)
            rate = self.learning_rate * jnp.minimum((number + 1) / 3, 1 - number / rounds)

            def train(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
                params, moments = carry
                batch = jax.tree.map(lambda x: x[index * 7 % STEPS], batches)
                with jax.default_matmul_precision("highest"):
                    gradient = jax.grad(lambda p: self._network(p).fit(batch).error)(params)
                steps, moments = adam.update(gradient, moments)
                return jax.tree.map(lambda p, s: p - rate * s, params, steps), moments

            return *jax.lax.fori_loop(0, PASSES * STEPS, train, (params, moments)), points

        first = params, adam.init(params), jnp.zeros((len(starts), LANES))
        return jax.lax.fori_loop(0, rounds, one_round, first)[0]

    def _imagine(
        self, params: Any, points: Array, fresh: Array, uniform: Array, draws: Array, novelty: Any
    ) -> tuple[Array, Examples]:
        """Where the lanes get to, and [STEPS] batches of Q(lambda) targets on the way.

        Actions are chosen in the mean model, and happen in a posterior draw.
        """
        world, ending_reward = self.world, self.world.ending_reward(draws)[1]
        curious = jnp.arange(LANES) < LANES // 4

        def step(points: Array, inputs: tuple[Array, Array]) -> tuple[Array, Any]:
            fresh, uniform = inputs
            points, allowed = nearest_states(self.spec, points)
            outputs = world.predict(points, draws)
            ahead = self._look(points, outputs[0])
            q = self._values(params, ahead)
            own = jnp.where(curious, q[CURIOUS], q[CAREFUL])
            luck = sampling.uniforms(
                jax.random.wrap_key_data(uniform[1, :2].view(jnp.uint32)), own.shape
            )(0)
            action = masked_argmax(jnp.where(uniform[0] < self.x["random"], luck, own).T, allowed)
            expected, drawn = taken(outputs, action)
            moved = world.outcome(uniform[2:], points, action, drawn, ending_reward)
            doubt = (jnp.abs(drawn - expected) / world.frame.outputs.unit[:, None]).max(0)
            far = novelty(moved.points) * ~moved.ended
            extra = jnp.stack([-self.caution * far, self.curiosity * (far + doubt.clip(max=1))])
            reward = self._reward(moved.reward, moved.ended) + (1 - self.discount) * extra
            best = (q if allowed is None else jnp.where(allowed.T, q, -jnp.inf)).max(1)
            best += self.x["soft"] * (q.mean(1) - best)
            chosen = Lookahead(
                taken(ahead.reached, action), *taken(jnp.stack(ahead[1:], 1), action)
            )
            row = chosen, taken(q.swapaxes(0, 1), action), best, reward, moved.ended
            return jnp.where(moved.ended, fresh, moved.points), row

        points, (chosen, q, best, reward, ended) = jax.lax.scan(step, points, (fresh, uniform))
        carried = self.discount * ~ended[:-1, None]

        def back(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            error = row[0] + self.x["trace"] * row[1] * later
            return error, error

        errors = reward[:-1] + carried * best[1:] - q[:-1]
        errors = jax.lax.scan(back, jnp.zeros(q.shape[1:]), (errors, carried), reverse=True)[1]
        chosen = jax.tree.map(lambda x: x[:-1], chosen)
        # The error in Q is `carried` times the network's, so a sure ending teaches nothing.
        share = chosen.carried[:, None]
        labels = (q[:-1] + errors - chosen.reward[:, None]) / jnp.maximum(share, 1e-3)
        return points, Examples(
            jax.vmap(self._inputs)(chosen.reached), labels / self.x["scale"], share**2 / LANES
        )

    def _look(self, points: Array, outputs: Array) -> Lookahead:
        """From the model's `outputs` [A, K, N]."""
        world, (actions, _, count) = self.world, outputs.shape
        reached = points + outputs[:, :-1]
        action = jnp.repeat(jnp.arange(actions), count)
        ends = world.ending_chance(jnp.tile(points, actions), action, jnp.hstack(reached))
        ends = ends.reshape(actions, count)
        reward = world.plausible(outputs[:, -1] + ends * world.ending_reward())
        return Lookahead(reached, self._reward(reward, ends), self.discount * (1 - ends))

    def _reward(self, reward: Array, ended: Array) -> Array:
        """In units where the mean reward for ever is worth 0, and a typical one about 1.

        An ending gives up the mean reward for ever, so the rewards' offset matters only then.
        """
        frame = self.world.frame
        mean, deviation = frame.outputs.mean[-1], jnp.sqrt(frame.outputs.variance[-1])
        unit = jnp.where(frame.ends, deviation + jnp.abs(mean), frame.outputs.unit[-1])
        centred = (1 - self.discount) * (reward - mean) - ended * self.discount * mean
        return centred / jnp.where(unit > 0, unit, 1)

    def _values(self, params: Any, ahead: Lookahead) -> Array:
        """[2, A, N] for each of the network's outputs."""
        with jax.default_matmul_precision("highest"):
            later = self._network(params).predict(self._inputs(jnp.hstack(ahead.reached)))
        return ahead.reward + ahead.carried * self.x["scale"] * later.reshape(
            2, *ahead.reward.shape
        )

    def _inputs(self, points: Array) -> Array:
        return self.x["gain"] * self.world.frame.standard(points).T

    def _network(self, params: Any) -> Network:
        return Network(MLP(self.hidden, 2, layer_norm=LN), params)


def nearest_states(spec: Spec, points: Array) -> tuple[Array, Array | None]:
    """Imagined states [d, N] moved onto a finite task's own, and the actions [N, A] they allow."""
    if not spec.num_states:
        return points, None
    states = coordinates(spec.features, jnp.arange(spec.num_states))
    centre, size = states.mean(0), jnp.maximum(jnp.ptp(states, 0), 1e-30)
    scaled = (((x - centre) / size).T for x in (states, points.T))
    nearest = landmarks.squared_distances(*scaled).argmin(0)
    return states[nearest].T, None if spec.allowed is None else spec.allowed[nearest]
