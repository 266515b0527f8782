"""From logs alone: what changed, what to do now, and what that is worth.

Names are imported on first use, so that a log can be read or refused before JAX is loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_transfer.logs.reading import read_log
    from jaxrl_transfer.logs.source import collect_logs, save_log
    from jaxrl_transfer.offline.compare.comparison import shift
    from jaxrl_transfer.offline.decide.fitting import Evaluation, Fit, evaluate, fit

__all__ = ["Evaluation", "Fit", "collect_logs", "evaluate", "fit", "read_log", "save_log", "shift"]

_HOMES = dict.fromkeys(["Evaluation", "Fit", "evaluate", "fit"], "offline.decide.fitting")
_HOMES |= dict.fromkeys(["collect_logs", "save_log"], "logs.source")
_HOMES |= {"read_log": "logs.reading", "shift": "offline.compare.comparison"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxrl_transfer.{_HOMES[name]}"), name)
