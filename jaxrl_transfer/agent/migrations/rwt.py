"""Format 1 of the RWT learners."""

from collections.abc import Callable
from typing import Any

SETTINGS: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {}
"""By learner: today's settings from the stored ones."""

STATES: dict[str, Callable[[Any, Any, dict[str, Any]], Any]] = {}
"""By learner: today's state from the learner, a template of shapes and the stored arrays."""
