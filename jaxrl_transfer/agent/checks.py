"""The plain values that an `Agent` is given, checked before a learner sees them."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_transfer.core import settings, sizes
from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError


def checked_spec(
    horizon: int,
    actions: int,
    states: int | None,
    obs_shape: Sequence[int] | None,
    by_stage: bool = False,
    reward_bounds: tuple[float, float] | None = None,
    features: ArrayLike | None = None,
) -> Spec:
    spec = Spec(
        whole(horizon, "horizon", 1, sizes.MOST_STEPS),
        actions,
        states,
        settings.checked(obs_shape or (), tuple[int, ...], "obs_shape", limits={"least": 1}),
        settings.checked(by_stage, bool, "by_stage"),
    )
    sizes.check_spec(spec)
    if reward_bounds is not None:
        least, greatest = settings.checked(reward_bounds, tuple[float, float], "reward_bounds")
        if least > greatest:
            raise UserError(f"reward_bounds must be (least, greatest), not {reward_bounds}.")
        spec = spec.replace(reward_bounds=jnp.array([least, greatest]))
    if features is not None:
        table = finite_array(features)
        if table is None or table.ndim != 2 or len(table) != spec.num_states:
            raise UserError("features must be finite, with one row for each state.")
        spec = spec.replace(features=jnp.asarray(table))
    return spec


def checked_vector(state: Any, shape: tuple[int, ...]) -> np.ndarray:
    obs = finite_array(state)
    if obs is None or obs.shape != shape:
        raise UserError(f"A state must be finite numbers of shape {shape}, not {state!r}.")
    return obs


def checked_reward(value: Any) -> float:
    value = value.item() if getattr(value, "size", None) == 1 else value
    return settings.checked(float(value) if isinstance(value, bool) else value, float, "reward")


def whole(value: Any, name: str, least: int, most: int | None = None) -> int:
    return settings.checked(scalar(value), int, name, limits={"least": least, "most": most})


def scalar(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's own; anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def finite_array(values: Any) -> np.ndarray | None:
    """A copy, since an environment may write over its array; None unless float32 holds it."""
    try:
        array = np.array(values, float)
    except (TypeError, ValueError, OverflowError):
        return None
    return array if (np.abs(array) <= np.finfo(np.float32).max).all() else None
