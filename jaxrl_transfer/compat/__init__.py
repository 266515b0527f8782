"""Files of earlier formats, as today's would hold the same things. Only data is converted here.

Each format's module takes a file to the next format. What a step leaves out of a learner's cache,
the learner computes again from the durable part: see `Learner.rebuild`.
"""

from typing import Any

from jaxrl_transfer.compat import format1, format2
from jaxrl_transfer.core.storage import Arrays, StoredState

_STEPS: tuple[Any, ...] = (format1, format2)


def agent_file(
    version: int, header: dict[str, Any], arrays: Arrays
) -> tuple[dict[str, Any], Arrays]:
    """An agent's file, apart from its learner's settings and state."""
    for step in _STEPS[version - 1 :]:
        header, arrays = step.agent_file(header, arrays)
    return header, arrays


def learner_settings(version: int, name: str, table: dict[str, Any]) -> dict[str, Any]:
    for step in _STEPS[version - 1 :]:
        table = step.learner_settings(name, table)
    return table


def learner_state(version: int, name: str | None, arrays: Arrays) -> StoredState:
    """`name` is a built-in learner's, or None for a class of the user's own."""
    stored = StoredState(arrays)
    for step in _STEPS[version - 1 :]:
        stored = step.learner_state(name, stored)
    return stored
