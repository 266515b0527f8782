"""Each RWT learner under the compiler options that users get."""

import flax.linen as nn
import optax
import pytest
from test_rwt_contract import LINE, SMALL

from jaxrl_transfer import Agent, UserError, make_learner, testing
from jaxrl_transfer.loop.sources import Uniform

OPTIMISED = True


def test_adam_on_tables_reaches_the_optimum():
    learner = make_learner("rwt-tabular", method="adam", source_rounds=5, **SMALL)
    testing.solves_the_task(testing.Trial(learner, source=Uniform(10)))


def test_the_default_kernel_learner_on_repeated_and_badly_scaled_vectors():
    trial = testing.Trial(make_learner("rwt-kernel", landmarks=8), LINE, Uniform(30))
    _, scores = trial.play(40, capacity=512)
    assert not scores["failed"][0] and scores["value"][0] == pytest.approx(0.7, abs=1e-4)


def test_a_network_and_optimiser_of_ones_own_learn_and_must_be_given_again_to_load(tmp_path):
    own = {"network": nn.Dense(2, kernel_init=nn.initializers.zeros), "optimiser": optax.sgd(0.1)}
    learner = make_learner("rwt-dqn", updates=16, batch_size=16, **own)
    agent = Agent(learner, horizon=1, states=2, actions=2)
    for state, action in [(0, 0), (0, 1), (1, 0), (1, 1)] * 3:
        agent.observe_episode([state, state], [action], [1e4 * (action != state) - 1e6])
    agent.save(tmp_path / "agent")
    with pytest.raises(UserError, match="Pass it as `learner`"):
        Agent.load(tmp_path / "agent")
    loaded = Agent.load(tmp_path / "agent", learner)
    assert [loaded.recommend(state) for state in (0, 1)] == [1, 0]
