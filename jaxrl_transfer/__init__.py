"""Transfer reinforcement learning in JAX.

Names are imported on first use, so that `import jaxrl_transfer` is instant and starts nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxrl_transfer import ops
    from jaxrl_transfer.agent.agent import Agent
    from jaxrl_transfer.core.catalog import make_learner, make_source, make_task
    from jaxrl_transfer.core.data import Spec, Transitions, stack
    from jaxrl_transfer.core.errors import UserError
    from jaxrl_transfer.core.protocols import Env, Learner, Source, Task
    from jaxrl_transfer.core.pytree import PyTree, setting
    from jaxrl_transfer.core.runtime import tune_cpu
    from jaxrl_transfer.core.simulator import Simulator
    from jaxrl_transfer.envs.tabular_mdp import TabularMDP
    from jaxrl_transfer.loop.run import run
    from jaxrl_transfer.sweep.api import load_results, run_sweep

__all__ = [
    "Agent",
    "Env",
    "Learner",
    "PyTree",
    "Simulator",
    "Source",
    "Spec",
    "TabularMDP",
    "Task",
    "Transitions",
    "UserError",
    "load_results",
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
    "agent.agent": ["Agent"],
    "core.catalog": ["make_learner", "make_source", "make_task"],
    "core.data": ["Spec", "Transitions", "stack"],
    "core.protocols": ["Env", "Learner", "Source", "Task"],
    "envs.tabular_mdp": ["TabularMDP"],
    "core.errors": ["UserError"],
    "loop.run": ["run"],
    "core.pytree": ["PyTree", "setting"],
    "core.runtime": ["tune_cpu"],
    "core.simulator": ["Simulator"],
    "sweep.api": ["load_results", "run_sweep"],
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
