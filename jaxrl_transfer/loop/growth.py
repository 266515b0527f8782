"""Storage that grows with the data: when, by how much, and how. Sweeps and agents both use it."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.protocols import Learner

T = TypeVar("T")


def slots_needed(learner: Learner, state: Any, margin: int) -> Array:
    """The capacity with which `margin` more rows are sure to fit; 0 if storage is fixed."""
    used = learner.slots_used(state)
    return jnp.int32(0) if used is None else used + margin


def grown_capacity(capacity: int, needed: int, likely: int = 0) -> int:
    """The slots to have when `needed` are wanted, and no more than `likely` are expected to be.

    Each size compiles, and empty slots cost time, so it grows fourfold while small, then twofold.
    """
    if needed <= capacity:
        return capacity
    step = 1 << max(needed.bit_length() - 3, 0)
    enough = max((needed * 9 // 8 // step + 1) * step, capacity * (4 if capacity < 2**16 else 2))
    return min(enough, likely) if needed <= likely else enough


def start_with_room(start: Callable[[int], tuple[T, Any]], capacity: int) -> tuple[T, int]:
    """A first state that left no source row out, and its capacity.

    Args:
        start: Gives a state of this capacity, and the slots that it needs in each lane.
    """
    while True:
        state, needed = start(capacity)
        if (enough := grown_capacity(capacity, int(np.max(needed)))) == capacity:
            return state, capacity
        capacity = enough


def grown(state: T, template: Any) -> T:
    """`state` padded with empty slots, where `template` is the same state with more capacity."""

    def padded(array: Any, like: Any) -> np.ndarray:
        spare = [(0, n) for n in np.subtract(like.shape, np.shape(array))]
        return np.pad(array, spare) if spare else array

    leaves = map(padded, jax.tree.leaves(state), jax.tree.leaves(template))
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
