"""All that an agent is, as one file."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_transfer import compat
from jaxrl_transfer.agent.masks import Masks
from jaxrl_transfer.agent.open_episodes import Episode, EpisodeId
from jaxrl_transfer.agent.stepping import Stepper
from jaxrl_transfer.core import catalog, files, settings, storage
from jaxrl_transfer.core.data import SPEC_ARRAYS, Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.core.simulator import Simulation
from jaxrl_transfer.core.space import Space

_EPISODE_LISTS = ("states", "actions", "rewards")


@dataclasses.dataclass
class Contents:
    """Attributes:
    stepper: A `Stepper`, or the `Refitter` of an agent from `fit`.
    begun: The number of the episode that began last.
    """

    stepper: Any
    states: Space
    actions: Space
    masks: Masks
    begun: int = 0
    open: dict[EpisodeId, Episode] = dataclasses.field(default_factory=dict)


def write(path: Path, agent: Contents) -> None:
    _check_replaceable(path)
    stepper, episodes = agent.stepper, agent.open.values()
    spec, (of_learner, state) = stepper.spec, _stored(stepper)
    header = of_learner | {
        "spec": settings.plain(spec.replace(**dict.fromkeys(SPEC_ARRAYS))),
        "states": agent.states.to_json(),
        "actions": agent.actions.to_json(),
        "progress": [stepper.seed, stepper.episodes, agent.begun],
        "open": [
            [name, episode.number, *(len(getattr(episode, x)) for x in _EPISODE_LISTS)]
            for name, episode in agent.open.items()
        ],
    }
    arrays = {name: getattr(spec, name) for name in SPEC_ARRAYS} | vars(agent.masks)
    for name in _EPISODE_LISTS:
        arrays[f"open_{name}"] = np.array([x for each in episodes for x in getattr(each, name)])
    arrays |= state
    storage.save(path, {name: x for name, x in arrays.items() if x is not None}, {"agent": header})


def read(path: Path, learner: Learner | None) -> Contents:
    arrays, content = storage.load(path)
    if (header := content.get("agent")) is None:
        raise UserError(f"{path} is not a saved agent.")
    version = content["format"]
    header, arrays = compat.agent_file(version, header, arrays)
    spec, (seed, episodes, begun) = Spec.from_stored(header["spec"], arrays), header["progress"]
    if "refitter" in header:
        from jaxrl_transfer.agent.refitting import Refitter  # pandas is slow to import

        stepper: Any = Refitter.from_stored(spec, header["refitter"], arrays)
    else:
        if learner is None and header["learner"] is None:
            raise UserError(f"{path} holds a learner of your own. Pass it as `learner`.")
        learner = learner or stored_learner(version, header["learner"], header["settings"])
        sources = Transitions.shapes(spec, header["sources"], header["sources_have"])
        stepper = Stepper(learner, spec, sources, seed, episodes, absent(header.get("ranges")))
        restore(stepper, version, storage.section(arrays, "['state']"))
    offered = arrays["offered"].copy() if "offered" in arrays else None
    return Contents(
        stepper,
        Space.from_json(header["states"]),
        Space.from_json(header["actions"]),
        Masks(arrays.get("declared"), offered),
        begun,
        _open_episodes(header["open"], arrays),
    )


def absent(ranges: Any) -> Simulation | None:
    """What stands for a simulator with these stored ranges, since no file holds code."""
    return None if ranges is None else Simulation(tuple(map(tuple, ranges)))


def stored_learner(version: int, name: str, table: dict[str, Any]) -> Learner:
    """A built-in learner from the settings that a file of this format holds."""
    return catalog.make_learner(name, **compat.learner_settings(version, name, table))


def restore(stepper: Stepper, version: int, arrays: dict[str, Any]) -> None:
    """Give `stepper` the state that these arrays held in a file of this format."""
    stepper.restore(compat.learner_state(version, catalog.learner_name(stepper.learner), arrays))


def _stored(stepper: Any) -> tuple[dict[str, Any], storage.Arrays]:
    """The learner's part of the header, and of the arrays."""
    if not isinstance(stepper, Stepper):
        header, arrays = stepper.stored()
        return {"refitter": header}, arrays
    sources = stepper.source_shapes
    header = {
        "learner": _rebuilding_name(stepper.learner),
        "settings": settings.plain(stepper.learner),
        "ranges": stepper.simulation and stepper.simulation.ranges,
        "sources": sources.weight.shape,
        "sources_have": [x for x in ("step", "ratio") if getattr(sources, x) is not None],
    }
    return header, storage.named_leaves({"state": stepper.state})


def _check_replaceable(path: Path) -> None:
    """A saved agent proves by its checksum that it is ours and unedited."""
    with contextlib.suppress(storage.DamagedFileError):
        if files.is_vacant(path) or (path.is_file() and "agent" in storage.load(path)[1]):
            return
    raise files.refusal(path)


def _open_episodes(listed: list[Any], arrays: dict[str, np.ndarray]) -> dict[EpisodeId, Episode]:
    columns = [arrays[f"open_{name}"] for name in _EPISODE_LISTS]
    entries = [iter(x.tolist() if x.ndim == 1 else x) for x in columns]
    return {
        name: Episode(
            number, *([next(x) for _ in range(n)] for x, n in zip(entries, lengths, strict=True))
        )
        for name, number, *lengths in listed
    }


def _rebuilding_name(learner: Learner) -> str | None:
    """None unless its name and settings give it back: a user's kernel, say, is not in them."""
    if (name := catalog.learner_name(learner)) is None:
        return None
    try:
        rebuilt = catalog.make_learner(name, **settings.plain(learner))
    except UserError:
        return None
    return name if jax.tree.structure(rebuilt) == jax.tree.structure(learner) else None  # type: ignore[operator]
