"""Minari datasets as columns, with states and actions in the environment's own numbers."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from jaxrl_transfer.core.errors import UserError, missing_extra
from jaxrl_transfer.logs.origin import Origin

PREFIX = "minari:"


def dataset_folder(path: Path) -> Path | None:
    """Where a dataset's data lies, if the path is "minari:ID" or a dataset's folder."""
    # A sweep file has put its own folder in front of the id.
    _, prefixed, name = f"/{path.as_posix()}".rpartition(f"/{PREFIX}")
    folder = _minari().storage.get_dataset_path(name) if prefixed else path
    found = next((x for x in (folder / "data", folder) if (x / "metadata.json").is_file()), None)
    if prefixed and found is None:
        raise UserError(f"{folder} is not the folder of a local Minari dataset.")
    return found


def open_dataset(folder: Path) -> Any:
    # Without them, Minari would import and run the environment that the file names.
    listed = set(json.loads((folder / "metadata.json").read_bytes()))
    if not {"observation_space", "action_space"} <= listed:
        raise UserError(f"The Minari dataset in {folder} does not list its spaces.")
    return _minari().MinariDataset(folder)


def dataset_columns(dataset: Any) -> tuple[Origin, dict[str, Any]]:
    name = f"Minari dataset {dataset.id}"
    parts = []
    for episode in dataset.iterate_episodes():
        states = _flat(name, dataset.observation_space, episode.observations)
        steps = len(episode.rewards)
        if len(states) != steps + 1:
            raise UserError(
                f"{name}, episode {episode.id} has {len(states)} observations for {steps} steps. "
                "It needs one more than steps, so that the last step has a next state."
            )
        part = {
            "episode": np.full(steps, episode.id),
            "step": np.arange(steps),
            "state": states[:-1],
            "action": _flat(name, dataset.action_space, episode.actions),
            "reward": episode.rewards,
            "next_state": states[1:],
            "terminated": episode.terminations,
            "truncated": episode.truncations,
        }
        for column, values in part.items():
            if len(values) != steps:
                raise UserError(
                    f"{name}, episode {episode.id} has {len(values)} entries of {column!r} "
                    f"for {steps} rewards."
                )
        parts.append(part)
    if not parts:
        raise UserError(f"{name} has no episodes.")
    columns = {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}
    for role, space in (
        ("state", "observation"),
        ("next_state", "observation"),
        ("action", "action"),
    ):
        if keys := _keys(getattr(dataset, f"{space}_space"), columns[role].shape[1]):
            columns[role] = pa.table(list(columns[role].T), keys).to_struct_array()
    ids, step = columns["episode"], columns["step"]
    return Origin(name, lambda row: f"episode {ids[row]}, step {step[row]}"), columns


def _flat(name: str, space: Any, values: Any) -> np.ndarray:
    """[T, d] each element's parts. With a Box among them, as `gymnasium.spaces.flatten` gives."""
    from gymnasium import spaces

    def leaves(space: Any, values: Any) -> list[tuple[Any, np.ndarray]]:
        if isinstance(space, spaces.Tuple | spaces.Dict):
            keys: Any = range(len(space)) if isinstance(space, spaces.Tuple) else space.keys()
            return [leaf for key in keys for leaf in leaves(space[key], values[key])]
        size = int(np.prod(space.shape or ()))
        return [(space, np.reshape(values, (len(values), size)))]

    def one_hot(space: Any, values: np.ndarray) -> np.ndarray:
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return values
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        digits = (values - np.ravel(space.start)).T
        return np.hstack([x[:, None] == np.arange(n) for x, n in zip(digits, sizes, strict=True)])

    found = leaves(space, values)
    if len({len(values) for _, values in found}) > 1:
        raise UserError(f"{name} has an episode in which the parts of {space} differ in length.")
    if any(isinstance(space, spaces.Box) for space, _ in found):
        return np.hstack([one_hot(*leaf) for leaf in found])
    return np.hstack([values for _, values in found])


def _keys(space: Any, width: int) -> list[str]:
    """A dict's keys, if each is one column."""
    keys = list(space.keys()) if hasattr(space, "keys") else []
    return keys if len(keys) == width else []


def _minari() -> Any:
    try:
        import minari
    except ImportError:
        raise missing_extra("minari") from None
    return minari
