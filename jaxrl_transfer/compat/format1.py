"""Format 1 to format 2."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_transfer.core import catalog, storage
from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.storage import Arrays, StoredState
from jaxrl_transfer.loop.rollout import Stream, stream_key

_RWT = "rwt-kernel", "rwt-tabular", "rwt-dqn"
_RELAID = re.compile(r"\.(memory|form\.(?!priors)|coefficients)")


def agent_file(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """It had one open episode, padded to [H]."""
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


def learner_settings(name: str, table: dict[str, Any]) -> dict[str, Any]:
    """Its values were learned in the rewards' own units."""
    return table | {"standardise_rewards": False} if name in _RWT[1:] else table


def learner_state(name: str | None, stored: StoredState) -> StoredState:
    """`adaptive` keeps its counts. The RWT learners keep their rows and their parameters."""
    if name == "adaptive":
        counts = re.compile(r"\.(spec|model|starts|policy)\b")
        return StoredState({key: x for key, x in stored.arrays.items() if counts.match(key)})
    if name not in _RWT:
        return stored
    held = storage.section(stored.arrays, ".memory.")
    columns: Any = {key: held.get(key) for key in ("weight", "reward", "reward_variance", "ratio")}
    for key in ("obs", "action", "next_obs", "terminated", "step"):
        columns[key] = np.broadcast_to(held[key], (len(held["weight"]), *held[key].shape))
    kept = {key: x for key, x in _renamed(stored.arrays).items() if not _RELAID.match(key)}
    return StoredState(kept, Transitions(**columns))


def _renamed(stored: Arrays) -> Arrays:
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


def run(store: Path, cell: dict[str, Any], seed: int) -> tuple[Arrays, int] | None:
    """A sweep's run and its capacity. Each cell had a folder, with a file for each run in it."""
    for path in (store / Path(cell["stored_in"]).name).glob(f"{int(seed)}.*.safetensors"):
        arrays, header = storage.load(path)
        if header["episode"] == cell["episodes"]:
            return storage.section(arrays, "state"), header["capacity"]
    return None


def run_task(
    cell: dict[str, Any], seed: int, has_ratio: bool, task: Task | None
) -> tuple[Spec, dict[str, Any]]:
    """A run's spec and the shape of its sources were not recorded, so its task is built again."""
    table, source = dict(cell["task"]), cell["source"]
    task = task.load() if task else catalog.make_task(table.pop("name"), **table)
    target, sources = task.build(stream_key(seed, Stream.TASK))
    count = 0
    if source:
        count = len(source["logs"] if "logs" in source else jax.tree.leaves(sources)[0])
    return target.spec, {"shape": (count, int(count > 0)), "have": ["step"] + ["ratio"] * has_ratio}
