"""What an environment, a task, a source of data and a learner each must do."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError, unknown
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.core.simulator import Simulation

Policy = Callable[[Array, Array], Array]
"""An action from an observation and the step, which counts from 0."""

Preferences = Callable[[Array, Array], Array]
"""A score [A] for each action, from an observation and the step. Higher is better."""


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

    def with_parameters(self, **values: Any) -> "Env":
        """With other values of the parameters that a simulator's `ranges` may name."""
        for name in values.keys() - vars(self).keys():
            raise unknown(f"parameter of {type(self).__name__}:", name, vars(self))
        return self.replace(**values)

    def state_at(self, obs: Array) -> Any:
        """The state behind an observation. Optional: with it, a simulator can be corrected."""
        return None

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

    varies_by_seed: ClassVar[bool] = True
    """False for rows that are already in hand, which a sweep need not collect and store."""

    def load(self, task: Task) -> "Source":
        """Read any files for this loaded task, giving a source that can be traced."""
        return self

    def check(self, learner: "Learner", task: Task) -> None:
        """Raise `UserError` if the learner cannot take this loaded source's data. Never traced."""

    def collect(self, key: Array, sources: Env | None) -> Transitions:
        """The data [M, N] that a learner starts with."""
        raise _missing(self, "collect")

    def simulation(self, sources: Env | None) -> Simulation | None:
        """A simulator that the learner may run."""
        return None

    def collect_more(self, key: Array, sources: Env | None, episode: Array) -> Transitions | None:
        """The data [M, n] that arrives with this target episode; None if the source is fixed."""
        return None


class Stretch(NamedTuple):
    """A phase of a learner whose update has no branch, so that an accelerator need not wait.

    Attributes:
        holds: Whether a state is in this phase.
        update: `Learner.update` for such a state, but for what ending the phase takes.
        finish: That rest, from the same key and the state that has just left the phase.
    """

    holds: Callable[[Any], Array]
    update: Callable[[Array, Any, Transitions], Any]
    finish: Callable[[Array, Any], Any] | None = None


class Learner(PyTree):
    """Settings with pure methods. Its state holds arrays only, so a state is a checkpoint."""

    trains_networks: ClassVar[bool] = False
    """Whether gradient steps are most of its work. A sweep then spends longer on compiling it."""

    heeds_allowed: ClassVar[bool] = False
    """Whether it keeps to `spec.allowed`. If not, a task that forbids actions is refused."""

    takes_continuous_actions: ClassVar[bool] = False
    """Whether it serves a spec with `action_bounds`. If not, such a task is refused."""

    runs_in_stages: ClassVar[bool] = False
    """Whether an `Agent` should call `init` and `update` uncompiled. See `core.stages`."""

    cache: ClassVar[tuple[str, ...]] = ()
    """The paths in its state, such as ".plan", that `rebuild` computes. The rest is durable."""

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

    def with_simulator(self, simulation: Simulation) -> "Learner | None":
        """The learner that runs this simulator; None if it has no use for one."""
        return None

    def update_many(self, key: Array, state: Any, rows: Transitions) -> Any:
        """The state after the target rows [N] of any number of episodes, with one plan made.

        Only for a learner whose plan follows from all its data, however that was divided.
        """
        raise UserError(
            f"{type(self).__name__} cannot take a whole log at once, as adaptive, psrl, ucbvi and "
            "residual can. Give it each episode with observe_episode."
        )

    def rebuild(self, key: Array, state: Any, rows: Transitions | None) -> Any:
        """`state` with its `cache` computed afresh, where an earlier release's file lacks it.

        Args:
            rows: [1 + M, N] of the target and each source, to store first. Else it holds them.
        """
        raise _missing(self, "rebuild")

    def preferences(self, key: Array, state: Any, exploring: bool) -> Preferences | None:
        """How `act`, if exploring, or else `recommend` would rank all the actions.

        Used when one decision is narrowed and the first choice is barred. With None, any of the
        actions that are left is as likely as another.
        """
        return None

    def check_rewards(self, spec: Spec, rewards: Any, where: str) -> None:
        """Raise `UserError` if it cannot take these rewards from `where`. Never traced."""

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
    def stretches(self) -> tuple[Stretch, ...]:
        """Its long phases, in order, if `update` branches on them. They change no result."""
        return ()

    @property
    def is_unit_free(self) -> bool:
        """Whether the rewards' scale and, if no episode ends early, their offset do not matter."""
        return False

    @property
    def needs_fair_samples(self) -> bool:
        """Whether to refuse logs whose rows are weighted, or were kept by their outcome."""
        return False

    @property
    def uses_known_ratio(self) -> bool:
        """Whether source rows must carry the true density ratio."""
        return False


def _missing(owner: PyTree, method: str) -> NotImplementedError:
    return NotImplementedError(f"{type(owner).__name__} must define {method}.")
