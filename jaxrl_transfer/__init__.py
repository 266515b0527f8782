"""Transfer reinforcement learning in JAX.

Names are imported on first use, so that `import jaxrl_transfer` is instant and starts nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_transfer import ops
    from jaxrl_transfer.agent import Agent
    from jaxrl_transfer.catalog import make_learner, make_source, make_task
    from jaxrl_transfer.core import Env, Learner, Spec, Task, Transitions, stack
    from jaxrl_transfer.envs.tabular import TabularMDP
    from jaxrl_transfer.errors import UserError
    from jaxrl_transfer.loop import run
    from jaxrl_transfer.pytree import PyTree, setting
    from jaxrl_transfer.runtime import tune_cpu
    from jaxrl_transfer.sweep.api import run_sweep

__all__ = [
    "Agent",
    "Env",
    "Learner",
    "PyTree",
    "Spec",
    "TabularMDP",
    "Task",
    "Transitions",
    "UserError",
    "make_learner",
    "make_source",
    "make_task",
    "ops",
    "run",
    "run_sweep",
    "setting",
    "stack",
    "tune_cpu",
]

_HOMES = {
    "agent": ["Agent"],
    "catalog": ["make_learner", "make_source", "make_task"],
    "core": ["Env", "Learner", "Spec", "Task", "Transitions", "stack"],
    "envs.tabular": ["TabularMDP"],
    "errors": ["UserError"],
    "loop": ["run"],
    "pytree": ["PyTree", "setting"],
    "runtime": ["tune_cpu"],
    "sweep.api": ["run_sweep"],
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
