"""A user's own policy or states, in the terms of the logs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.logs import names
from jaxrl_transfer.logs.matching import cells_in
from jaxrl_transfer.logs.origin import Origin
from jaxrl_transfer.logs.policy import PolicyTable
from jaxrl_transfer.logs.roles import Expected, letters
from jaxrl_transfer.logs.table import LogTable
from jaxrl_transfer.offline.dataset import Dataset
from jaxrl_transfer.offline.decide.judge import Choices
from jaxrl_transfer.offline.decide.question import Problem

MOST_CHECKED_NAMES = 20
"""Of those searched for a near match, which compares each with every name in the logs."""

FAR = 1e4
"""How many deviations of a number two levels of a category lie apart."""


def choices(problem: Problem, policy: PolicyTable | Callable[..., Any]) -> Choices:
    """Where it says nothing, current practice goes on."""
    options = np.eye(len(problem.data.actions) + 1)
    if isinstance(policy, PolicyTable):
        options, choose = _from_table(problem, policy)
    else:
        choose = _from_function(problem.data, policy)
    clock, steps = problem.clock, problem.question.horizon or 1
    table = np.full((steps if clock is None else 1, problem.judged), -1, np.int32)
    for step in range(steps):
        asked = (
            problem.can_act
            if clock is None
            else problem.can_act & (clock[: problem.judged] == step)
        )
        if asked.any():
            cells = problem.cells[: problem.judged][asked, : len(problem.data.is_number)]
            table[step % len(table), asked] = choose(cells, step)
    return lambda step: options[table[step % len(table)]]


def read_states(data: Dataset, states: pd.DataFrame) -> np.ndarray:
    """[N, d] the cells of a DataFrame that has the state's columns, among any others."""
    if not isinstance(states, pd.DataFrame):
        raise UserError(f"Give a DataFrame with the columns {', '.join(data.space.names)}.")
    headers, origin = [str(name) for name in states], Origin("The DataFrame")
    place = {letters(header): at for at, header in enumerate(headers)}
    ways = data.space.names, data.logs[0].origin.headers["state"].split(", "), ["state"]
    if not (wanted := next((x for x in ways if set(map(letters, x)) <= set(place)), None)):
        missing = next(name for name in ways[0] if letters(name) not in place)
        raise UserError(f"The DataFrame has no column {missing!r}, which is a part of the state.")
    if not len(states):
        return np.zeros((0, len(ways[0])))
    places = [place[letters(name)] for name in wanted]
    cells = {at: states.iloc[:, at] for at in places}
    table = LogTable.of(origin, headers, {"state": places}, cells, Expected({}))
    return _cells(data, table.origin, table.take_frame("state"), near=False)


def _cells(data: Dataset, origin: Origin, states: pd.DataFrame, near: bool) -> np.ndarray:
    """A level that no log has is -1, unless it looks like a misspelling of one that a log has."""
    cells = cells_in(data.space, (origin, "state", states), unknown_is_new=True)
    is_split = states.shape[1] != cells.shape[1]
    for at, column in enumerate(data.space.columns):
        if column.levels is not None and (cells[:, at] < 0).any():
            given = states.iloc[:, at * (not is_split)]
            logged = data.state_names(data.cells) if is_split else column.levels
            own = states.get(column.name, given)
            _refuse_misspelt(data, origin, "state", names.as_names(own), set(logged), near)
    return cells


def _refuse_misspelt(
    data: Dataset, origin: Origin, role: str, given: pd.Categorical, logged: set[str], near: bool
) -> None:
    # A state has its own rows, so one that the table lists is not meant by another name.
    others = logged - set(given.categories) if role == "state" else logged
    strangers = [] if data.exact_names else sorted(set(given.categories) - logged)
    spellings = {names.plain_spelling(name): name for name in logged} if strangers else {}
    for place, name in enumerate(strangers):
        alike = spellings.get(names.plain_spelling(name))
        if not alike and near and place < MOST_CHECKED_NAMES:
            alike = names.misspelling_of(name, others)
        if alike:
            reason = f"may be the logs' {alike!r}. Spell them alike or, if they differ, pass"
            origin.refuse(given == name, role, f"{name!r} {reason} --exact-names")


def _from_table(problem: Problem, policy: PolicyTable) -> tuple[np.ndarray, Callable[..., Any]]:
    """[P + 1, A + 1] the chances at each of its places, and what finds the place for states."""
    from scipy.spatial import KDTree  # slow to import

    data, origin = problem.data, policy.origin
    taken = set(data.actions[np.unique(np.concatenate([rows.action for rows in data.rows]))])
    _refuse_misspelt(data, origin, "action", policy.action, taken, near=True)
    if not data.is_table:
        unknown = ~policy.action.isin(list(taken))
        origin.refuse(
            unknown,
            "action",
            lambda x: f"no log has {policy.action[x]!r}, so its effect is unknown",
        )
    chances = np.zeros((policy.place.max() + 2, len(data.actions) + 1))
    action = data.actions.get_indexer(policy.action.categories)[policy.action.codes]
    np.add.at(chances, (policy.place, action), policy.probability)
    chances[-1, -1] = 1
    rows = names.examples(policy.place)
    listed = _cells(data, origin, policy.states, near=True)[rows]
    steps = np.zeros(len(rows), int) if policy.step is None else policy.step[rows]
    spread = data.cells.std(0)
    scale = np.where(data.is_number & (not data.is_table), 1 / np.where(spread > 0, spread, 1), 1)
    scale = np.where(data.is_number, scale, FAR)
    reach = 1e-9 if data.is_table else FAR / 2
    if not np.isfinite(
        KDTree(listed * scale).query(data.cells[:100_000] * scale, distance_upper_bound=reach)[0]
    ).any():
        example = data.state_names(data.cells[:1])[0]
        raise origin.error(
            0, "state", f"none of its states is in a log, whose states include {str(example)!r}"
        )

    def choose(cells: np.ndarray, step: int) -> np.ndarray:
        """In a table, the very state. Else the nearest one listed, at the nearest step."""
        late = np.abs(steps - step) * (policy.step is not None)
        places = np.flatnonzero(late == (0 if data.is_table else late.min()))
        found = KDTree(listed[places] * scale).query(cells * scale, distance_upper_bound=reach)[1]
        return np.append(places, -1)[found]

    return chances, choose


def _from_function(data: Dataset, policy: Callable[..., Any]) -> Callable[..., Any]:
    def choose(cells: np.ndarray, step: int) -> np.ndarray:
        chosen = policy(data.frame(cells), step)
        chosen = [chosen] * len(cells) if np.ndim(chosen) == 0 else list(chosen)
        if len(chosen) != len(cells):
            raise UserError(f"The policy gave {len(chosen):,} actions for {len(cells):,} states.")
        codes, values = pd.factorize(pd.Series(chosen))
        places = data.actions.get_indexer([names.tidy_name(value) for value in values])
        if (places < 0).any():
            raise UserError(
                f"The policy chose {names.tidy_name(values[places.argmin()])!r}, which no log has. "
                f"The actions are {', '.join(data.actions[:40])}."
            )
        return np.append(places, -1)[codes]

    return choose
