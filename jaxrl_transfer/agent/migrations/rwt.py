"""Format 1 of the RWT learners: their data is stored afresh, and what they learned is kept."""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_transfer.core import storage
from jaxrl_transfer.core.data import Transitions

_REBUILT = re.compile(r"\.(memory|form\.(?!priors)|coefficients|rewards\.var|scalings)")


def _in_raw_units(table: dict[str, Any]) -> dict[str, Any]:
    return table | {"standardise_rewards": False}


def _state(learner: Any, template: Any, stored: dict[str, Any]) -> Any:
    arrays = _renamed(stored)

    def leaf(path: Any, like: Any) -> np.ndarray:
        name = jax.tree_util.keystr(path)
        if _REBUILT.match(name):
            return np.zeros(like.shape, like.dtype)
        return storage.padded(arrays, name, like)

    held = storage.section(stored, ".memory.")
    columns: Any = {
        name: held.get(name) for name in ("weight", "reward", "reward_variance", "ratio")
    }
    for name in ("obs", "action", "next_obs", "terminated", "step"):
        columns[name] = np.broadcast_to(held[name], (len(held["weight"]), *held[name].shape))
    rows = Transitions(**columns)
    return _refilled(learner, jax.tree.map_with_path(leaf, template), rows)


def _renamed(stored: dict[str, Any]) -> dict[str, Any]:
    arrays, last_prior = {}, any(name.startswith(".form.priors[1]") for name in stored)
    for name, array in stored.items():
        if last_prior:  # the correction's came first
            name = re.sub(r"(?<=\.priors\[)\d", lambda index: str(1 - int(index[0])), name)
        if name.endswith(".scale"):
            name, array = name.removesuffix("scale") + "scaling.variance", array**2
        name = re.sub(r"\.centre$", ".scaling.mean", name)
        arrays[".rewards.mean" if name == ".level" else name] = array
    if ".params['baseline']" in stored:
        arrays[".params['q']"] = sum(storage.section(stored, ".params").values())
    return arrays


@jax.jit
def _refilled(learner: Any, state: Any, rows: Transitions) -> Any:
    """`state` with the rows [D, C] of each data set in its memory, which was empty."""
    target, sources = (jax.tree.map(lambda x, at=at: x[at], rows) for at in (0, slice(1, None)))
    memory = state.memory.add_sources(learner.with_ratios(state.spec, state.ratios, sources))
    state = learner.recounted(state.replace(memory=memory.add_episode(target)[0]))
    if hasattr(state, "form"):
        rewards = state.rewards.replace(variance=jnp.var(rows.reward, where=rows.weight > 0))
        return learner.refactored(state.replace(rewards=jax.tree.map(jnp.nan_to_num, rewards)))
    return state.replace(scalings=learner.measured(state, rows.flatten()))


SETTINGS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = dict.fromkeys(
    ("rwt-tabular", "rwt-dqn"), _in_raw_units
)
"""By learner: today's settings from the stored ones."""

STATES: dict[str, Callable[[Any, Any, dict[str, Any]], Any]] = dict.fromkeys(
    ("rwt-kernel", "rwt-tabular", "rwt-dqn"), _state
)
"""By learner: today's state from the learner, a template of shapes and the stored arrays."""
