"""Gymnasium environments that publish their model, converted exactly into tabular tasks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_transfer.core import sizes
from jaxrl_transfer.core.data import Spec, checked_mask, stack
from jaxrl_transfer.core.errors import UserError, missing_extra
from jaxrl_transfer.core.protocols import FixedTask, Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.arrays import ROW_TOLERANCE
from jaxrl_transfer.interop import icu_sepsis
from jaxrl_transfer.interop.edge_table import EdgeTable

TRIAL_STEPS = 300
"""Real steps taken to confirm that an environment follows its table."""


class GymnasiumTask(Task):
    """A Gymnasium environment with a transition table, such as toy text or ICU-Sepsis."""

    id: str = setting(doc='A registered id, such as "FrozenLake-v1".', static=True)
    horizon: int = setting(
        doc="Steps in an episode; replaces the time limit.", static=True, least=1, most=10_000
    )
    target: dict[str, Any] | None = setting(
        None, doc="Arguments of gymnasium.make for the target.", static=True
    )
    sources: tuple[dict[str, Any], ...] = setting((), doc="The same for each source.", static=True)
    action_mask: bool = setting(
        False, doc="Forbid what Taxi's mask, or ICU-Sepsis, calls inadmissible.", static=True
    )

    def load(self) -> FixedTask:
        tables = [self._table(arguments) for arguments in (self.target or {}, *self.sources)]
        pairs = tables[0].successor.shape[:2]
        sizes.check_spec(Spec(self.horizon, pairs[1], pairs[0]))
        for arguments, table in zip(self.sources, tables[1:], strict=True):
            if table.successor.shape[:2] != pairs:
                raise UserError(
                    f"{self.id} with {arguments} has (states, actions) = "
                    f"{table.successor.shape[:2]}, but the target has {pairs}."
                )
        width = max(table.successor.shape[-1] for table in tables)
        paid = [table.reward[table.probability > 0] for table in tables]
        bounds = min(x.min() for x in paid), max(x.max() for x in paid)
        target, *sources = (table.to_mdp(self.horizon, width, bounds) for table in tables)
        return FixedTask(target, stack(sources) if sources else None)

    def _table(self, arguments: Mapping[str, Any]) -> EdgeTable:
        try:
            if (arguments.get("max_episode_steps") or self.horizon) < self.horizon:
                raise UserError("the task's horizon is the time limit; set that instead")
            if self.id.startswith(icu_sepsis.ID_PREFIX):
                return icu_sepsis.edge_table(self.id, self.action_mask, **arguments)
            with _make(self.id, arguments) as env:
                table = _toy_text_table(env, self.action_mask)
                _check_numbers(table)
                _check_steps(table, env)
            return table
        except Exception as error:  # environments reject bad arguments with any kind of error
            name = f"{self.id} with {dict(arguments)}" if arguments else self.id
            reason = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise UserError(f"Cannot use {name}: {str(reason).rstrip('.')}.") from None


def _make(name: str, arguments: Mapping[str, Any]) -> Any:
    try:
        import gymnasium
    except ImportError:
        raise missing_extra("gymnasium") from None
    return gymnasium.make(name, **{"disable_env_checker": True, **arguments})


def _toy_text_table(env: Any, masked: bool) -> EdgeTable:
    """Edges are kept as listed: a successor may repeat, with another reward."""
    inner = env.unwrapped
    if not (hasattr(inner, "P") and hasattr(inner, "initial_state_distrib")):
        raise UserError(
            "it has no transition table (P and initial_state_distrib). Use the gymnax task, or "
            "drive it from Python with jaxrl_transfer.Agent"
        )
    if getattr(inner, "fickle_passenger", False):
        raise UserError("a fickle passenger acts through hidden state that the table does not show")
    if env.observation_space.start or env.action_space.start:
        raise UserError("its states and actions must count from 0")
    states, actions = int(env.observation_space.n), int(env.action_space.n)
    sizes.check_product(sizes.MOST_PAIRS, states=states, actions=actions)
    allowed = _allowed(inner, states, actions) if masked else None
    read = np.broadcast_to(np.arange(actions), (states, actions))
    if allowed is not None:  # P need not list a forbidden action, so another's edges stand in
        read = np.where(allowed, read, allowed.argmax(1, keepdims=True))
    lists = [inner.P[state][action] for state, row in enumerate(read.tolist()) for action in row]
    edges = np.zeros((len(lists), max(map(len, lists)), 4))
    for row, listed in zip(edges, lists, strict=True):
        row[: len(listed)] = listed
    probability, successor, reward, terminated = np.moveaxis(
        edges.reshape(states, actions, -1, 4), -1, 0
    )
    start = np.asarray(inner.initial_state_distrib, float)
    ends, features = terminated > 0, _coordinates(inner)
    return EdgeTable(successor.astype(int), probability, reward, ends, start, features, allowed)


def _allowed(inner: Any, states: int, actions: int) -> np.ndarray:
    if not callable(getattr(inner, "action_mask", None)):
        raise UserError("action_mask = true needs a method action_mask(state), as Taxi has")
    masks = np.array([inner.action_mask(state) for state in range(states)])
    return np.asarray(checked_mask(masks, states, actions))


def _coordinates(inner: Any) -> np.ndarray | None:
    """Features of the states of Gymnasium's own grids, for kernels and networks."""
    from gymnasium.envs import toy_text

    if isinstance(inner, toy_text.TaxiEnv):
        return np.array([tuple(inner.decode(state)) for state in range(len(inner.P))])
    if isinstance(inner, toy_text.FrozenLakeEnv):
        return np.indices(inner.desc.shape).reshape(2, -1).T
    if isinstance(inner, toy_text.CliffWalkingEnv):
        return np.indices(inner.shape).reshape(2, -1).T
    return None


def _check_numbers(table: EdgeTable) -> None:
    states = len(table.successor)
    faults = {
        "has a negative probability": (table.probability < 0).any(-1),
        "does not sum to 1": ~(np.abs(table.probability.sum(-1) - 1) <= ROW_TOLERANCE),
        "has a reward that is not finite": ~np.isfinite(table.reward).all(-1),
        "leads outside the states": ((table.successor < 0) | (table.successor >= states)).any(-1),
    }
    for fault, wrong in faults.items():
        if wrong.any():
            state, action = np.argwhere(wrong)[0]
            raise UserError(f"P[{state}][{action}] {fault}")
    start = table.start
    if start.shape != (states,) or start.min() < 0 or not abs(start.sum() - 1) <= ROW_TOLERANCE:
        raise UserError("initial_state_distrib is not a distribution over the states")


def _check_steps(table: EdgeTable, env: Any) -> None:
    """A wrapper or an overridden `step` can make the table describe some other task."""
    state, _ = env.reset(seed=0)
    for scores in np.random.default_rng(0).random((TRIAL_STEPS, table.successor.shape[1])):
        action = int((scores + (0 if table.allowed is None else table.allowed[state])).argmax())
        following, reward, terminated, truncated, _ = env.step(action)
        pair = state, action
        listed = (table.successor[pair] == following) & (table.terminated[pair] == terminated)
        if not (
            listed & np.isclose(table.reward[pair], reward) & (table.probability[pair] > 0)
        ).any():
            raise UserError(
                f"action {action} in state {state} led to {following} with reward {reward}, which "
                "its table P does not list. Drive it from Python with jaxrl_transfer.Agent"
            )
        state = env.reset()[0] if terminated or truncated else following
