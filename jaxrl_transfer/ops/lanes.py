"""What needs care when many runs share one `vmap`: branching, and LAPACK."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def any_lane(flag: Array) -> Array:
    """Whether `flag` holds in any lane of the enclosing `vmap`s; `flag` itself outside one."""
    return flag


@any_lane.def_vmap
def _any_lane_rule(size: int, batched: Any, flag: Array) -> tuple[Array, bool]:
    return any_lane(flag.any(axis=0)), False


def when(flag: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `flag` holds, else `otherwise`.

    Under `vmap`, `lax.cond` always runs both sides. This skips `compute` if no lane needs it.
    """

    def selected() -> T:
        return jax.tree.map(lambda new, old: jnp.where(flag, new, old), compute(), otherwise)

    return jax.lax.cond(any_lane(flag), selected, lambda: otherwise)


def unbatched_on_cpu(factorise: Callable[[Array], T], matrix: Array) -> T:
    """`factorise(matrix)`, which a CPU runs one lane at a time under any `vmap`.

    jaxlib 0.10 shares a batch of LAPACK calls among its threads and blocks one to wait for them.
    When every thread does so at once, as in a sweep, the process hangs.
    """
    one_at_a_time = jax.custom_batching.sequential_vmap(lambda matrix: factorise(matrix))
    return jax.lax.platform_dependent(matrix, cpu=one_at_a_time, default=factorise)
