"""One plan: the best start that a world can find, improved by PPO, and offered to the floor."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.stages import repeat, stage
from jaxrl_transfer.learners.residual import tuning
from jaxrl_transfer.learners.residual.floor import NEWEST, RULE, Floor
from jaxrl_transfer.learners.residual.policy import PPO, Actor, Trainee
from jaxrl_transfer.learners.residual.reservoir import Rows
from jaxrl_transfer.learners.residual.worlds import World, play

LANES, STEPS = 32, 64
SCORING_LANES = 8
"""Where Python steps them. Elsewhere, a score has as many as a round."""


def plan(
    key: Array, world: World, ppo: PPO, floor: Floor, untrained: Actor, critic: Actor, rounds: Any
) -> tuple[Floor, Actor]:
    """The floor with a new plan, and the critic."""
    # A policy that is sure of the wrong actions is a worse start than one that does nothing, or
    # that chooses discrete actions by chance.
    starts = _starts(floor, untrained)

    def score_start(index: Any, scores: Array) -> Array:
        noise = 1.0 * (index == 0) * bool(world.spec.num_actions)
        return scores.at[index].set(_score(key, world, _pick(starts, index), noise))

    def one_round(number: Any, carry: tuple[Trainee, Any]) -> tuple[Trainee, Any]:
        trainee, lanes = carry
        round_key = _round_key(key, number)
        lanes, steps, cut = play(round_key, world, trainee.actor, lanes, STEPS, 1.0)
        epochs = 10 if world.on_host else 5  # steps from Python are too dear to use less
        return _improve(ppo, round_key, trainee, steps, cut, epochs, number / rounds), lanes

    scores = repeat("Trying the policies so far", 3, score_start, jnp.zeros(3))
    first = _trainee(floor, starts, scores, critic), world.open(key, LANES)
    actor, critic, _ = repeat("Planning", rounds, one_round, first)[0]
    return _with_plan(floor, actor, scores[1], _score(key, world, actor, 0.0)), critic


def _score(key: Array, world: World, actor: Actor, noise: Any) -> Array:
    world = world.for_scoring()
    lanes = world.open(key, SCORING_LANES if world.on_host else LANES)
    return _mean_return(*play(key, world, actor, lanes, world.spec.horizon, noise)[1:])


_improve, _with_plan = stage()(PPO.improve), stage()(Floor.with_plan)
_round_key = stage()(jax.random.fold_in)


@stage()
def _mean_return(steps: Rows, cut: Array) -> Array:
    """Of each lane's first episode."""
    over = steps.terminated | cut
    return (steps.reward * (jnp.cumsum(over, 0) == over)).sum(0).mean()


@stage()
def _starts(floor: Floor, untrained: Actor) -> Actor:
    return stack([untrained, floor[RULE].actor, floor[NEWEST].actor])


@stage()
def _pick(actors: Actor, index: Any) -> Actor:
    return jax.tree.map(lambda x: x[index], actors)


@stage()
def _trainee(floor: Floor, starts: Actor, scores: Array, critic: Actor) -> Trainee:
    exists = jnp.array([True, floor[RULE].exists, floor[NEWEST].exists])
    actor = _pick(starts, jnp.where(exists, scores, -jnp.inf).argmax())
    # The last plan ended sure of itself, in a world that has changed since.
    network, log_noise = actor.params
    actor = actor.replace(params=(network, log_noise.clip(jnp.log(tuning.LEAST_NOISE))))
    return Trainee.of(actor.rescaled(critic.scaling), critic)
