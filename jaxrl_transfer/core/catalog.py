"""The names that users type. A class is imported only when its name is used."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from jaxrl_transfer.core import settings
from jaxrl_transfer.core.errors import UserError, unknown

LEARNERS = {
    "adaptive": "learners.adaptive.learner:Adaptive",
    "residual": "learners.residual.learner:Residual",
    "psrl": "learners.baselines.psrl:PSRL",
    "ucbvi": "learners.baselines.ucbvi:UCBVI",
    "source-policy": "learners.baselines.source_policy:SourcePolicy",
    "hysrl": "learners.hysrl.learner:HySRL",
    "certify": "learners.certify.learner:Certify",
    "bpi-ucbvi": "learners.hysrl.bpi_ucbvi:BpiUcbvi",
    "reward-free": "learners.hysrl.reward_free:RewardFree",
    "rwt-kernel": "learners.rwt.kernel_learner:RWTKernel",
    "rwt-tabular": "learners.rwt.table_learner:RWTTabular",
    "rwt-dqn": "learners.rwt.dqn_learner:RWTDQN",
}
TASKS = {
    "trap-grid": "envs.trap_grid:TrapGrid",
    "hard-mdp": "envs.hard_mdp:HardMDP",
    "random-mdp": "envs.random_mdp:RandomMDP",
    "inventory": "envs.inventory:Inventory",
    "markdown": "envs.operations:Markdown",
    "replacement": "envs.operations:Replacement",
    "staffing": "envs.operations:Staffing",
    "fishery": "envs.operations:Fishery",
    "subscriptions": "envs.operations:Subscriptions",
    "reservoir": "envs.operations:Reservoir",
    "bidding": "envs.operations:Bidding",
    "dosing": "envs.operations:Dosing",
    "pests": "envs.operations:Pests",
    "chain": "envs.chain:Chain",
    "reward-grid": "envs.reward_grid:RewardGrid",
    "smooth-grid": "envs.smooth_grid:SmoothGrid",
    "windy-plane": "envs.windy_plane:WindyPlane",
    "puddle-world": "envs.puddle_world:PuddleWorld",
    "arrays": "envs.arrays:Arrays",
    "gymnasium": "interop.gymnasium_task:GymnasiumTask",
    "gymnax": "interop.gymnax_task:GymnaxTask",
}
SOURCES = {
    "uniform": "loop.sources:Uniform",
    "reward-free": "loop.sources:RewardFreeSource",
    "every-pair": "loop.sources:EveryPair",
    "learner": "loop.learner_source:LearnerSource",
    "simulator": "loop.simulation:SimulatorSource",
    "logs": "logs.source:LogSource",
}


def find(kind: str, name: object, names: Mapping[str, str | type]) -> Any:
    """The class that `names` gives for `name`. A user's text never chooses what is imported."""
    if not isinstance(name, str) or name not in names:
        raise unknown(kind, name, names)
    entry = names[name]
    if not isinstance(entry, str | type):
        raise UserError(f"Give the class itself for {name!r}, not an instance of it.")
    return pkgutil.resolve_name(f"jaxrl_transfer.{entry}") if isinstance(entry, str) else entry


def learner_name(learner: object) -> str | None:
    """The name of a built-in learner; None for a class of the user's own."""
    kind = type(learner)
    entry = f"{kind.__module__.removeprefix('jaxrl_transfer.')}:{kind.__name__}"
    return next((name for name, at in LEARNERS.items() if at == entry), None)


def make_learner(name: str, /, **table: Any) -> Any:
    """A learner by name, with its settings checked as in a sweep file."""
    return settings.build(find("learner", name, LEARNERS), table, name)


def make_task(name: str, /, **table: Any) -> Any:
    """A task by name, with its settings checked and its files read."""
    return settings.build(find("task", name, TASKS), table, name).load()


def make_source(name: str, /, **table: Any) -> Any:
    """A source of data by name: one of the `collect` methods, or "logs"."""
    return settings.build(find("source", name, SOURCES), table, name)
