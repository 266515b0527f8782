"""Flax modules as approximators, and the default one."""

import functools
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxrl_transfer.core.pytree import static
from jaxrl_transfer.models.approximator import Approximator, Examples
from jaxrl_transfer.ops.device import sampling


class Network(Approximator):
    """A module from inputs [N, d] to outputs [N, K], with its parameters.

    No closed form fits it, so `fit` measures the weighted squared `error`, and an optimiser follows
    the gradient of that.
    """

    module: nn.Module = static()
    params: Any
    error: Any = None
    outputs: Any = None

    def run_on(self, batch: Any) -> Self:
        """After one pass over a batch, a slice of it serves as inputs at no further cost."""
        return self.replace(outputs=self.predict(batch))

    def fit(self, examples: Examples) -> Self:
        misses = examples.labels - self.predict(examples.inputs)
        return self.replace(error=(examples.weight * misses**2).sum())

    def predict(self, inputs: Any) -> Array:
        if isinstance(inputs, slice):
            return self.outputs[:, inputs]
        return jnp.asarray(self.module.apply(self.params, inputs)).T


class MLP(nn.Module):
    """A network whose outputs start at zero.

    Inside, the batch is on the last axis. The narrow first and last layers then vectorise on a CPU,
    which nearly halves the time of an update against `nn.Dense`.

    Attributes:
        offset_speed: Multiplies the last bias. Adam's steps ignore scale, so that bias moves the
            outputs this much faster.
        skip: Whether the outputs also have a part that is linear in the inputs.
    """

    hidden: tuple[int, ...]
    outputs: int
    offset_speed: ArrayLike = 1.0
    activation: Callable[[Array], Array] = nn.relu
    skip: bool = False
    precision: str | None = None

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        x, weights = inputs.T, nn.initializers.lecun_normal(in_axis=1, out_axis=0)
        # Spread by a product, a bias has a product for its slope. A CPU adds a sum one by one.
        ones = jnp.ones((1, len(inputs)))
        dot = functools.partial(jnp.matmul, precision=self.precision)
        for index, width in enumerate(self.hidden):
            # Biases start apart, or every unit's kink would pass through the mean state.
            bias = self.param(f"bias_{index}", nn.initializers.normal(0.5), (width, 1))
            kernel = self.param(f"kernel_{index}", weights, (width, len(x)))
            if len(x) < width:  # a row of ones is then less to write than a sum
                x = dot(jnp.hstack([kernel, bias]), jnp.vstack([x, ones]))
            else:
                x = dot(kernel, x) + dot(bias, ones)
            x = self.activation(x)
        x = jnp.vstack([x, inputs.T]) if self.skip else x
        kernel = self.param("kernel_out", nn.initializers.zeros, (self.outputs, len(x)))
        offset = self.param("bias_out", nn.initializers.zeros, (self.outputs, 1))
        return (dot(kernel, x) + dot(self.offset_speed * offset, ones)).T

    @nn.nowrap
    def quick_init(self, key: Array, inputs: Array) -> Any:
        """Parameters like `init`'s, whose random draws take seconds each to compile on a CPU."""
        params = jax.eval_shape(self.init, key, inputs)["params"]
        for number, (name, like) in enumerate(params.items()):
            size = 0 if "out" in name else 0.5 if "bias" in name else like.shape[1] ** -0.5
            params[name] = size * sampling.normal(sampling.uniforms(key, like.shape)(number))
        return {"params": params}
