"""A gamma sampler that works on whole arrays. `jax.random.gamma` loops over their entries."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_GOLDEN = np.uint32(0x9E3779B9)


def gamma(key: Array, concentration: Array) -> Array:
    """Gamma draws of unit scale by Marsaglia and Tsang's rejection method. Concentration 0 gives 0.

    Lengthening the last axis leaves the earlier draws as they were.
    """
    shape = concentration.shape
    index = jnp.arange(concentration.size, dtype=jnp.uint32).reshape(shape[::-1]).T
    first, second = jax.random.bits(key, (2,), jnp.uint32)

    def uniform(number: Array | int) -> Array:
        # A keyed hash of each entry's index: on a CPU, Threefry would cost more than all the rest.
        bits = _mix(_mix(index + first) ^ _mix(second + _GOLDEN * jnp.uint32(number)))
        return ((bits >> 9).astype(jnp.int32).astype(concentration.dtype) + 0.5) / 2**23

    # The method needs a concentration of 1 or more, and Gamma(a) is Gamma(a + 1) U^(1 / a).
    small = concentration < 1
    d = concentration + small - 1 / 3
    c = jax.lax.rsqrt(9 * d)

    def propose(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        number, draw = carry
        step = c * np.sqrt(2).item() * jax.lax.erf_inv(2 * uniform(number) - 1)
        accepted = (step > -1) & (jnp.log(uniform(number + 1)) < 3 * d * _log1p_tail(step))
        return number + 2, jnp.where((draw < 0) & accepted, d * (1 + step) ** 3, draw)

    wanted = (concentration > 0) & jnp.isfinite(concentration)
    pending = jnp.uint32(1), jnp.where(wanted, -1, concentration)
    _, draw = jax.lax.while_loop(lambda carry: (carry[1] < 0).any(), propose, pending)
    return draw * jnp.where(small, jnp.exp(jnp.log(uniform(0)) / concentration), 1)


def _log1p_tail(x: Array) -> Array:
    """log(1 + x) less its first three Taylor terms, which near 0 would cancel to noise."""
    series = x**4 * (-1 / 4 + x * (1 / 5 - x * (1 / 6 - x / 7)))
    return jnp.where(jnp.abs(x) < 0.1, series, jnp.log(1 + x) - x * (1 - x * (1 / 2 - x / 3)))


def _mix(bits: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which every input bit flips half the output."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16
