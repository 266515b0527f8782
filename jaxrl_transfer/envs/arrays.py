"""A user's own tabular tasks, from npz files."""

import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl_transfer.core import sizes
from jaxrl_transfer.core.data import Spec, checked_mask, stack
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import FixedTask, Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP

MOST_BYTES = 4 * 2**30
"""The most that one file may unpack to. Loading takes a few times this."""
MOST_EDGES = 250_000_000
ROW_TOLERANCE = 1e-4
"""Rows may miss 1 by this much, as rounding leaves them; they are then normalised."""
REQUIRED = ("transitions", "rewards", "start")
OPTIONAL = ("allowed", "features")
_ACTIONS_FIRST = (
    "it is [A, S, S], and must be [S, A, S]. Save numpy.swapaxes(transitions, -3, -2), "
    "and the same for rewards on the edge"
)
_ACTIONS_LAST = (
    "it is [S, S, A], and must be [S, A, S]. Save numpy.swapaxes(transitions, -2, -1), "
    "and the same for rewards on the edge"
)


class Tables(NamedTuple):
    """One file, checked. T is 1 or H."""

    transitions: np.ndarray  # [T, S, A, S]
    rewards: np.ndarray  # [T, S, A, 1] or, on the edge, [T, S, A, S]
    start: np.ndarray  # [S]
    allowed: np.ndarray | None  # [S, A]
    features: np.ndarray | None  # [S, d]


class Arrays(Task):
    """Files of transitions[S, A, S], rewards[S, A] or [S, A, S], start[S], allowed and features."""

    target: Path = setting(doc="The target's npz file.", static=True)
    horizon: int = setting(doc="Steps in an episode.", static=True, least=1, most=10_000)
    sources: tuple[Path, ...] = setting((), doc="The sources' npz files.", static=True)
    reward_bounds: tuple[float, float] | None = setting(
        None, doc="[least, greatest] reward, if known in advance. Told to learners.", static=True
    )

    def load(self) -> FixedTask:
        paths = [Path(path) for path in (self.target, *self.sources)]
        files = [self._read(path) for path in paths]
        states, actions = pairs = files[0].transitions.shape[1:3]
        features: Any = next((file.features for file in files if file.features is not None), None)
        for path, file in zip(paths, files, strict=True):
            if file.transitions.shape[1:3] != pairs:
                raise UserError(
                    f"{path} has (states, actions) = {file.transitions.shape[1:3]}, "
                    f"but the target {self.target} has {pairs}."
                )
            if file.features is not None and not np.array_equal(file.features, features):
                raise UserError(f"{path}: features must be the same in every file that has them.")
        sizes.check_spec(Spec(self.horizon, actions, states))
        stages = max(len(table) for file in files for table in file[:2])
        width = max(int((file.transitions > 0).sum(-1).max()) for file in files)
        if (edges := len(files) * stages * states * actions * width) > MOST_EDGES:
            raise UserError(
                f"{self.target} and its sources have {edges:,} transitions over all steps; "
                f"the limit is {MOST_EDGES:,}."
            )
        # Rounded up, so that files of one shape share a program, unless that passes the limit.
        rounded = min(1 << (width - 1).bit_length(), states)
        width = rounded if edges // width * rounded <= MOST_EDGES else width
        # Sources are stacked, so all of them have a mask or none does.
        everything = np.ones(pairs, bool) if any(x.allowed is not None for x in files[1:]) else None

        def to_mdp(file: Tables, default_mask: np.ndarray | None) -> TabularMDP:
            mdp = TabularMDP.from_dense(
                self.horizon,
                file.transitions,
                np.broadcast_to(file.rewards[..., 0], (stages, *pairs)),
                file.start,
                width,
                allowed=default_mask if file.allowed is None else file.allowed,
                reward_bounds=self.reward_bounds,
                features=features,
            )
            if file.rewards.shape[-1] == 1:
                return mdp
            on_edges = np.take_along_axis(file.rewards, np.asarray(mdp.successor), -1)
            return mdp.replace(reward=jnp.asarray(on_edges))

        sources = [to_mdp(file, everything) for file in files[1:]]
        return FixedTask(to_mdp(files[0], None), stack(sources) if sources else None)

    def _read(self, path: Path) -> Tables:
        arrays = _read_npz(path)
        transitions, rewards, start = (arrays[name] for name in REQUIRED)
        states, actions = self._sizes(path, transitions)
        allowed, features = (arrays.get(name) for name in OPTIONAL)
        if start.shape != (states,):
            raise UserError(f"{path}: start has shape {list(start.shape)}. It must be [{states}].")
        if features is not None:
            if features.ndim != 2 or len(features) != states or not features.size:
                raise UserError(
                    f"{path}: features has shape {list(features.shape)}. It must be [{states}, d]."
                )
            _refuse_infinite(path, "features", features)
        _check_order(path, transitions, allowed)
        if allowed is not None:
            try:
                allowed = np.asarray(checked_mask(allowed, states, actions))
            except UserError as error:
                raise UserError(f"{path}: {error}") from None
            # A forbidden pair's entries may be anything. It stays where it is, and is never taken.
            state, action = np.nonzero(~allowed)
            transitions[..., state, action, :] = 0
            transitions[..., state, action, state] = 1
        transitions = _distribution(path, "transitions", transitions)
        transitions = transitions.reshape(-1, states, actions, states)
        rewards = self._rewards(path, rewards, transitions > 0, allowed)
        return Tables(transitions, rewards, _distribution(path, "start", start), allowed, features)

    def _sizes(self, path: Path, transitions: np.ndarray) -> tuple[int, int]:
        shape = list(transitions.shape)
        if transitions.ndim not in (3, 4) or not transitions.size:
            raise UserError(f"{path}: transitions must be [S, A, S], not {shape}.")
        states, actions, following = shape[-3:]
        if following != states and following == actions:
            raise UserError(f"{path}: transitions has shape {shape}, so {_ACTIONS_FIRST}.")
        if following != states and states == actions:
            raise UserError(f"{path}: transitions has shape {shape}, so {_ACTIONS_LAST}.")
        if following != states or shape[:-3] not in ([], [self.horizon]):
            wanted = [states, actions, states]
            raise UserError(
                f"{path}: transitions has shape {shape}. It must be {wanted}, or "
                f"{[self.horizon, *wanted]} with one table for each step."
            )
        return states, actions

    def _rewards(
        self, path: Path, given: np.ndarray, possible: np.ndarray, allowed: np.ndarray | None
    ) -> np.ndarray:
        """[T, S, A, 1 or S], checked where they can be paid. `possible` is [T, S, A, S]."""
        rewards = given.reshape(self._reward_shape(path, given.shape, *possible.shape[1:3]))
        paid = np.ones(rewards.shape, bool) if allowed is None else allowed[None, ..., None]
        if rewards.shape[-1] > 1:
            paid = paid & (possible if len(rewards) > 1 else possible.any(0))
        paid = np.broadcast_to(paid, rewards.shape)
        rewards = np.where(paid, rewards, 0)
        _refuse_infinite(path, "rewards", rewards.reshape(given.shape))
        if self.reward_bounds:
            least, greatest = np.array(self.reward_bounds, np.float32)
            outside = (rewards.astype(np.float32) < least) | (rewards.astype(np.float32) > greatest)
            reason = f"is outside reward_bounds {list(self.reward_bounds)}"
            _refuse(path, "rewards", (outside & paid).reshape(given.shape), reason)
        return rewards

    def _reward_shape(
        self, path: Path, shape: tuple[int, ...], states: int, actions: int
    ) -> tuple[int, ...]:
        pair, edge, horizon = (states, actions), (states, actions, states), self.horizon
        if shape == edge == (horizon, *pair) and horizon > 1:
            raise UserError(
                f"{path}: rewards of shape {list(shape)} may be [S, A, S] or [H, S, A]. Save "
                "rewards[None] if they are on the edge, or rewards[..., None] if by step."
            )
        full = {pair: (1, *pair, 1), edge: (1, *edge), (horizon, *pair): (horizon, *pair, 1)}
        if shape in full:
            return full[shape]
        if shape in [(steps, *pair, ends) for steps in (1, horizon) for ends in (1, states)]:
            return shape
        swapped = shape in ((actions, states), (actions, states, states))
        raise UserError(
            f"{path}: rewards has shape {list(shape)}. It must be {list(pair)}, or {list(edge)} on "
            f"the edge; either may lead with {horizon}, for one table a step."
            + " Its actions come first: save numpy.swapaxes(rewards, 0, 1)."
            * swapped
        )


