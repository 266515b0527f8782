"""Format 1 of the tabular learners."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl_transfer.core import storage
from jaxrl_transfer.learners.tabular import TabularState


def _adaptive_state(learner: Any, template: Any, arrays: dict[str, Any]) -> Any:
    """The counts and the open episode's policy are kept, and the posterior is fitted to them."""
    counted = TabularState(template.spec, template.model, template.starts, template.policy)
    return jax.jit(learner.from_counts)(storage.restore(counted, arrays))


SETTINGS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""By learner: today's settings from the stored ones."""

STATES: dict[str, Callable[[Any, Any, dict[str, Any]], Any]] = {"adaptive": _adaptive_state}
"""By learner: today's state from the learner, a template of shapes and the stored arrays."""
