import re

import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_transfer import Env, Spec, TabularMDP, make_learner, make_task, testing
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.loop.sources import Uniform


class Line(Env):
    """Walk right, at a cost, to a prize that ends the episode. Observations are badly scaled."""

    cost: float

    @property
    def spec(self):
        return Spec(4, 2, obs_shape=(2,))

    def reset(self, key):
        return jnp.zeros(()), jnp.array([1e6, 7.0])

    def step(self, key, state, action, h):
        state = state + action
        obs = jnp.array([1e6 + 1e3 * state, 7.0])
        return state, obs, (state == 3) - self.cost * action, state == 3


def staged_task():
    """The rewarding action, and where each action leads, change from step to step."""
    rng = np.random.default_rng(3)
    transitions = rng.dirichlet(np.full(3, 0.3), size=(2, 3, 3, 2))
    rewards = rng.normal(size=(3, 3, 2))
    target, source = (
        TabularMDP.from_dense(3, moves, rewards + shift, np.full(3, 1 / 3), width=3)
        for moves, shift in ((transitions[0], 0), (transitions.mean(0), np.array([1.0, -1.0])))
    )
    return FixedTask(target, stack([source]))


LINE = FixedTask(Line(0.1), stack([Line(0.5)]))
SMALL = {"updates": 4, "batch_size": 16, "learning_rate": 0.01}
DQN = {"hidden": [16], "correction_hidden": [], "ratio": "one", **SMALL}
TRIALS = {  # settings, task, and the gap allowed: the kernel learner must reach the optimum
    "rwt-kernel": ({}, staged_task, 1e-4),
    "rwt-tabular": ({}, staged_task, 0.05),
    "rwt-dqn": (DQN, lambda: LINE, None),
}


@pytest.fixture(scope="module", params=TRIALS)
def trial(request):
    settings, task, gap = TRIALS[request.param]
    learner, exact = make_learner(request.param, **settings), request.param != "rwt-dqn"
    return testing.Trial(learner, task(), Uniform(15), 1000, gap, full_precision=exact, seeds=24)


@pytest.mark.parametrize("check", testing.CHECKS)
def test_contract(trial, check):
    if check is testing.solves_the_task and trial.run.task is LINE:
        assert trial.play(400)[1]["value"][0] == pytest.approx(0.7, abs=1e-4)  # it has no gap
    else:
        check(trial)


def test_a_cpu_gets_no_batch_of_factorisations():
    """Two at once can hang the process: see `unbatched_on_cpu`."""
    trial = testing.Trial(make_learner("rwt-kernel"), make_task("smooth-grid", size=3))
    text = trial.two_lanes.lower(lowering_platforms=("cpu",)).as_text()
    assert set(re.findall(r'@lapack_.*num_batch_dims = "(\d+)"', text)) == {"0"}
