"""Random problems for tuning and ablating `adaptive`, none of which is a case of the shift suite.

Each number draws another problem of its kind: other parameters, or another map. They come in three
shapes, and the constants are traced, so that three programs serve any number of trials.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxrl_transfer as jt
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.core.runtime import jitted
from jaxrl_transfer.envs.tabular_mdp import TabularMDP
from jaxrl_transfer.learners.adaptive.learner import Adaptive
from jaxrl_transfer.loop.run import Run
from jaxrl_transfer.ops.mixture.tuning import Tuning

Generator = np.random.Generator
STATES, HORIZON = 24, 14
HEIGHT, WIDTH = 4, 5
EPISODES = 500
TUNING, HELD_OUT = 1000, 100_000
"""The first numbers of the problems that are tuned on, and of those that are not."""


class Tunable(Adaptive):
    """`adaptive` with its constants as leaves."""

    constants: Any = None

    @property
    def tuning(self) -> Tuning:
        return self.constants


def with_constants(transfer: bool, **changes: float) -> Tunable:
    settings = {name: changes.pop(name) for name in ("optimism", "patience") if name in changes}
    return Tunable(transfer=transfer, constants=Tuning(**changes), **settings)


def built(name: str, rng: Generator, **settings: Any) -> FixedTask:
    task = jt.make_task(name, **settings)
    target, sources = jitted(type(task).build)(task, jax.random.key(rng.integers(2**31)))
    return jax.tree.map(np.asarray, FixedTask(target, sources))


def padded(name: str, rng: Generator, **settings: Any) -> FixedTask:
    """A built-in task with four actions, of which the spare are barred, and `STATES` outcomes."""

    def pad(mdp: Any) -> TabularMDP:
        *leading, actions, outcomes = mdp.successor.shape
        spare = [(0, 0)] * len(leading) + [(0, 4 - actions), (0, STATES - outcomes)]
        names = "successor", "probability", "reward", "terminated"
        tables = {name: np.pad(getattr(mdp, name), spare) for name in names}
        tables["probability"][..., actions:, 0] = 1
        zero = np.zeros(leading[:-2], np.float32)
        return mdp.replace(
            **tables,
            allowed=np.broadcast_to(np.arange(4) < actions, (*zero.shape, STATES, 4)),
            features=zero[..., None, None] + np.arange(STATES, dtype=np.float32)[:, None],
            reward_noise=zero if mdp.reward_noise is None else mdp.reward_noise,
        )

    task: Any = built(name, rng, horizon=HORIZON, **settings)
    return FixedTask(pad(task.target), pad(task.sources))


def random_task(rng: Generator, **settings: float) -> FixedTask:
    return padded("random-mdp", rng, states=STATES, successors=int(rng.integers(2, 5)), **settings)


def operation(name: str, size: dict[str, int], rng: Generator, **ends: tuple[float, ...]) -> Any:
    """The source is near one of each parameter's `ends`, and the target near the other."""
    settings, order = {}, rng.permutation(2)
    for key, pair in ends.items():
        settings[key], settings[f"source_{key}"] = (
            pair[i] * rng.uniform(0.85, 1.15) for i in order
        )
    return padded(name, rng, **size, **settings)


def grid(success: float, stuck: Any, pays: Any, ends: bool, turn: int = 0) -> TabularMDP:
    """Start at the top left. The cells that are `stuck` hold for ever, or end the episode."""
    count = HEIGHT * WIDTH
    cells = np.indices((HEIGHT, WIDTH)).reshape(2, -1).T
    ahead = (cells[:, None] + [(0, -1), (1, 0), (0, 1), (-1, 0)]).clip(0, (HEIGHT - 1, WIDTH - 1))
    successor = np.vstack([ahead @ (WIDTH, 1), [count] * 4])
    successor[stuck], successor[count - 1] = np.array(stuck, int)[:, None], count
    aside = (np.arange(4) - np.arange(4)[:, None] - turn) % 4
    chance = np.array([success, (1 - success) / 2, 0, (1 - success) / 2])[aside]
    successor = successor[:, None]
    return TabularMDP.create(
        24,
        successor,
        chance,
        pays[successor] if ends else pays[:, None, None],
        np.arange(count + 1) == 0,
        ends & np.isin(successor, [*stuck, count - 1]),
        reward_bounds=(pays.min(), pays.max()),
        features=np.vstack([cells, (HEIGHT, WIDTH)]),
    )


