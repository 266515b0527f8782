"""`Agent`: the same learning as `run`, from Python, across saves and Gymnasium's spaces."""

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from jaxrl_transfer import Agent, Learner, Transitions, UserError, make_learner, make_task, run
from jaxrl_transfer.agent import agent as agent_module
from jaxrl_transfer.interop.gymnasium_agent import agent_for, play
from jaxrl_transfer.loop.rollout import Stream, stream_key

LAKE = {"id": "FrozenLake-v1", "horizon": 8}


class Recorder(Learner):
    """Acts at random, and keeps the last episode as its state."""

    actions: int = 2

    def init(self, key, spec, sources):
        return Transitions.empty(spec, (spec.horizon,))

    def act(self, key, state, obs, h):
        return jax.random.randint(key, (), 0, self.actions)

    def update(self, key, state, episode):
        return episode

    def recommend(self, state):
        return lambda obs, h: 0 * h


def assert_same_leaves(first, second):
    for a, b in zip(*map(jax.tree.leaves, (first, second)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-6)


@pytest.fixture(scope="module")
def lake_runs():
    learner, task = make_learner("bpi-ucbvi"), make_task("gymnasium", **LAKE)
    states, _ = jax.vmap(lambda seed: run(learner, task, seed=seed, episodes=6))(np.array([3, 4]))
    return learner, task, states


def test_an_agent_does_what_run_does_with_the_same_seed(lake_runs):
    learner, task, states = lake_runs
    env, step = task.target, jax.jit(task.target.step)
    known = {"reward_bounds": (0, 1), "features": env.features}
    agent = Agent(learner, horizon=8, states=16, actions=4, seed=4, **known)
    for episode in range(1, 7):
        keys = jax.random.split(stream_key(4, Stream.ENVIRONMENT, episode), 9)
        state, over = env.reset(keys[0])[0], False
        while not over:
            outcome = step(keys[agent.step + 1], state, agent.act(state), agent.step)
            state, _, reward, terminated = outcome
            over = agent.observe(reward, state, terminated)
    assert_same_leaves(agent.state, jax.tree.map(lambda x: x[1], states))


def test_one_seed_of_a_vmapped_run_acts_and_saves(lake_runs, tmp_path):
    learner, task, states = lake_runs
    Agent.from_run(states, learner, task, seed=4, episodes=6, lane=1).save(tmp_path / "agent")
    agent = Agent.load(tmp_path / "agent")
    table = [[agent.recommend(state, step) for state in range(16)] for step in range(8)]
    assert table == states.policy[1].tolist() != states.policy[0].tolist()
    assert (agent.seed, agent.episodes) == (4, 6)
    for lane, message in ((None, "give `lane`"), (2, "no lane 2")):
        with pytest.raises(UserError, match=message):
            Agent.from_run(states, learner, task, episodes=6, lane=lane)


@pytest.mark.parametrize(
    ("learner", "name"), [("ucbvi", "FrozenLake-v1"), ("rwt-dqn", "CartPole-v1")]
)
def test_resuming_and_evaluating_change_nothing(learner, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gymnasium.make(name)
    whole, half, other = (agent_for(env, learner, horizon=20, seed=seed) for seed in (1, 1, 2))
    returns = play(whole, env, 40)
    first = play(half, env, 20)
    play(half, env, 2, learn=False)
    assert not list(tmp_path.iterdir())
    half.save("agent")
    resumed = Agent.load("agent")
    assert [*first, *play(resumed, gymnasium.make(name), 20)] == returns.tolist()
    jax.tree.map(np.testing.assert_array_equal, resumed.state, whole.state)
    play(other, env, 40)
    assert not jax.tree.all(jax.tree.map(np.array_equal, other.state, whole.state))


def test_names_logs_and_a_save_in_the_middle_of_an_episode(tmp_path):
    log = pd.DataFrame(
        [("shop", "wait", 0.1, "shop"), ("shop", "walk", 0, "=1+1"), ("=1+1", "wait", 1, "=1+1")],
        columns=["state", "action", "reward", "next_state"],
    )
    names = {"states": ["=1+1", "shop"], "actions": ["walk", "wait", "sing"]}
    agent = Agent("source-policy", horizon=3, logs=[pd.concat([log] * 50)], **names)
    assert [agent.recommend("shop", step) for step in (0, 2)] == ["walk", "wait"]
    agent.observe_episode(["shop", "shop"], ["wait"], [0.1])
    assert (agent.episodes, agent.act("shop")) == (1, "walk")
    agent.save(tmp_path / "agent")
    loaded = Agent.load(tmp_path / "agent")
    assert not loaded.observe(0, "=1+1") and loaded.act("=1+1") == "wait"

    content = (tmp_path / "agent").read_bytes()
    (tmp_path / "agent").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(UserError, match="damaged"):
        Agent.load(tmp_path / "agent")


def test_storage_grows_without_losing_a_transition(monkeypatch):
    monkeypatch.setattr(agent_module, "FIRST_CAPACITY", 8)
    walk = np.random.default_rng(0).permutation(100)
    log = pd.DataFrame({"state": walk[:20], "action": 0, "reward": 0, "next_state": walk[1:21]})
    agent = Agent("hysrl", horizon=10, states=100, actions=1, logs=[log])
    first = agent.spec.capacity
    for start in (30, 40):
        agent.observe_episode(walk[start : start + 11], [0] * 10, [0] * 10)
    assert agent.spec.capacity > first > 8
    assert agent.state.model.moves.sum((1, 2)).tolist() == [20, 20]


def test_mistakes_are_refused_and_leave_the_episode_as_it_was(tmp_path):
    agent = Agent(Recorder(), horizon=3, states=["a", "b"], actions=2)
    with pytest.raises(UserError, match="Call act"):
        agent.observe(0, "a")
    agent.act("a")
    for call, message in (
        (lambda: agent.observe(np.nan, "b"), "reward must be finite"),
        (lambda: agent.observe(0, "c"), "'c' is not one of the agent's states"),
        (lambda: agent.observe(0, "b", action=2), "action must be at most 1"),
        (lambda: agent.recommend("a", 3), "step must be at most 2"),
        (lambda: agent.observe_episode(["a"], [0], [0]), "one more state"),
        (lambda: Agent(horizon=3, actions=2), "either states"),
        (lambda: Agent(horizon=3, actions=["x", "x"], states=2), "none twice"),
        (lambda: Agent(horizon=3, actions=2, states=2, seed=2**32), "seed"),
    ):
        with pytest.raises(UserError, match=message):
            call()
    agent.observe(2.5, "b", action=1)
    with pytest.raises(UserError, match="call end_episode"):
        agent.act("a")  # a reset that the agent was not told of
    agent.end_episode()
    rows = agent.state
    assert (rows.action[0], rows.reward[0], rows.weight.tolist()) == (1, 2.5, [1, 0, 0])

    agent.save(tmp_path / "agent")
    with pytest.raises(UserError, match="learner of your own"):
        Agent.load(tmp_path / "agent")
    assert_same_leaves(Agent.load(tmp_path / "agent", Recorder()).state, rows)


class Scripted(gymnasium.Env):
    """Shows two observations, then ends in the given way."""

    def __init__(self, space, shown, ending, actions=None):
        self.observation_space, self.shown, self.ending = space, shown, ending
        self.action_space = actions or spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        return self.shown[0], {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.shown[1], 1.0, *self.ending, {}


PAIR = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)])
MIXED = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 9, (1,)))


