"""Policy iteration inside a learned model: a value network trained on imagined episodes.

The network values the state that an action is expected to reach. That takes the noise of the step
into account at no cost when acting, and it need not learn the small differences between actions,
which the model supplies. It has two outputs. The careful one, behind the recommended policy, pays
for leaving the data. The curious one, behind exploration, is paid for that, and for doubt.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.learners.residual import landmarks
from jaxrl_transfer.learners.residual.regression import taken
from jaxrl_transfer.learners.residual.world import Step, World
from jaxrl_transfer.models.approximator import Examples
from jaxrl_transfer.models.network import MLP
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.planning import masked_argmax
from jaxrl_transfer.ops.scaling import coordinates

CAREFUL, CURIOUS = 0, 1
LANES = 128
STEPS = 16
"""A round imagines this many steps in each lane, then trains twice on each."""
TRACE = 0.9
"""The lambda of the returns."""
RESTART = 0.3
"""The chance that a lane starts a round from a stored state, and not where it got to."""
STRAY = 0.1
"""The chance of a random action."""
SHAKE = 0.7
"""Noise on an action's effect, as a share of it. With none, all safe states are worth the same and
the policy drifts among them. Random actions would do that too, but they weaken the motor."""
UNTRIED = 0.5
"""How much better than the sources say a place may be, in typical rewards, if it is untried."""
HEARSAY = 0.3
"""How novel a place is that only a source has seen, beside 1 for one that no data has."""
INPUT_SCALE, OUTPUT_SCALE, LARGE_ERROR = 2.0, 0.1, 0.3
"""For the network. Past `LARGE_ERROR` its loss is linear, so cliffs do not drown gentle slopes."""


class Lookahead(NamedTuple):
    """An action's value is `reward + carried * network(reached)`, in the planner's units."""

    reached: Array  # [A, d, N]
    reward: Array  # [A, N]
    carried: Array  # [A, N] the discount, times the chance that the episode goes on


class Luck(NamedTuple):
    """The random part of a round's steps, each [STEPS + 1, ..., LANES]."""

    start: Array  # [d] where a lane goes if its episode ends
    restarts: Array  # whether it goes there anyway; read once a round
    strays: Array  # whether `scores` choose the action
    scores: Array  # [A]
    ending: Array
    shake: Array
    noise: Array  # [d]

    @classmethod
    def draw(cls, key: Array, number: Array, starts: Array, actions: int) -> "Luck":
        uniform = sampling.uniforms(key, (5 + actions + len(starts), STEPS + 1, LANES))(number)
        (pick, restart, stray, ending, shake), rest = uniform[:5], uniform[5:].swapaxes(0, 1)
        return cls(
            starts[:, (pick * starts.shape[1]).astype(jnp.int32)].swapaxes(0, 1),
            restart < RESTART,
            stray < STRAY,
            rest[:, :actions],
            ending,
            SHAKE * sampling.normal(shake),
            sampling.normal(rest[:, actions:]),
        )


