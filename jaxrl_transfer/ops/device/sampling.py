"""Random draws that are cheap enough to make at every step, and for every edge in every episode.

Each draw is a keyed hash of its index, since on a CPU Threefry would cost more than all the rest.
Lengthening an array's last axis leaves its earlier draws as they were.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.ops.device.lanes import stored

RAISED = 3
"""What `gamma` adds to a concentration for its proposals."""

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

    It makes two proposals, since a loop of unknown length would stall a GPU. At worst 1 draw in
    8,000 rejects both, and gets a value near the mean.
    """
    uniform, concentration = uniforms(key, concentration.shape), stored(concentration)
    # Gamma(a) is Gamma(a + 1) U^(1 / a), and a greater concentration is rejected less often.
    lowering = sum(jnp.log(uniform(n)) / (concentration + n) for n in range(RAISED))
    d, ratio = concentration + (RAISED - 1 / 3), jnp.ones(())
    # Box and Muller's two normal draws cost less than one `normal`.
    radius = jnp.sqrt(-2 / 9 * jnp.log(uniform(RAISED)) / d)
    angle = uniform(RAISED + 1)
    for n, wave in enumerate(
        [_cosine(angle), _cosine(jnp.where(angle < 0.75, angle + 0.25, angle - 0.75))]
    ):
        step = radius * wave
        # A step below -1 fails through its NaN. A test of its own stops XLA from vectorising.
        accepted = jnp.log(uniform(RAISED + 2 + n)) < 3 * d * _log1p_tail(step)
        ratio = jnp.where(accepted, 1 + step, ratio)
    return stored(d * ratio**3 * jnp.exp(lowering))


def _cosine(turns: Array) -> Array:
    """Of a share of a turn, within 4e-6. XLA's own is not vectorised on a CPU."""
    x = 2 * math.pi * (jnp.abs(turns - 0.5) - 0.25)
    return x * (1 - x**2 / 6 * (1 - x**2 / 20 * (1 - x**2 / 42 * (1 - x**2 / 72))))


def _log1p_tail(x: Array) -> Array:
    """log(1 + x) less its first three Taylor terms, which near 0 would cancel to noise."""
    series = x**4 * (-1 / 4 + x * (1 / 5 - x * (1 / 6 - x / 7)))
    return jnp.where(jnp.abs(x) < 0.1, series, jnp.log(1 + x) - x * (1 - x * (1 / 2 - x / 3)))


def _mix(word: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which every input bit flips half the output."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
