"""Format 2 to format 3."""

from typing import Any

import numpy as np

from jaxrl_transfer.core.space import Column, Space
from jaxrl_transfer.core.storage import Arrays, StoredState


def agent_file(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """States and actions had four kinds of numbering, and vectors had none."""
    states = header["states"]
    states = Space.vector(header["spec"]["obs_shape"]) if states is None else _space(states)
    spaces = {"states": states.to_json(), "actions": _space(header["actions"]).to_json()}
    if not states.is_finite:
        arrays = arrays | {"open_states": arrays["open_states"].reshape(-1, states.width)}
    return header | spaces, arrays


def learner_settings(name: str, table: dict[str, Any]) -> dict[str, Any]:
    return table


def learner_state(name: str | None, stored: StoredState) -> StoredState:
    """`adaptive` keeps its counts and its policy. Its posterior was of another model."""
    if name != "adaptive":
        return stored
    cache = ".beliefs", ".values"
    return StoredState({key: x for key, x in stored.arrays.items() if not key.startswith(cache)})


def _space(stored: Any) -> Space:
    if not isinstance(stored, dict):  # a count, or a list of names
        return Space.of(stored)
    if "count" in stored:
        return Space.of(range(stored["start"], stored["start"] + stored["count"]))
    if "grid" in stored:
        grid = np.array(stored["grid"])
        levels = round(len(grid) ** (1 / grid[0].size))
        return Space.grid(grid[0], grid[-1], levels, stored["dtype"])
    parts = [_space(part) for part in stored["parts"]]
    if stored["shape"] is not None:
        columns = (Column(str(at), part.columns[0].levels) for at, part in enumerate(parts))
        return Space(tuple(columns), {"shape": stored["shape"], "dtype": stored["dtype"]})
    return Space.product(dict(zip(stored["keys"], parts, strict=True)) if stored["keys"] else parts)