class Imagined(NamedTuple):
    """One step of every lane."""

    chosen: Lookahead  # of the action taken
    q: Array  # [2, LANES] that action's value
    best: Array  # [2, LANES] the best allowed action's
    outcome: Step
    doubt: Array  # [K, LANES] how far the posterior draw was from the mean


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

    def init(self, key: Array) -> Any:
        return self._network.init(key, self.world.frame.states.mean[None])

    def action_values(self, params: Any, point: Array, head: int, draw: ArrayLike = 0) -> Array:
        """[A] from one state [d], in no particular units."""
        draws, points = jnp.reshape(draw, 1), point[:, None]
        ahead = self._look(points, self.world.predict(points, draws)[0])
        return self._values(params, ahead)[head, :, 0]

    def improve(self, key: Array, params: Any, starts: Array, tried: Array, rounds: Array) -> Any:
        """The network after this many rounds.

        Args:
            starts: [d, P] stored states, where imagined episodes begin.
            tried: [P] which of them are the target's own.
        """
        cover_key, round_key = sampling.split(key)
        covers = jax.vmap(landmarks.Cover.of, (None, None, 0))(
            cover_key, self.world.frame.standard(starts), jnp.stack([jnp.ones_like(tried), tried])
        )

        def rate(update: Any) -> Any:
            number = update // (2 * STEPS)
            return self.learning_rate * jnp.minimum((number + 1) / 3, 1 - number / rounds)

        adam = optax.flatten(optax.adam(rate, b2=0.99))

        def one_round(number: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            params, moments, points = carry
            luck = Luck.draw(round_key, number, starts, self.world.actions)
            points = jnp.where((number == 0) | luck.restarts[-1], luck.start[-1], points)
            draws = jnp.array([0, 1 + number % self.world.draws])
            step = functools.partial(self._imagine, params, draws)
            points, steps = jax.lax.scan(step, points, luck)
            batches = self._examples(steps, covers)

            def train(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
                params, moments = carry
                batch = jax.tree.map(lambda x: x[index * 7 % STEPS], batches)  # out of order
                changes, moments = adam.update(jax.grad(self._loss)(params, batch), moments)
                return optax.apply_updates(params, changes), moments

            return *jax.lax.fori_loop(0, 2 * STEPS, train, (params, moments)), points

        first = params, adam.init(params), jnp.zeros((len(starts), LANES))
        return jax.lax.fori_loop(0, rounds, one_round, first)[0]

    def _imagine(
        self, params: Any, draws: Array, points: Array, luck: Luck
    ) -> tuple[Array, Imagined]:
        """One step of every lane, chosen in the mean model and taken in a posterior draw."""
        world = self.world
        points, allowed = _nearest_states(self.spec, points)
        outputs = world.predict(points, draws)
        ahead = self._look(points, outputs[0])
        q = self._values(params, ahead)
        own = jnp.where(jnp.arange(LANES) < LANES // 4, q[CURIOUS], q[CAREFUL])
        action = masked_argmax(jnp.where(luck.strays, luck.scores, own).T, allowed)
        expected, drawn = taken(outputs, action)
        shaken = drawn.at[:-1].add(luck.shake * (expected - outputs[0].mean(0))[:-1])
        ending_reward = world.ending_reward(draws)[1]
        outcome = world.outcome(luck.noise, luck.ending, points, action, shaken, ending_reward)
        imagined = Imagined(
            Lookahead(taken(ahead.reached, action), *taken(jnp.stack(ahead[1:], 1), action)),
            taken(q.swapaxes(0, 1), action),
            (q if allowed is None else jnp.where(allowed.T, q, -jnp.inf)).max(1),
            outcome,
            drawn - expected,
        )
        return jnp.where(outcome.ended, luck.start, outcome.points), imagined

    def _examples(self, steps: Imagined, covers: landmarks.Cover) -> Examples:
        """[STEPS] batches of Q(lambda) targets, from one more step than that."""
        outcome, frame = steps.outcome, self.world.frame
        reached = frame.standard(jnp.hstack(outcome.points))
        novelty = jax.vmap(lambda cover: cover.novelty(reached))(covers)
        unknown, untried = novelty.reshape(2, -1, LANES) * ~outcome.ended
        doubt = jnp.minimum((jnp.abs(steps.doubt) / frame.outputs.unit[:, None]).max(1), 1)
        # Hope stops at the best reward known, or the policy would sit in any untried spot.
        # A cost that the target has never confirmed must not bar the way for ever.
        hope = self._reward_unit * (doubt + UNTRIED * untried)
        hope += untried * (frame.greatest[-1] - outcome.reward)
        hoped = frame.plausible(outcome.reward + self.curiosity * hope)
        reward, novel = jnp.stack([outcome.reward, hoped], 1), unknown + HEARSAY * untried
        extra = jnp.stack([-novel * self.caution, novel * self.curiosity], 1)
        reward = self._reward(reward, outcome.ended[:, None]) + (1 - self.discount) * extra
        carried = self.discount * ~outcome.ended[:-1, None]

        def back(later: Array, row: Any) -> tuple[Array, Array]:
            error = row[0] + TRACE * row[1] * later
            return error, error

        q, chosen = jax.tree.map(lambda x: x[:-1], (steps.q, steps.chosen))
        errors = reward[:-1] + carried * steps.best[1:] - q
        errors = jax.lax.scan(back, jnp.zeros(q.shape[1:]), (errors, carried), reverse=True)[1]
        # The error in Q is `carried` times the network's, so a sure ending teaches nothing.
        share = chosen.carried[:, None]
        labels = (q + errors - chosen.reward[:, None]) / jnp.maximum(share, 1e-3)
        return Examples(chosen.reached, labels, share**2 / LANES)

    def _loss(self, params: Any, batch: Examples) -> Array:
        errors = (self._later(params, batch.inputs) - batch.labels) / OUTPUT_SCALE
        return (batch.weight * optax.huber_loss(errors, delta=LARGE_ERROR)).sum()

    def _look(self, points: Array, outputs: Array) -> Lookahead:
        """From the model's `outputs` [A, K, N]."""
        world, (actions, _, count) = self.world, outputs.shape
        reached = world.frame.inside(points + outputs[:, :-1])
        action = jnp.repeat(jnp.arange(actions), count)
        ends = world.ending_chance(jnp.tile(points, actions), action, jnp.hstack(reached))
        ends = ends.reshape(actions, count)
        reward = world.frame.plausible(outputs[:, -1] + ends * world.ending_reward())
        return Lookahead(reached, self._reward(reward, ends), (1 - ends) * self.discount)

    def _reward(self, reward: Array, ended: Array) -> Array:
        """In units where the mean reward for ever is worth 0, and a typical one about 1.

        An ending gives up the mean reward for ever, so the rewards' offset matters only then.
        """
        mean = self.world.frame.outputs.mean[-1]
        centred = (1 - self.discount) * (reward - mean) - ended * self.discount * mean
        return centred / self._reward_unit

    @property
    def _reward_unit(self) -> Array:
        frame = self.world.frame
        size = jnp.sqrt(frame.outputs.variance[-1]) + jnp.abs(frame.outputs.mean[-1])
        return jnp.where(frame.ends & (size > 0), size, frame.outputs.unit[-1])

    def _values(self, params: Any, ahead: Lookahead) -> Array:
        """[2, A, N] for each of the network's outputs."""
        later = self._later(params, jnp.hstack(ahead.reached))
        return ahead.reward + ahead.carried * later.reshape(2, *ahead.reward.shape)

    def _later(self, params: Any, reached: Array) -> Array:
        """[2, N] the network's values."""
        inputs = INPUT_SCALE * self.world.frame.standard(reached).T
        with jax.default_matmul_precision("highest"):  # actions differ by less than TF32 resolves
            return OUTPUT_SCALE * jnp.asarray(self._network.apply(params, inputs)).T

    @property
    def _network(self) -> MLP:
        return MLP(self.hidden, 2, offset_speed=10.0, layer_norm=True)


def _nearest_states(spec: Spec, points: Array) -> tuple[Array, Array | None]:
    """Imagined states [d, N] moved onto a finite task's own, and the actions [N, A] they allow."""
    if not spec.num_states:
        return points, None
    states = coordinates(spec.features, jnp.arange(spec.num_states))
    centre, size = states.mean(0), jnp.ptp(states, 0)
    scaled = (((x - centre) / jnp.where(size > 0, size, jnp.inf)).T for x in (states, points.T))
    nearest = landmarks.squared_distances(*scaled).argmin(0)
    return states[nearest].T, None if spec.allowed is None else spec.allowed[nearest]
