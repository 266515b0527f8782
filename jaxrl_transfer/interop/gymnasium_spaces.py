"""Gymnasium's spaces and masks, in an agent's terms."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_transfer.agent.naming import Counted, Levels, Numbering, Product
from jaxrl_transfer.core.errors import UserError, missing_extra
from jaxrl_transfer.interop.action_grid import action_grid

try:
    from gymnasium import spaces
except ImportError:
    raise missing_extra("gymnasium") from None

MOST_STATES = 1_000_000
"""A product of discrete parts with more states than this is given to the learner as a vector."""
_MOST_PARTS = 64


def state_names(space: Any) -> Numbering | None:
    """None if observations are given to the learner as vectors."""
    names = _discrete(space)
    return None if isinstance(names, Product) and names.size > MOST_STATES else names


def vector_shape(space: Any) -> tuple[int]:
    if not space.is_np_flattenable:
        raise UserError(f"Observations from {space} cannot be made into a vector.")
    if isinstance(space, spaces.MultiDiscrete):  # flatdim would sum in the space's own dtype
        return (sum(space.nvec.ravel().tolist()),)
    return (int(spaces.flatdim(space)),)


def to_vector(space: Any, obs: Any) -> Any:
    return spaces.flatten(space, obs)


def action_names(space: Any, levels: int | None, count: int | None = None) -> Numbering:
    """Args:
    levels: Of each coordinate, if the actions are continuous.
    count: How many actions there are, which gives `levels` where that is None.
    """
    if isinstance(space, spaces.Box):
        if levels is None and count is not None:
            levels = max(2, round(count ** (1 / space.low.size)))
        grid = action_grid(space.low, space.high, levels)
        dtype = np.dtype(space.dtype)
        return Levels((grid if dtype.kind == "f" else grid.round()).tolist(), dtype.name)
    if (names := _discrete(space)) is None:
        raise UserError(
            f"Learners need discrete actions, or a Box with action_levels, not {space}."
        )
    if levels is not None:
        raise UserError(f"action_levels is for continuous actions, and these are {space}.")
    return names


def offered(info: Mapping[str, Any], actions: Numbering) -> np.ndarray | None:
    """The numbers of the actions that a step's `info` allows next; None if it does not say."""
    if info.get("admissible_actions") is not None:  # ICU-Sepsis
        return np.array([actions.number(x, "action") for x in info["admissible_actions"]], int)
    if (mask := info.get("action_mask")) is None:
        return None
    several = isinstance(actions, Product)
    try:
        parts = _mask_parts(mask, actions) if several else [np.asarray(mask)]
    except (TypeError, ValueError, LookupError):
        parts = []
    wanted = [(leaf.size,) for leaf in getattr(actions, "leaves", [actions])]
    if [x.shape for x in parts] != wanted or any(((x != 0) & (x != 1)).any() for x in parts):
        raise UserError(
            f'info["action_mask"] must hold a 0 or 1 for each action{" of each part" * several}, '
            f"not {mask!r}. To ignore it, pass action_mask=False."
        )
    return np.flatnonzero(functools.reduce(np.multiply.outer, parts))


def _mask_parts(mask: Any, names: Any) -> list[np.ndarray]:
    """A mask for each discrete part, from the nested ones that `Space.sample` takes."""
    if isinstance(names, Counted):
        return [np.asarray(mask)]
    if names.keys is not None:
        mask = [mask[key] for key in names.keys]
    for _ in (names.shape or ())[1:]:
        mask = [part for row in mask for part in row]
    return [x for pair in zip(mask, names.parts, strict=True) for x in _mask_parts(*pair)]


def _discrete(space: Any) -> Counted | Product | None:
    """None unless the space is made of a countable few discrete parts."""
    if isinstance(space, spaces.Discrete):
        return Counted(int(space.n), int(space.start))
    if isinstance(space, spaces.Tuple | spaces.Dict):
        keys = None if isinstance(space, spaces.Tuple) else list(space.keys())
        parts: Any = [*map(_discrete, space if isinstance(space, spaces.Tuple) else space.values())]
        return Product(parts, keys) if parts and None not in parts else None
    if not isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
        return None
    if np.prod(space.shape, dtype=float) > _MOST_PARTS:
        return None
    counts, starts = (
        np.broadcast_to(getattr(space, name, binary), space.shape).ravel().tolist()
        for name, binary in (("nvec", 2), ("start", 0))
    )
    return Product([*map(Counted, counts, starts)], None, list(space.shape), str(space.dtype))
