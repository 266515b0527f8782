"""Gymnasium's spaces and masks, in an agent's terms."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_transfer.core import sizes
from jaxrl_transfer.core.errors import UserError, missing_extra
from jaxrl_transfer.core.space import Column, Space

try:
    from gymnasium import spaces
except ImportError:
    raise missing_extra("gymnasium") from None

MOST_STATES = 1_000_000
"""A product of discrete parts with more states than this is given to the learner as a vector."""


def state_space(space: Any) -> Space:
    """Where it is not finite, an observation's code is what `gymnasium.spaces.flatten` gives."""
    found = _converted(space, bits_are_numbers=False)
    if found and found.is_finite and (found.form is None or found.size <= MOST_STATES):
        return found
    if found := _converted(space, bits_are_numbers=True):
        return found.replace(coding="vector")
    if not space.is_np_flattenable:
        raise UserError(f"Observations from {space} cannot be made into a vector.")
    return Space.vector([int(spaces.flatdim(space))])


def action_space(space: Any, levels: int | None, count: int | None = None) -> Space:
    """Args:
    levels: Of each coordinate, to put continuous actions on a grid.
    count: How many actions there are, if any, which gives `levels` where that is None.
    """
    if isinstance(space, spaces.Box):
        dtype = np.dtype(space.dtype)
        if levels is None and not count and dtype.kind == "f":
            return Space.box(space.low, space.high, dtype.name)
        if levels is None and count:
            levels = max(2, round(count ** (1 / space.low.size)))
        return Space.grid(space.low, space.high, levels, dtype.name)
    found = _converted(space, bits_are_numbers=False)
    if not found or not found.is_finite:
        raise UserError(f"Learners need discrete actions, or a Box, not {space}.")
    if levels is not None:
        raise UserError(f"action_levels is for continuous actions, and these are {space}.")
    return found


def offered(info: Mapping[str, Any], actions: Space) -> np.ndarray | None:
    """The codes of the actions that a step's `info` allows next; None if it does not say."""
    if info.get("admissible_actions") is not None:  # ICU-Sepsis
        return np.array([actions.encode(x, "action") for x in info["admissible_actions"]], int)
    if (mask := info.get("action_mask")) is None:
        return None
    several = actions.form is not None and not actions.columns[0].is_grid
    try:
        parts = _mask_parts(mask, actions.form if several else None)
    except (TypeError, ValueError, LookupError):
        parts = []
    wanted = [(size,) for size in (actions.sizes if several else [actions.size])]
    if [x.shape for x in parts] != wanted or any(((x != 0) & (x != 1)).any() for x in parts):
        raise UserError(
            f'info["action_mask"] must hold a 0 or 1 for each action{" of each part" * several}, '
            f"not {mask!r}. To ignore it, pass action_mask=False."
        )
    return np.flatnonzero(functools.reduce(np.multiply.outer, parts))


def _mask_parts(mask: Any, form: Any) -> list[np.ndarray]:
    """A mask for each column, from the nested ones that Gymnasium's `sample` takes."""
    if form is None:
        return [np.asarray(mask)]
    if "shape" in form:
        for _ in form["shape"][1:]:
            mask = [part for row in mask for part in row]
        return [np.asarray(part) for part in mask]
    if "dict" in form:
        return [x for key, part in form["dict"].items() for x in _mask_parts(mask[key], part)]
    return [x for pair in zip(mask, form["tuple"], strict=True) for x in _mask_parts(*pair)]


def _converted(space: Any, bits_are_numbers: bool) -> Space | None:
    """None if it has a part that is not a number or a category, such as text."""
    if isinstance(space, spaces.Discrete):
        return Space.of(range(int(space.start), int(space.start) + int(space.n)))
    if isinstance(space, spaces.Tuple | spaces.Dict):
        keyed = dict(enumerate(space)) if isinstance(space, spaces.Tuple) else space
        parts: Any = {key: _converted(part, bits_are_numbers) for key, part in keyed.items()}
        if not parts or None in parts.values():
            return None
        return Space.product(list(parts.values()) if isinstance(space, spaces.Tuple) else parts)
    if not isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return None
    sizes.check_product(sizes.MOST_WIDTH, numbers=int(np.prod(space.shape, dtype=float)))
    numbers = Space.vector(space.shape, str(space.dtype))
    if isinstance(space, spaces.Box) or (bits_are_numbers and not hasattr(space, "nvec")):
        return numbers
    counts, starts = (
        np.broadcast_to(getattr(space, name, binary), space.shape).ravel().tolist()
        for name, binary in (("nvec", 2), ("start", 0))
    )
    levels = (range(start, start + count) for start, count in zip(starts, counts, strict=True))
    return Space(tuple(map(Column, numbers.names, levels)), numbers.form)
