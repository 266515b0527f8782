"""Learners and states of earlier formats, brought up to date in memory."""

from typing import Any

import jax
import numpy as np

from jaxrl_transfer.agent.migrations import rwt, tabular
from jaxrl_transfer.core import catalog, storage
from jaxrl_transfer.core.protocols import Learner

_SETTINGS = tabular.SETTINGS | rwt.SETTINGS
_STATES = tabular.STATES | rwt.STATES


def stored_learner(version: int, name: str, table: dict[str, Any]) -> Learner:
    """A built-in learner from the settings that a file of this format holds."""
    if version == 1 and name in _SETTINGS:
        table = _SETTINGS[name](table)
    return catalog.make_learner(name, **table)


def stored_state(
    version: int, learner: Learner, template: Any, arrays: dict[str, np.ndarray]
) -> Any:
    """A state like `template`, from arrays named by their paths in the state that was stored."""
    name = catalog.learner_name(learner)
    if version == 1 and name in _STATES:
        return jax.device_put(_STATES[name](learner, template, arrays))
    return jax.device_put(storage.restore(template, arrays))


def stored_agent(
    version: int, header: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """An agent's file, apart from its learner. Format 1 had one open episode, padded to [H]."""
    if version > 1:
        return header, arrays
    seed, episodes, step, awaits_outcome = header["progress"]
    rows, acted = storage.section(arrays, "['rows']."), step + awaits_outcome
    last = rows["obs"][step] if awaits_outcome else rows["next_obs"][step - 1]
    episode = {
        "open_states": np.array([*rows["obs"][:step], last]),
        "open_actions": rows["action"][:acted],
        "open_rewards": rows["reward"][:step],
    }
    listed = [[None, episodes + 1, step + 1, acted, step]] if acted else []
    progress = [seed, episodes, episodes + len(listed)]
    return header | {"progress": progress, "open": listed}, arrays | episode
