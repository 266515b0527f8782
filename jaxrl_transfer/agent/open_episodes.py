"""Episodes that have begun and not ended, kept on the host until a learner takes them whole."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_transfer.core.data import Spec, Transitions

EpisodeId = str | int | None
"""None is the episode of a caller who names none."""


@dataclasses.dataclass
class Episode:
    """Attributes:
    number: Counts from 1, in the order of beginning, and decides the keys of its actions.
    states: One more than there are rewards.
    actions: One more than there are rewards while the last awaits its outcome; else as many.
    """

    number: int
    states: list[Any]
    actions: list[Any] = dataclasses.field(default_factory=list)
    rewards: list[float] = dataclasses.field(default_factory=list)

    @property
    def step(self) -> int:
        return len(self.rewards)

    @property
    def awaits_outcome(self) -> bool:
        return len(self.actions) > len(self.rewards)

    def is_at(self, obs: Any) -> bool:
        """Whether this is the state that the last step led to."""
        if isinstance(obs, int):
            return obs == self.states[-1]
        return bool((np.abs(obs - self.states[-1]) <= 1e-4 * np.abs(obs) + 1e-6).all())

    def rows(self, spec: Spec, terminated: bool = False) -> Transitions:
        """[H] the steps whose outcome is known, padded."""
        steps, state_type = self.step, np.int32 if spec.num_states else float

        def padded(values: Sequence[Any], dtype: Any, shape: tuple[int, ...] = ()) -> Any:
            column = np.zeros((spec.horizon, *shape), dtype)
            column[:steps] = np.reshape(values[:steps], (steps, *shape))
            return column

        step = np.arange(spec.horizon, dtype=np.int32)
        fields: Any = {
            "obs": padded(self.states, state_type, spec.obs_shape),
            "action": padded(
                self.actions, np.int32 if spec.num_actions else float, spec.action_shape
            ),
            "reward": padded(self.rewards, float),
            "next_obs": padded(self.states[1:], state_type, spec.obs_shape),
            "terminated": (step == steps - 1) & terminated,
            "weight": (step < steps).astype(np.int32),
            "reward_variance": np.zeros(spec.horizon),
            "step": step,
        }
        return Transitions(**fields)