@pytest.mark.parametrize("ending", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("space", "shown", "last"),
    [
        (spaces.Discrete(3, start=-1), (-1, 1), 2),
        (PAIR, ((0, 0), (2, 1)), 5),
        (spaces.Box(0, 9, (2, 1)), (np.zeros((2, 1)), np.array([[3], [4]])), [3, 4]),
        (MIXED, ({"a": 0, "b": [0]}, {"a": 1, "b": [7]}), [0, 1, 7]),
    ],
)
def test_each_space_and_ending_reaches_the_learner(space, shown, last, ending):
    env = Scripted(space, shown, ending, spaces.MultiDiscrete([1, 2]) if space is PAIR else None)
    agent = agent_for(env, Recorder(), horizon=3)
    assert play(agent, env, 2).tolist() == [1, 1] and agent.episodes == 2
    rows = agent.state
    assert rows.weight.tolist() == [1, 0, 0]
    assert (rows.next_obs[0].tolist(), rows.terminated[0]) == (last, ending[0])


def test_an_environment_that_does_not_fit_is_refused():
    with pytest.raises(UserError, match="discrete actions"):
        agent_for(gymnasium.make("Pendulum-v1"), Recorder())
    with pytest.raises(UserError, match="give a horizon"):
        agent_for(gymnasium.make("CliffWalking-v1"), Recorder())
    agent = agent_for(gymnasium.make("FrozenLake-v1"), Recorder())
    with pytest.raises(UserError, match="but the environment has"):
        play(agent, gymnasium.make("FrozenLake8x8-v1"), 1)
