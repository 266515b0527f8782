"""The plain values that an `Agent` is given, checked before a learner sees them."""

import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_transfer.core import settings, sizes
from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.space import LARGEST, Column, Space, scalar

Elements = int | Sequence[str | int] | Mapping[str, Any] | Space
"""How many there are, counted from 0; a name for each; or {column: either of those, or float}."""


def checked_space(given: Any, kind: str) -> Space:
    """From what the user gave as `states` or `actions`."""
    if isinstance(given, Space):
        return given
    if isinstance(given, Mapping) and given:
        number = Space((Column("0"),), coding="vector")
        parts = {str(k): number if x is float else checked_space(x, kind) for k, x in given.items()}
        return Space.product(parts)
    if isinstance(scalar(given), str) or not isinstance(scalar(given), Iterable):
        return Space.of(whole(given, f"{kind}s", 1))
    if isinstance(given, Sized):
        count = (given.stop - given.start) // given.step if type(given) is range else len(given)
        sizes.check_product(sizes.MOST_PAIRS, **{f"{kind}s": count})
    names = [checked_name(name, f"Each of the {kind}s") for name in given]
    if len(set(names)) != len(names) or not names:
        raise UserError(f"{kind}s must list at least one name, and none twice.")
    return Space.of(names)


def checked_actions(actions: Any, bounds: Any) -> Space:
    if (actions is None) == (bounds is None):
        raise UserError("Give either actions, or action_bounds for continuous ones.")
    if bounds is None:
        return checked_space(actions, "action")
    try:
        low, high = np.broadcast_arrays(*(np.asarray(x, float) for x in bounds))
    except (TypeError, ValueError):
        raise UserError(f"action_bounds must be (low, high), not {bounds!r}.") from None
    return Space.box(low, high)


def checked_shape(obs_shape: Any) -> tuple[int, ...]:
    shape = settings.checked(obs_shape, tuple[int, ...], "obs_shape", limits={"least": 1})
    sizes.check_product(sizes.MOST_WIDTH, obs_shape=math.prod(shape))
    return shape


def checked_spec(
    horizon: int,
    states: Space,
    actions: Space,
    by_stage: bool = False,
    reward_bounds: tuple[float, float] | None = None,
    features: ArrayLike | None = None,
) -> Spec:
    if not actions.is_finite and actions.bounds is None:
        raise UserError(
            "Each column of the actions must be a count, or a list of names. For continuous "
            "ones, give action_bounds."
        )
    spec = Spec.of(whole(horizon, "horizon", 1, sizes.MOST_STEPS), states, actions)
    spec = spec.replace(by_stage=settings.checked(by_stage, bool, "by_stage"))
    sizes.check_spec(spec)
    if reward_bounds is not None:
        least, greatest = settings.checked(reward_bounds, tuple[float, float], "reward_bounds")
        if least > greatest:
            raise UserError(f"reward_bounds must be (least, greatest), not {reward_bounds}.")
        spec = spec.replace(reward_bounds=jnp.array([least, greatest]))
    if features is not None:
        try:
            table = np.array(features, float)
        except (TypeError, ValueError, OverflowError):
            table = np.zeros(0)
        if table.ndim != 2 or len(table) != spec.num_states or not (abs(table) <= LARGEST).all():
            raise UserError("features must be finite, with one row for each state.")
        spec = spec.replace(features=jnp.asarray(table))
    return spec


def checked_name(name: Any, what: str) -> str | int:
    """A name that a saved agent can hold."""
    name = scalar(name)
    name = int(name) if isinstance(name, float) and name.is_integer() else name
    if isinstance(name, bool) or not isinstance(name, str | int):
        raise UserError(f"{what} must be text or a whole number, not {name!r}.")
    return name


def checked_reward(value: Any) -> float:
    value = value.item() if getattr(value, "size", None) == 1 else value
    return settings.checked(float(value) if isinstance(value, bool) else value, float, "reward")


def checked_flag(value: Any, name: str) -> bool:
    """Text such as "False", or a NaN, would otherwise count as true."""
    value = value.item() if getattr(value, "size", None) == 1 else value
    if not isinstance(value, int | float) or value not in (0, 1):
        raise UserError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def whole(value: Any, name: str, least: int, most: int | None = None) -> int:
    return settings.checked(scalar(value), int, name, limits={"least": least, "most": most})
