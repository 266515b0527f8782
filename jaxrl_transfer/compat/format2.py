"""Format 2 to format 3."""

from typing import Any

import numpy as np
import scipy

from jaxrl_transfer.core import storage
from jaxrl_transfer.core.data import Transitions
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
    """`residual`'s rate was of another network, and its draws were far cheaper than a member is."""
    if name != "residual":
        return table
    kept = {key: x for key, x in table.items() if key != "learning_rate"}
    return kept | {"draws": min(table["draws"], 4)}


def learner_state(name: str | None, stored: StoredState) -> StoredState:
    """`adaptive` keeps its counts and its policy. Its posterior was of another model."""
    if name == "residual":
        return _residual_state(stored.arrays)
    if not (name or "").startswith("rwt"):
        stored = stored._replace(arrays=_laid_out(stored.arrays, name == "adaptive"))
    if name != "adaptive":
        return stored
    cache = ".beliefs", ".values"
    return StoredState({key: x for key, x in stored.arrays.items() if not key.startswith(cache)})


def _residual_state(arrays: Arrays) -> StoredState:
    """It keeps its rows, which were priority samples of the target and of each source."""

    def column(name: str) -> np.ndarray:
        target = arrays[f".target.{name}"][None]
        return np.concatenate([target, arrays.get(f".sources.{name}", target[:0])])

    names = "obs", "action", "reward", "next_obs", "terminated", "weight", "reward_variance"
    rows: Any = {name: column(f"rows.{name}")[:, :-1] for name in names}
    stands_for = column("priority")[:, -1:] / np.where(rows["terminated"], 32, 1)
    rows["weight"] = np.rint(rows["weight"] * stands_for.clip(1)).astype(np.int32)
    if (features := arrays.get(".spec.features")) is not None:  # it held coordinates, not states
        tree = scipy.spatial.KDTree(features.reshape(len(features), -1))
        rows |= {x: tree.query(rows[x])[1].astype(np.int32) for x in ("obs", "next_obs")}
    kept = {
        key: x for key, x in arrays.items() if key.startswith((".spec", ".episodes", ".samples"))
    }
    return StoredState(kept, Transitions(step=None, **rows))


def _laid_out(arrays: Arrays, dense_if_small: bool) -> Arrays:
    """Counts were one list of edges. Now they are dense, or pairs have columns of four slots."""
    for model in [key.removesuffix(".edges.size") for key in arrays if key.endswith(".edges.size")]:
        old = storage.section(arrays, model)
        sets, stages, states, actions = old[".visits"].shape
        pairs, size = states * actions, old[".edges.size"]
        if dense_if_small and states <= 72:
            moves = np.zeros((sets, stages, states, pairs), np.int32)
            edge: Any = np.arange(stages)[:, None], old[".edges.successor"], old[".edges.pair"]
            for table, counts in zip(moves, old[".moves"], strict=True):
                np.add.at(table, edge, counts)
            arrays = arrays | {f"{model}.moves": moves}
            continue
        spare = min(old[".moves"].shape[-1] // 2, pairs * ((states - 1) // 4))
        moves = np.zeros((sets, stages, 4, pairs + spare), np.int32)
        successor, filled = np.zeros_like(moves[0]), np.zeros(moves.shape[1:], bool)
        owner, number = np.zeros((2, stages, spare), np.int32)
        used = np.zeros(stages, np.int32)
        for stage in range(stages):
            order = np.argsort(old[".edges.pair"][stage, : size[stage]], kind="stable")
            pair = old[".edges.pair"][stage, order]
            turn, row = np.divmod(np.arange(len(pair)) - np.searchsorted(pair, pair), 4)
            opens = (turn > 0) & (row == 0)
            used[stage] = count = opens.sum()
            owner[stage, :count], number[stage, :count] = pair[opens], turn[opens]
            at = stage, row, np.where(turn > 0, pairs + opens.cumsum() - 1, pair)
            moves[:, *at] = old[".moves"][:, stage, order]
            successor[at], filled[at] = old[".edges.successor"][stage, order], True
        edges = {"successor": successor, "filled": filled}
        edges |= {"extra.pair": owner, "extra.successor": number, "extra.size": used}
        arrays = arrays | {f"{model}.edges.{key}": x for key, x in edges.items()}
        arrays[f"{model}.moves"] = moves
    return arrays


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
