"""Random draws that are cheap enough to make at every step, and for every edge in every episode.

Each draw is a keyed hash of its index, since on a CPU Threefry would cost more than all the rest.
Lengthening an array's last axis leaves its earlier draws as they were.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.ops.device.lanes import by_device

LAST_PROPOSAL = 5
"""The number of the uniform draws behind a gamma draw's third proposal."""

_GOLDEN = np.uint32(0x9E3779B9)


def split(key: Array, count: int = 2) -> list[Array]:
    """As `jax.random.split`, each use of which adds about a second to a compile on a CPU."""
    data = jax.random.key_data(key)
    tweaks = _GOLDEN * jnp.arange(1, count * data.size + 1, dtype=jnp.uint32).reshape(count, -1)
    return list(jax.random.wrap_key_data(_mix(_mix(data + tweaks) + data[::-1])))


def bits(key: Array, shape: tuple[int, ...], number: ArrayLike = 0) -> Array:
    """Random uint32s, which are independent for each whole `number`."""
    index = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape[::-1]).T
    first, second = jax.random.key_data(key)[-2:]
    return _mix(_mix(index + _mix(first)) ^ _mix(second + _GOLDEN * (jnp.uint32(number) + 1)))


def uniforms(key: Array, shape: tuple[int, ...]) -> Callable[[ArrayLike], Array]:
    """A function that gives, for each whole number, independent draws strictly inside (0, 1)."""
    return lambda number: ((bits(key, shape, number) >> 9).astype(float) + 0.5) / 2**23


def normal(uniform: Array) -> Array:
    """Standard normal draws from uniform ones."""
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform - 1)


def gamma(key: Array, concentration: Array) -> Array:
    """Gamma draws by Marsaglia and Tsang's rejection method. A concentration of 0 gives 0.

    It makes three proposals at most, since a loop of unknown length would stall a GPU. At worst 1
    draw in 8,000 rejects them all, and gets a value near the mean.
    """
    uniform = uniforms(key, concentration.shape)
    # The method needs a concentration of 1 or more, and Gamma(a) is Gamma(a + 1) U^(1 / a).
    small = concentration < 1
    d = concentration + small - 1 / 3

    def propose(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        number, draw = carry
        step = normal(uniform(number)) * jax.lax.rsqrt(9 * d)
        # A step below -1 fails through its NaN. A test of its own stops XLA from vectorising.
        accepted = jnp.log(uniform(number + 1)) < 3 * d * _log1p_tail(step)
        return number + 2, jnp.where((draw < 0) & accepted, d * (1 + step) ** 3, draw)

    first = jnp.uint32(1), jnp.where(concentration > 0, -1, jnp.abs(concentration))
    _, draw = by_device(
        cpu=lambda: jax.lax.while_loop(
            lambda carry: (carry[0] <= LAST_PROPOSAL) & (carry[1] < 0).any(), propose, first
        ),
        accelerator=lambda: propose(propose(propose(first))),
    )
    draw = jnp.where(draw < 0, d, draw)
    return draw * jnp.where(small, jnp.exp(jnp.log(uniform(0)) / concentration), 1)


def _log1p_tail(x: Array) -> Array:
    """log(1 + x) less its first three Taylor terms, which near 0 would cancel to noise."""
    series = x**4 * (-1 / 4 + x * (1 / 5 - x * (1 / 6 - x / 7)))
    return jnp.where(jnp.abs(x) < 0.1, series, jnp.log(1 + x) - x * (1 - x * (1 / 2 - x / 3)))


def _mix(word: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which every input bit flips half the output."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
