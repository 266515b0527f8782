"""Gradient descent on stored rows, which all of the learner's networks share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_transfer.learners.residual import tuning
from jaxrl_transfer.learners.residual.reservoir import spread_evenly
from jaxrl_transfer.ops.device import sampling

Loss = Callable[[Any, Any], Array]
"""From parameters and a batch of rows."""

ADAM = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(eps=1e-6)))


def descend(
    key: Array,
    loss: Loss,
    start: tuple[Any, Any],
    rows: Any,
    pool: Array,
    steps: Any,
    rate: Callable[[Array], Any],
    batch: int,
) -> tuple[Any, Any]:
    """Parameters and Adam's moments, after steps on batches of the `rows` that `pool` lists."""

    def step(number: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        params, moments = carry
        picks = pool[sampling.bits(key, (batch,), number) % len(pool)]
        slopes = jax.grad(loss)(params, jax.tree.map(lambda x: x[picks], rows))
        changes, moments = ADAM.update(slopes, moments)
        return jax.tree.map(lambda x, by: x - rate(number) * by, params, changes), moments

    return jax.lax.fori_loop(0, steps, step, start)


def fitted(key: Array, loss: Loss, params: Any, rows: Any, weight: Array, steps: Any) -> Any:
    """`params` fitted to `rows` [N], which are drawn by `weight`. With no weight, they stay."""

    def rate(number: Array) -> Array:
        return tuning.MODEL_RATE * jnp.minimum((number + 1) / 20, 1 - number / steps)

    pool, start = spread_evenly(weight, 4 * len(weight)), (params, ADAM.init(params))
    return descend(key, loss, start, rows, pool, steps * weight.any(), rate, tuning.BATCH)[0]
