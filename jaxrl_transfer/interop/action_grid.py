"""Continuous actions as a grid of discrete ones."""

import numpy as np
from numpy.typing import ArrayLike

from jaxrl_transfer.core import settings
from jaxrl_transfer.core.errors import UserError

MOST_ACTIONS = 1024


def action_grid(low: ArrayLike, high: ArrayLike, levels: int | None) -> np.ndarray:
    """[A, *shape] every mix of `levels` even steps from `low` to `high`, both included.

    Row i is what action i means. The last coordinate changes fastest.
    """
    if levels is None:
        raise UserError(
            "This task has continuous actions. Set action_levels, such as 3, to put them on a grid."
        )
    levels = settings.checked(levels, int, "action_levels", limits={"least": 2})
    low, high = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
    if not np.isfinite([low, high]).all():
        raise UserError(f"action_levels needs finite bounds on the actions, not {low} to {high}.")
    if levels**low.size > MOST_ACTIONS:
        raise UserError(
            f"action_levels = {levels} on {low.size} coordinates makes more than "
            f"{MOST_ACTIONS:,} actions."
        )
    axes = np.linspace(low.ravel(), high.ravel(), levels).T
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, *low.shape)