def _check_order(path: Path, transitions: np.ndarray, allowed: np.ndarray | None) -> None:
    """With as many actions as states, only the sums can show that axes are swapped."""
    pairs = transitions.shape[-3:-1]
    if pairs[0] != pairs[1]:
        return
    wanted = np.ones(pairs, bool) if allowed is None or allowed.shape != pairs else allowed > 0

    def fits(table: np.ndarray) -> bool:
        return bool((np.abs(table.sum(-1) - 1) <= ROW_TOLERANCE)[..., wanted].all())

    if not fits(transitions):
        for axis, cure in ((-3, _ACTIONS_FIRST), (-1, _ACTIONS_LAST)):
            if fits(transitions.swapaxes(axis, -2)):
                raise UserError(f"{path}: by the sums of transitions, {cure}.")


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MOST_BYTES:
            raise UserError(f"it unpacks to {size / 2**30:.1f} GB; the limit is {MOST_BYTES >> 30}")
        with np.load(path, allow_pickle=False) as file:
            if missing := [name for name in REQUIRED if name not in file]:
                raise UserError(f"it has no array {missing[0]!r}, only {file.files}")
            if strange := sorted(set(file.files) - {*REQUIRED, *OPTIONAL}):
                raise UserError(
                    f"nothing reads its array {strange[0]!r}. The arrays are "
                    f"{', '.join(REQUIRED + OPTIONAL)}. For an ending, add a state that leads to "
                    "itself and pays 0"
                )
            return {name: file[name].astype(float, casting="same_kind") for name in file.files}
    except (OSError, ValueError, TypeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path} as an npz file of numbers: {error}.") from None


def _distribution(path: Path, name: str, rows: np.ndarray) -> np.ndarray:
    _refuse_infinite(path, name, rows)
    _refuse(path, name, rows < 0, "is a negative probability")
    sums = rows.sum(-1)
    wrong = np.abs(sums - 1) > ROW_TOLERANCE
    if wrong.any():
        total = sums[wrong].flat[0]
        cure = ". If that state lacks that action, say so in allowed[S, A]"
        _refuse(
            path, name, wrong, f"sums to {total:.6g}, not 1" + cure * bool(sums.ndim and not total)
        )
    return rows / sums[..., None]


def _refuse_infinite(path: Path, name: str, array: np.ndarray) -> None:
    _refuse(path, name, ~(np.abs(array) <= np.finfo(np.float32).max), "is not finite")


def _refuse(path: Path, name: str, wrong: np.ndarray, reason: str) -> None:
    if wrong.any():
        index = [int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape)]
        raise UserError(f"{path}: {name}{index or ''} {reason}.")
