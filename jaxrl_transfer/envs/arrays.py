"""A user's own tabular tasks, from npz files."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import FixedTask, Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular import TabularMDP

MOST_BYTES = 4 * 2**30
"""The most that one file may unpack to. Loading takes a few times this."""
MOST_EDGES = 250_000_000
ROW_TOLERANCE = 1e-4
"""Rows may miss 1 by this much, as rounding leaves them; they are then normalised."""
NAMES = ("transitions", "rewards", "start")


class Arrays(Task):
    """Files that hold transitions[S, A, S], rewards[S, A] and start[S]; two may lead with H."""

    target: Path = setting(doc="The target's npz file.", static=True)
    horizon: int = setting(doc="Steps in an episode.", static=True, least=1, most=10_000)
    sources: tuple[Path, ...] = setting((), doc="The sources' npz files.", static=True)
    reward_bounds: tuple[float, float] | None = setting(
        None, doc="[least, greatest] reward, if known in advance. Told to learners.", static=True
    )

    def load(self) -> FixedTask:
        paths = [Path(path) for path in (self.target, *self.sources)]
        files = [self._read(path) for path in paths]
        pairs = files[0]["rewards"].shape[-2:]
        for path, file in zip(paths, files, strict=True):
            if file["rewards"].shape[-2:] != pairs:
                raise UserError(
                    f"{path} has (states, actions) = {file['rewards'].shape[-2:]}, "
                    f"but the target {self.target} has {pairs}."
                )
        if any(file["rewards"].ndim == 3 or file["transitions"].ndim == 4 for file in files):
            for file in files:
                file["rewards"] = np.broadcast_to(file["rewards"], (self.horizon, *pairs))
        width = max(int((file["transitions"] > 0).sum(-1).max()) for file in files)
        if (edges := width * sum(file["rewards"].size for file in files)) > MOST_EDGES:
            raise UserError(
                f"{self.target} and its sources have {edges:,} transitions over all steps; "
                f"the limit is {MOST_EDGES:,}."
            )
        target, *sources = (
            TabularMDP.from_dense(
                self.horizon, **file, width=width, reward_bounds=self.reward_bounds
            )
            for file in files
        )
        return FixedTask(target, stack(sources) if sources else None)

    def _read(self, path: Path) -> dict[str, np.ndarray]:
        arrays = _read_npz(path)
        transitions, rewards, start = (arrays[name] for name in NAMES)
        if transitions.ndim not in (3, 4) or not transitions.size:
            raise UserError(
                f"{path}: transitions must be [S, A, S], not {list(transitions.shape)}."
            )
        states, actions = transitions.shape[-3:-1]
        for name, shape in (
            ("transitions", (states, actions, states)),
            ("rewards", (states, actions)),
        ):
            if arrays[name].shape not in (shape, (self.horizon, *shape)):
                raise UserError(
                    f"{path}: {name} has shape {list(arrays[name].shape)}. It must be "
                    f"{list(shape)}, or {[self.horizon, *shape]} with one table for each step."
                )
        if start.shape != (states,):
            raise UserError(f"{path}: start has shape {list(start.shape)}. It must be [{states}].")
        if self.reward_bounds:
            least, greatest = np.array(self.reward_bounds, np.float32)
            outside = (rewards.astype(np.float32) < least) | (rewards.astype(np.float32) > greatest)
            _refuse(
                path, "rewards", outside, f"is outside reward_bounds {list(self.reward_bounds)}"
            )
        return {
            "transitions": _distribution(path, "transitions", transitions),
            "rewards": rewards,
            "start": _distribution(path, "start", start),
        }


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > MOST_BYTES:
            raise UserError(f"it unpacks to {size / 2**30:.1f} GB; the limit is {MOST_BYTES >> 30}")
        with np.load(path, allow_pickle=False) as file:
            if missing := [name for name in NAMES if name not in file]:
                raise UserError(f"it has no array {missing[0]!r}, only {file.files}")
            arrays = {name: file[name].astype(float, casting="same_kind") for name in NAMES}
    except (OSError, ValueError, TypeError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path} as an npz file of numbers: {error}.") from None
    for name, array in arrays.items():
        _refuse(path, name, ~(np.abs(array) <= np.finfo(np.float32).max), "is not finite")
    return arrays


def _distribution(path: Path, name: str, rows: np.ndarray) -> np.ndarray:
    _refuse(path, name, rows < 0, "is a negative probability")
    sums = rows.sum(-1)
    wrong = np.abs(sums - 1) > ROW_TOLERANCE
    if wrong.any():
        _refuse(path, name, wrong, f"sums to {sums[wrong].flat[0]:.6g}, not 1")
    return rows / sums[..., None]


def _refuse(path: Path, name: str, wrong: np.ndarray, reason: str) -> None:
    if wrong.any():
        index = [int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape)]
        raise UserError(f"{path}: {name}{index or ''} {reason}.")