def room(rng: Generator, change: str) -> FixedTask:
    """Traps, a cell that pays a little at every step, and a way out that pays once."""
    prize, other = rng.choice([8, 9, 12, 13, 14, 16, 17], 2, replace=False)
    moves = np.abs(np.arange(20) // WIDTH - prize // WIDTH) + np.abs(np.arange(20) % 5 - prize % 5)
    traps = list(rng.permutation(np.flatnonzero(moves[:19] == 1))[:2])
    pays, moved = np.zeros((2, 21))
    pays[[6, prize, 19]] = moved[[6, other, 19]] = 0.02, rng.uniform(0.1, 0.2), 1
    success = rng.uniform(0.9, 0.97)
    target, source = {
        "same": ((success, traps, pays), (success, traps, pays, False)),
        "traps": ((success, traps, pays), (success, [], pays, False)),
        "opened": ((success, [], pays), (success, [*traps, prize - 1], pays, False)),
        "moved": ((success, traps, pays), (success, traps, moved, False)),
        "slip": ((success - 0.2, traps, pays), (success, traps, pays, False)),
        "turned": ((success, traps, pays), (success, traps, pays, False, 1)),
    }[change]
    return FixedTask(grid(*target, False), stack([grid(*source)]))


def lake(rng: Generator, success: float, new_holes: int = 0) -> FixedTask:
    holes = list(rng.choice([3, 6, 8, 10, 12, 16], 3 + new_holes, replace=False))
    pays = np.eye(21)[19]
    return FixedTask(grid(success, holes, pays, True), stack([grid(0.85, holes[:3], pays, True)]))


def ledge(rng: Generator) -> FixedTask:
    """Each step costs 1, and one into a pit much more. The ground turns slippery."""
    pays = np.full(21, -1.0)
    pays[rng.choice([7, 11, 13, 16, 17], 3, replace=False)] = -rng.uniform(30, 100)
    return FixedTask(grid(rng.uniform(0.4, 0.6), [], pays, True), stack([grid(1, [], pays, True)]))


def chain(rng: Generator) -> FixedTask:
    return built("chain", rng, states=7, horizon=22, success=rng.uniform(0.3, 0.5))


KINDS: dict[str, Callable[[Generator], FixedTask]] = {
    "markdown": lambda rng: operation(
        "markdown", {"stock": STATES - 1}, rng, demand=(1.2, 2.2), sensitivity=(3.0, 1.5)
    ),
    "replacement": lambda rng: operation(
        "replacement", {"states": STATES}, rng, wear=(1.2, 2.4), breakdown=(80, 250)
    ),
    "inventory": lambda rng: operation(
        "inventory", {"shelf": STATES - 1, "most_order": 3}, rng, demand=(1.2, 2.4), price=(10, 12)
    ),
    "staffing": lambda rng: operation("staffing", {"room": STATES - 1}, rng, arrivals=(2.5, 5.5)),
    "fishery": lambda rng: operation("fishery", {"capacity": STATES - 1}, rng, growth=(0.3, 0.7)),
    "subscriptions": lambda rng: operation(
        "subscriptions", {"market": STATES - 1}, rng, churn=(0.08, 0.25)
    ),
    "random-same": lambda rng: random_task(rng, redrawn=0.0),
    "random-few": lambda rng: random_task(rng, redrawn=0.15),
    "random-most": lambda rng: random_task(rng, redrawn=rng.uniform(0.5, 1)),
    "random-noisy": lambda rng: random_task(rng, redrawn=0.15, reward_noise=0.2),
    "random-shifted": lambda rng: random_task(rng, redrawn=0.0, common_shift=-1, action_shift=0.2),
    **{
        f"room-{change}": functools.partial(room, change=change)
        for change in ("same", "traps", "opened", "moved", "slip", "turned")
    },
    "lake-far": lambda rng: lake(rng, rng.uniform(0.35, 0.45)),
    "lake-near": lambda rng: lake(rng, rng.uniform(0.6, 0.7)),
    "lake-holes": lambda rng: lake(rng, 0.85, 1),
    "ledge": ledge,
    "chain": chain,
    "reservoir": lambda rng: operation("reservoir", {"capacity": STATES - 1}, rng, inflow=(1, 2.2)),
    "bidding": lambda rng: operation("bidding", {"budget": STATES - 1}, rng, rival=(2, 4)),
    "dosing": lambda rng: operation("dosing", {"most": STATES - 1}, rng, clearance=(0.12, 0.3)),
    "pests": lambda rng: operation("pests", {"most": STATES - 1}, rng, breeding=(0.2, 0.7)),
}
ALONE = "markdown", "inventory", "random-few", "room-traps", "lake-near", "ledge", "chain"
"""The kinds that are also played with no source, so that `transfer = false` is tuned too."""
ROWS = [(kind, True) for kind in KINDS] + [(kind, False) for kind in ALONE]


@functools.cache
def problem(kind: str, number: int) -> FixedTask:
    rng = np.random.default_rng([number, *kind.encode()])
    return jax.tree.map(np.asarray, KINDS[kind](rng))


def _loss(run: Run, episodes: Any) -> Any:
    scores = run.advance(run.start(1024), np.int32(0), episodes, episodes[None], 1024)[2]
    return scores["regret"][0] + episodes * scores["gap"][0]


def loss(learner: Any, kind: str, numbers: range) -> np.ndarray:
    """The regret of learning, and then of playing the recommended policy for as long again.

    It is on each of these problems, whose number is also its run's seed.
    """
    source = jt.make_source("every-pair", samples=200)
    runs = (Run(learner, problem(kind, number), source, number) for number in numbers)
    return np.array([jitted(_loss)(run, np.int32(EPISODES)) for run in runs])
