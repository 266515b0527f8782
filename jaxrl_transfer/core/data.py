"""What a learner is told, and what it sees."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.core.space import Space

FIRST_CAPACITY = 1024
"""The slots that growing storage starts with."""

SPEC_ARRAYS = "features", "reward_bounds", "allowed", "action_bounds"


class Spec(PyTree):
    """All that a learner knows of a task before it sees data.

    Attributes:
        num_actions: 0 if they are continuous.
        num_states: Set on finite tasks, whose observations are integers from 0.
        obs_shape: The shape of one observation; () on finite tasks.
        by_stage: Whether rewards or dynamics depend on the step.
        features: [S, d] coordinates of each state, for kernels and networks.
        reward_bounds: [2] least and greatest possible reward, where the task declares them.
        capacity: Slots for storage that grows with the data. See `Learner.slots_used`.
        allowed: [S, A] whether each action may be taken in each state; None if all may.
        action_bounds: [2, ...] the least and the greatest continuous action; give (low, high).
    """

    horizon: int = static()
    num_actions: int = static(default=0)
    num_states: int | None = static(default=None)
    obs_shape: tuple[int, ...] = static(default=())
    by_stage: bool = static(default=False)
    features: Array | None = None
    reward_bounds: Array | None = None
    capacity: int = static(default=FIRST_CAPACITY)
    allowed: Array | None = None
    action_bounds: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.action_bounds, tuple | list):
            bounds = jnp.broadcast_arrays(
                *(jnp.asarray(x, jnp.float32) for x in self.action_bounds)
            )
            object.__setattr__(self, "action_bounds", jnp.stack(bounds))

    @classmethod
    def of(cls, horizon: int, states: Space, actions: Space) -> "Spec":
        spec = cls(horizon, actions.size, action_bounds=actions.bounds)
        if states.is_finite:
            return spec.replace(num_states=states.size)
        width = states.width if states.coding == "vector" else len(states.columns)
        return spec.replace(obs_shape=(width,))

    @classmethod
    def from_stored(cls, sizes: Mapping[str, Any], arrays: Mapping[str, Any]) -> "Spec":
        """From its fields that are not arrays, and any arrays among which are its own."""
        tables = {name: jax.device_put(arrays.get(name)) for name in SPEC_ARRAYS}
        return cls(**{**sizes, **tables, "obs_shape": tuple(sizes["obs_shape"])})

    @property
    def states(self) -> Space:
        """As a learner knows them: by their codes, with no names."""
        return Space.of(self.num_states) if self.num_states else Space.vector(self.obs_shape)

    @property
    def actions(self) -> Space:
        return Space.of(self.num_actions) if self.num_actions else Space.box(*self.action_bounds)

    @property
    def action_shape(self) -> tuple[int, ...]:
        return () if self.action_bounds is None else self.action_bounds.shape[1:]

    @property
    def sizes(self) -> dict[str, Any]:
        """The fields that describe a task and are not arrays."""
        names = "horizon", "num_actions", "num_states", "obs_shape", "by_stage"
        return {name: getattr(self, name) for name in names}

    @property
    def table_shape(self) -> tuple[int, int, int]:
        """(T, S, A) of a table over pairs, where T is the horizon if by stage, else 1."""
        if self.num_states is None:
            raise UserError("This needs a task with a finite set of states.")
        return self.horizon if self.by_stage else 1, self.num_states, self.num_actions


class Transitions(PyTree):
    """Rows of experience: an episode [H], a log [N], or sources [M, N].

    Attributes:
        terminated: The task ended, so nothing follows. A log or time limit that cuts an episode
            short is not termination.
        step: The step within the episode, or None where the data does not say.
        weight: Integer count of the visits that the row merges. 0 pads, whatever else it holds.
        reward: The mean over those visits.
        reward_variance: Their mean squared deviation from it.
        ratio: True target over source probability of `next_obs`. Only given to a learner that
            sets `uses_known_ratio`.
    """

    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array
    step: Array | None
    weight: Array
    reward_variance: Array
    ratio: Array | None = None

    @classmethod
    def empty(cls, spec: Spec, shape: tuple[int, ...]) -> "Transitions":
        """Rows that are all padding. The shape (0, 0) stands for no sources."""
        whole, real = jnp.zeros(shape, jnp.int32), jnp.zeros(shape)
        obs = whole if spec.num_states else jnp.zeros(shape + spec.obs_shape)
        action = whole if spec.num_actions else jnp.zeros(shape + spec.action_shape)
        return cls(obs, action, real, obs, jnp.zeros(shape, bool), whole, whole, real)

    @classmethod
    def shapes(cls, spec: Spec, shape: Sequence[int], have: Sequence[str]) -> "Transitions":
        """The shapes of such rows, which `have` these of the columns "step" and "ratio"."""
        rows = jax.eval_shape(lambda: cls.empty(spec, tuple(shape)))
        return rows.replace(
            step=rows.step if "step" in have else None,
            ratio=rows.reward if "ratio" in have else None,
        )

    def flatten(self) -> "Transitions":
        """Merge the first two axes: episodes [E, H] or sources [M, N] become one log."""
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), self)


def checked_mask(allowed: Any, states: int, actions: int) -> Array:
    """`allowed` as booleans [S, A]. Refuses a state with no action, unless the mask is traced."""
    if np.shape(allowed) != (states, actions):
        raise UserError(
            f"allowed has shape {list(np.shape(allowed))}. It must be [{states}, {actions}]."
        )
    if not isinstance(allowed, jax.core.Tracer):
        if not np.isin(allowed, (0, 1)).all():
            raise UserError("allowed must hold only true and false, or 1 and 0.")
        if (stuck := ~np.any(allowed, 1)).any():
            raise UserError(f"State {stuck.argmax()} has no allowed action. Each needs one.")
    return jnp.asarray(allowed, bool)


def stack(trees: list[Any]) -> Any:
    """One tree whose leaves have a new leading axis, such as M sources from a list of them."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
