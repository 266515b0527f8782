"""Episodes imagined in `residual`'s model of the target: the compiled program for vector states."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.runtime import program
from jaxrl_transfer.learners.residual.landmarks import squared_distances
from jaxrl_transfer.learners.residual.learner import Residual, ResidualState
from jaxrl_transfer.ops.device import sampling

MOST_TRACED_STEPS = 32


class Anchors(NamedTuple):
    """A policy that acts as the nearest of some listed states does.

    Attributes:
        points: [d, P] in the task's own units.
        step: [P] at which each holds; -1 for all.
        chances: [P, A] of each action.
    """

    points: Any
    step: Any
    chances: Any

    @classmethod
    def of(
        cls, points: np.ndarray, step: np.ndarray | None, chances: np.ndarray, size: int
    ) -> "Anchors":
        """From `points` [P, d], repeated up to `size`, so that several policies share a program."""
        rows = np.arange(size) % len(points)
        steps = np.full(size, -1) if step is None else step[rows]
        return cls(
            points[rows].T.astype(np.float32),
            steps.astype(np.int32),
            chances[rows].astype(np.float32),
        )


class Trace(NamedTuple):
    """Some of the imagined steps, [T, ...]."""

    points: Any  # [T, d, L]
    action: Any  # [T, L]
    weight: Any  # [T, L] the discount so far, or 0 after the episode has ended


def imagine(
    learner: Residual,
    model: ResidualState,
    planned: ResidualState,
    anchors: Anchors,
    use_plan: Array,
    starts: Array,
    discount: Array,
    steps: int,
) -> tuple[Array, Trace]:
    """[D, L] returns in each posterior draw of one state's model, and the steps in the first.

    Args:
        planned: The state whose recommendation is followed, with `use_plan`. Else `anchors` are.
        starts: [D, d, L]
    """
    world = model.world
    listed = world.frame.standard(anchors.points)

    def by_plan(key: Array, points: Array, h: Array) -> Array:
        return jax.vmap(learner.recommend(planned), (1, None))(points, h).astype(jnp.int32)

    def by_anchors(key: Array, points: Array, h: Array) -> Array:
        apart = squared_distances(listed, world.frame.standard(points))
        late = jnp.where(anchors.step < 0, 0, jnp.abs(anchors.step - h))
        nearest = jnp.where((late == late.min())[:, None], apart, jnp.inf).argmin(0)
        passed = anchors.chances[nearest].cumsum(1)
        uniform = sampling.uniforms(key, (len(nearest), 1))(0) * passed[:, -1:]
        return (passed < uniform).sum(1, dtype=jnp.int32)

    def play(draw: tuple[Array, Array]) -> tuple[Array, Trace]:
        def step(carry: Any, h: Array) -> tuple[Any, Trace]:
            points, weight, total, _ = carry
            keys = sampling.split(jax.random.fold_in(jax.random.key(draw[0]), h))
            action = jax.lax.cond(use_plan, by_plan, by_anchors, keys[0], points, h)
            moved = world.step(keys[1], points, action, draw[0])
            going = weight * discount * ~moved.ended
            after = jnp.where(going > 0, moved.points, points)
            carry = after, going, total + weight * moved.reward, moved.reward
            return carry, Trace(points, action, weight)

        ones = jnp.ones(starts.shape[2])
        first = draw[1], ones, 0 * ones, 0 * ones
        (_, weight, total, last), trace = jax.lax.scan(step, first, jnp.arange(steps))
        # With a discount, the little that lies beyond is taken to go on as the last step did.
        beyond = jnp.where(discount < 1, weight * last / jnp.maximum(1 - discount, 1e-6), 0)
        return total + beyond, jax.tree.map(lambda x: x[:: -(-steps // MOST_TRACED_STEPS)], trace)

    returns, traces = jax.lax.map(play, (1 + jnp.arange(len(starts)), starts))
    return returns, jax.tree.map(lambda x: x[0], traces)


@program
def recommended(learner: Residual, state: ResidualState, points: Array) -> Array:
    """[N] actions in the states [N, d]."""
    return jax.vmap(learner.recommend(state), (0, None))(points, jnp.int32(0))
