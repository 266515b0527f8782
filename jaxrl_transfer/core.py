"""The types that everything shares: what a learner is told, what it sees, and what it does."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.errors import UserError
from jaxrl_transfer.pytree import PyTree, static

FIRST_CAPACITY = 1024
"""The slots that growing storage starts with."""

Policy = Callable[[Array, Array], Array]
"""An action from an observation and the step, which counts from 0."""


class Spec(PyTree):
    """All that a learner knows of a task before it sees data.

    Attributes:
        num_states: Set on finite tasks, whose observations are integers from 0.
        obs_shape: The shape of one observation; () on finite tasks.
        by_stage: Whether rewards or dynamics depend on the step.
        features: [S, d] coordinates of each state, for kernels and networks.
        reward_bounds: [2] least and greatest possible reward, where the task declares them.
        capacity: Slots for storage that grows with the data. See `Learner.slots_used`.
    """

    horizon: int = static()
    num_actions: int = static()
    num_states: int | None = static(default=None)
    obs_shape: tuple[int, ...] = static(default=())
    by_stage: bool = static(default=False)
    features: Array | None = None
    reward_bounds: Array | None = None
    capacity: int = static(default=FIRST_CAPACITY)

    @property
    def table_shape(self) -> tuple[int, int, int]:
        """(T, S, A) of a table over pairs, where T is the horizon if by stage, else 1."""
        if self.num_states is None:
            raise UserError("This needs a task with a finite set of states.")
        return self.horizon if self.by_stage else 1, self.num_states, self.num_actions


class Transitions(PyTree):
    """Rows of experience: an episode [H], a log [N], or sources [M, N].

    Attributes:
        terminated: The task ended, so nothing follows. A log or time limit that cuts an episode
            short is not termination.
        step: The step within the episode, or None where the data does not say.
        weight: Integer count of the visits that the row merges. 0 pads, whatever else it holds.
        reward: The mean over those visits.
        reward_variance: Their mean squared deviation from it.
        ratio: True target over source probability of `next_obs`. Only given to a learner that
            sets `uses_known_ratio`.
    """

    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    terminated: Array
    step: Array | None
    weight: Array
    reward_variance: Array
    ratio: Array | None = None

    @classmethod
    def empty(cls, spec: Spec, shape: tuple[int, ...]) -> "Transitions":
        """Rows that are all padding. The shape (0, 0) stands for no sources."""
        whole, real = jnp.zeros(shape, jnp.int32), jnp.zeros(shape)
        obs = whole if spec.num_states else jnp.zeros(shape + spec.obs_shape)
        return cls(obs, whole, real, obs, jnp.zeros(shape, bool), whole, whole, real)

    def flatten(self) -> "Transitions":
        """Merge the first two axes: episodes [E, H] or sources [M, N] become one log."""
        return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), self)


class Env(PyTree):
    """One task, as pure functions. It never resets by itself."""

    @property
    def spec(self) -> Spec:
        raise _missing(self, "spec")

    def reset(self, key: Array) -> tuple[Any, Array]:
        """A first (state, observation)."""
        raise _missing(self, "reset")

    def step(
        self, key: Array, state: Any, action: Array, h: Array
    ) -> tuple[Any, Array, Array, Array]:
        """The next (state, observation, reward, terminated)."""
        raise _missing(self, "step")

    def log_density(self, obs: Array, action: Array, next_obs: Array, h: Array) -> Array:
        """Log probability or density of one transition. Optional: it gives the known ratio."""
        raise UserError("This task does not know its density ratio. Choose an estimated one.")


class Task(PyTree):
    """Settings that describe a target and its sources."""

    def load(self) -> "Task":
        """Read any files or outside packages, giving a task that can be traced."""
        return self

    def build(self, key: Array) -> tuple[Env, Env | None]:
        """The target, and the sources as one environment whose leaves have a leading axis M."""
        raise _missing(self, "build")


class FixedTask(Task):
    """A task that is the same for every seed."""

    target: Env
    sources: Env | None = None

    def build(self, key: Array) -> tuple[Env, Env | None]:
        return self.target, self.sources


class Source(PyTree):
    """Settings that say where source data comes from."""

    def load(self, task: Task) -> "Source":
        """Read any files for this loaded task, giving a source that can be traced."""
        return self

    def collect(self, key: Array, sources: Env | None) -> Transitions:
        """The data [M, N] that a learner starts with."""
        raise _missing(self, "collect")

    def collect_more(self, key: Array, sources: Env | None, episode: Array) -> Transitions | None:
        """The data [M, n] that arrives with this target episode; None if the source is fixed."""
        return None


class Learner(PyTree):
    """Settings with pure methods. Its state holds arrays only, so a state is a checkpoint."""

    def init(self, key: Array, spec: Spec, sources: Transitions) -> Any:
        """The state before any target data. Raises `UserError` for a spec that it cannot serve."""
        raise _missing(self, "init")

    def act(self, key: Array, state: Any, obs: Array, h: Array) -> Array:
        """The action to take while learning."""
        raise _missing(self, "act")

    def update(self, key: Array, state: Any, episode: Transitions) -> Any:
        """The state after one target episode, padded to [H]."""
        raise _missing(self, "update")

    def recommend(self, state: Any) -> Policy:
        """The policy to deploy now."""
        raise _missing(self, "recommend")

    def add_sources(self, state: Any, sources: Transitions) -> Any:
        """Take in further source rows [M, n], in time for the next update.

        A learner that reads its sources must override this, or they cannot grow.
        """
        return state

    def diagnostics(self, key: Array, state: Any) -> dict[str, Array]:
        """Scalars to record at each checkpoint."""
        return {}

    def changed(self, state: Any) -> Array | None:
        """[S, A] belief, from 0 to 1, that each pair differs from every source."""
        return None

    def stopped(self, state: Any) -> Array:
        """Whether it wants no more data. From then on, an update must change nothing."""
        return jnp.bool_(False)

    def slots_used(self, state: Any) -> Array | None:
        """How much of `spec.capacity` the data needs, for storage that grows; else None.

        A row of data may need one slot at most, and `init` must count the rows that did not fit.
        Drivers raise the capacity before it runs out, by padding the state's arrays with zeros,
        so zero must mean an empty slot and the capacity must not change a result.
        """
        return None

    @property
    def uses_known_ratio(self) -> bool:
        """Whether source rows must carry the true density ratio."""
        return False


def _missing(owner: PyTree, method: str) -> NotImplementedError:
    return NotImplementedError(f"{type(owner).__name__} must define {method}.")


def stack(trees: list[Any]) -> Any:
    """One tree whose leaves have a new leading axis, such as M sources from a list of them."""
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
