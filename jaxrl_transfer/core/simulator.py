"""A simulator as its user gives it, and as a learner runs it."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from jaxrl_transfer.core import settings
from jaxrl_transfer.core.errors import UserError, unknown
from jaxrl_transfer.core.pytree import PyTree, static

MOST_PARAMETERS = 32

Ranges = tuple[tuple[str, float, float], ...]
"""Each uncertain parameter's name, with its least and greatest value."""


@dataclasses.dataclass(frozen=True)
class Simulator:
    """A way to make a simulator, and what is uncertain in it.

    Attributes:
        make: `make(**parameters)` gives an environment: Gymnasium's, gymnax's paired with its
            parameters, or an `Env`. With none given, it makes the nominal one.
        ranges: {name: (low, high)} of each parameter that may differ in the real system.
        set_obs: `set_obs(env, obs)` puts a Gymnasium environment in an observed state. For one in
            JAX, it returns that state.
    """

    make: Callable[..., Any]
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(default_factory=dict)
    set_obs: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.make):
            raise UserError(
                f"make must be a function that gives a new environment, not {self.make!r}."
            )
        if self.set_obs is not None and not callable(self.set_obs):
            raise UserError(f"set_obs must be a function of (env, obs), not {self.set_obs!r}.")
        names = [name for name, _, _ in checked_ranges(self.ranges)]
        taken = inspect.signature(self.make).parameters
        if all(x.kind is not x.VAR_KEYWORD for x in taken.values()):
            for name in set(names) - set(taken):
                raise unknown("parameter of make:", name, taken)


def checked_ranges(ranges: Any) -> Ranges:
    if not isinstance(ranges, Mapping) or not all(isinstance(name, str) for name in ranges):
        raise UserError(f"ranges must be {{name: (low, high)}}, not {ranges!r}.")
    if len(ranges) > MOST_PARAMETERS:
        raise UserError(f"ranges has {len(ranges)} parameters. The limit is {MOST_PARAMETERS}.")
    found = []
    for name, pair in ranges.items():
        low, high = settings.checked(settings.plain(pair), tuple[float, float], f"ranges.{name}")
        if not low < high:
            raise UserError(f"ranges.{name} must be (low, high) with low below high, not {pair}.")
        found.append((name, low, high))
    return tuple(found)


class Simulation(PyTree):
    """N copies of a simulator, stepped together. Observations are [N, d].

    A copy that fails gives NaN until it is reset. This base class stands for a simulator that is
    not at hand, as in an agent that was loaded without its own.
    """

    on_host: ClassVar[bool] = False
    """Whether it is stepped from Python, and changes its copies in place."""

    ranges: Ranges = static()

    @property
    def is_at_hand(self) -> bool:
        return type(self) is not Simulation

    @property
    def can_set_obs(self) -> bool:
        return False

    def values(self, unit: Any) -> dict[str, Any]:
        """Parameters by name, from their places [P] between -1 and 1 in the ranges."""
        return {
            name: (low + high) / 2 + (high - low) / 2 * unit[at]
            for at, (name, low, high) in enumerate(self.ranges)
        }

    def open(self, key: Any, unit: Any) -> tuple[Any, Any]:
        """A copy for each row of `unit` [N, P], and their first observations."""
        raise NotImplementedError

    def step(self, key: Any, copies: Any, action: Any) -> tuple[Any, ...]:
        """The copies, next observations, rewards, and whether each terminated, or was truncated."""
        raise NotImplementedError

    def set_obs(self, copies: Any, obs: Any) -> Any:
        raise NotImplementedError

    def reset(self, key: Any, copies: Any, obs: Any, which: Any) -> tuple[Any, Any]:
        """The copies and `obs`, with a new episode begun in `which` [N] of them."""
        raise NotImplementedError
