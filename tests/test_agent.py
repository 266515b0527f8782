"""`Agent`: the same learning as `run`, from Python, across saves and Gymnasium's spaces."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import numpy as np
import pandas as pd
import pytest
import threadpoolctl
from gymnasium import spaces

from jaxrl_transfer import Agent, Learner, Transitions, UserError, make_learner, make_task, run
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

    def diagnostics(self, key, state):
        return {"steps": state.weight.sum()}

    def check_rewards(self, spec, rewards, where):
        if np.any(np.greater(rewards, 100)):
            raise UserError(f"{where} pays too much.")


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


def test_storage_grows_without_losing_a_transition():
    state, successor = np.nonzero(np.arange(24) < np.where(np.arange(100) < 55, 24, 20)[:, None])
    log = pd.DataFrame({"state": state, "action": 0, "reward": 0, "next_state": successor})
    agent = Agent("ucbvi", horizon=10, states=100, actions=1, logs=[log])
    first = agent.spec.capacity
    agent.observe_episode(range(30, 41), [0] * 10, [0] * 10)
    assert agent.spec.capacity > first
    assert agent.state.model.moves.sum((1, 2, 3)).tolist() == [10, len(log)]


def test_the_default_learner_learns_a_large_task_with_no_log():
    """Some empty arrays within a branch make XLA lose the type of the calls to LAPACK."""
    agent = Agent(horizon=2, states=100, actions=2)
    for action in (0, 1):
        agent.observe_episode([7, 8, 9], [action, 0], [action, 0])
    assert agent.recommend(7) == 1


def test_a_whole_log_teaches_what_its_episodes_do():
    rng = np.random.default_rng(0)
    states, rewards = rng.integers(100, size=(150, 11)), rng.random((150, 10))
    one_by_one, at_once = (Agent("ucbvi", horizon=10, states=100, actions=1) for _ in range(2))
    for visited, paid in zip(states, rewards, strict=True):
        one_by_one.observe_episode(visited, [0] * 10, paid)
    columns = {"state": states[:, :-1], "next_state": states[:, 1:], "reward": rewards}
    log = pd.DataFrame({name: x.ravel() for name, x in columns.items()})
    at_once.observe_log(log.assign(action=0, episode=np.arange(1500) // 10))
    assert at_once.episodes == 150 and at_once.spec.capacity > 1024

    def learned(state):
        means = state.model.estimate().expect(0, jax.numpy.arange(100.0))
        return state.starts, state.model.visits, state.model.reward, means

    for a, b in zip(*(jax.jit(learned)(x.state) for x in (one_by_one, at_once)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)
    with pytest.raises(UserError, match="observe_episode"):
        Agent(Recorder(), horizon=10, states=100, actions=1).observe_log(log.assign(action=0))


def test_the_default_learner_prefers_a_target_log_to_its_source():
    def log(better):
        pairs = [(state, action) for state in "ab" for action in "xy"] * 200
        rows = [(s, a, 10.0 * (a == better) + at % 7, s) for at, (s, a) in enumerate(pairs)]
        return pd.DataFrame(rows, columns=["state", "action", "reward", "next_state"])

    agent = Agent(horizon=2, states=["a", "b"], actions=["x", "y"], logs=[log("x")])
    assert agent.learner == make_learner("adaptive") and agent.recommend("a") == "x"
    agent.observe_log(log("y"))
    assert (agent.recommend("a"), agent.act("b"), agent.episodes) == ("y", "y", 400)


def test_open_episodes_get_their_own_late_rewards_across_a_save(tmp_path):
    agent = Agent("ucbvi", horizon=2, states=["a", "b"], actions=["x", "y"])
    starts = {"7": "a", 7: "b", 2**40: "a", None: "b"}
    for name, state in starts.items():
        agent.act(state, allowed=["x" if name == 2**40 else "y"], episode=name)
    for name in starts:
        with pytest.raises(UserError, match="still awaits its outcome"):
            agent.act("a", episode=name)
    assert not agent.observe(5.0, "b", episode=np.int64(2**40))
    agent.save(tmp_path / "agent")
    for each in (copy.deepcopy(agent), Agent.load(tmp_path / "agent"), agent):
        assert each.open_episodes == {"7": 0, 7: 0, 2**40: 1, None: 0}
        each.end_episode()
        with pytest.raises(UserError, match="the episode=ID that act had"):
            each.observe(0.0, "a")
        assert each.observe(3.0, "a", terminated=True, episode=7)
        each.act("b", allowed=["x"], episode=2**40)
        assert each.observe(1.0, "a", truncated=True, episode="7")
        assert each.observe(4.0, "a", episode=2**40)
        assert each.state.model.reward[0, 0].tolist() == [[5, 1], [4, 3]]
        assert each.state.model.endings[0, 0].tolist() == [[0, 0], [0, 1]]
        assert (each.episodes, each.open_episodes) == (3, {})
    with pytest.raises(UserError, match="No episode 7 is open"):
        agent.end_episode(episode=7)

    def serve(name):
        agent.act("a", episode=name)
        agent.observe(0.0, "a", truncated=True, episode=name)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(200)))
    assert (agent.episodes, agent.state.model.visits.sum()) == (203, 204)


def blas_threads():
    return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}


class Slow(Recorder):
    """Its update waits to be let go, as a long plan or a compile would."""

    runs_in_stages = True
    begun, let_go, blas_threads = threading.Event(), threading.Event(), set()

    def update(self, key, state, episode):
        self.blas_threads.update(blas_threads())
        self.begun.set()
        assert self.let_go.wait(60)
        return episode


def test_it_acts_while_another_thread_learns_on_one_blas_thread():
    agent = Agent(Slow(), horizon=1, obs_shape=(1,), actions=2)
    agent.act([0.0])

    def learn():
        with threadpoolctl.threadpool_limits(2, "blas"):
            return agent.observe(1.0, [0.0]) and blas_threads() == {2}

    with ThreadPoolExecutor(1) as pool:
        learning = pool.submit(learn)
        assert Slow.begun.wait(60)
        agent.act([1.0], episode="next"), agent.recommend([1.0])
        assert agent.episodes == 0 and not learning.done()
        Slow.let_go.set()
        assert learning.result() and agent.episodes == 1
    assert Slow.blas_threads == {1}


def test_only_learning_compiles_and_not_for_a_log_of_another_length():
    traced = []

    class Traced(type(make_learner("ucbvi"))):
        def __getattribute__(self, name):
            if name in ("init", "update_many", "act", "recommend"):
                traced.append(name)
            return super().__getattribute__(name)

    def log(rows):
        state, action, after = np.random.default_rng(rows).integers(200, size=(3, rows))
        columns = {"state": state, "action": action % 4, "next_state": after}
        return pd.DataFrame(columns | {"reward": 0.0, "terminated": False})

    def new_agent(rows):
        agent = Agent(Traced(), horizon=3, states=200, actions=4, logs=[log(rows)])
        agent.observe_log(log(rows + 1))
        agent.act(0), agent.recommend(0)
        return agent

    capacity = new_agent(70).spec.capacity
    traced.clear()
    agent = new_agent(90)
    assert traced == []
    agent.observe_log(log(2 * capacity))
    assert agent.spec.capacity > capacity and {"act", "recommend"} <= set(traced)
    traced.clear()
    agent.act(0, episode="next"), agent.recommend(0)
    assert traced == []


def test_open_episodes_draw_their_actions_apart(tmp_path):
    agent = Agent(Recorder(), horizon=3, obs_shape=(2,), actions=2)
    shown = np.zeros(2)
    actions = [agent.act(shown, episode=name) for name in range(100)]
    assert 30 < sum(actions) < 70
    shown += 1  # an environment that reuses its array
    agent.observe(1.0, shown, episode=50)
    agent.save(tmp_path / "agent")
    agent = Agent.load(tmp_path / "agent", Recorder())
    agent.end_episode(episode=50)
    rows = agent.state
    assert (rows.obs[0].tolist(), rows.next_obs[0].tolist()) == ([0, 0], [1, 1])
    assert rows.action[0] == actions[50] and len(agent.open_episodes) == 99


class Ranker(Recorder):
    """Has a first choice of its own, and ranks the actions one way to explore and one to deploy."""

    def act(self, key, state, obs, h):
        return 0 * h

    def preferences(self, key, state, exploring):
        return lambda obs, h: np.array([0.0, 1, 3, 2] if exploring else [0.0, 3, 1, 2])


def test_a_narrowed_decision_is_the_learners_best_among_those_left():
    agent = Agent(Ranker(), horizon=3, states=2, actions=list("abcd"))
    for left, explored, deployed in (("ad", "a", "a"), ("bcd", "c", "b"), ("db", "d", "b")):
        assert agent.act(0, allowed=list(left), episode=left) == explored
        assert agent.recommend(0, allowed=set(left)) == deployed
    unranked = Agent(Recorder(1), horizon=3, states=2, actions=4)
    drawn = [unranked.act(0, allowed=[1, 3], episode=name) for name in range(100)]
    assert 30 < drawn.count(1) == 100 - drawn.count(3) < 70
    for allowed, message in (
        ([], "no allowed action"),
        ([4], "actions, which go from 0 to 3"),
        (np.array([1, 0, 1, 1], np.int8), "flatnonzero"),
        (2, "a list of actions"),
    ):
        with pytest.raises(UserError, match=message):
            unranked.act(0, allowed=allowed)
    assert None not in unranked.open_episodes


def test_declared_masks_hold_in_planning_and_survive_a_save(tmp_path):
    names = {"states": ["a", "b"], "actions": ["x", "y"], "horizon": 2}
    Agent("ucbvi", allowed={"b": ["x"]}, **names).save(tmp_path / "agent")
    agent = Agent.load(tmp_path / "agent")
    # The forbidden pair pays most, so a plan that forgot the mask would head for it.
    for _ in range(3):
        agent.observe_episode(["a", "b", "b"], ["y", "y"], [0, 9])
        agent.observe_episode(["b", "b", "b"], ["x", "x"], [0, 0])
        agent.observe_episode(["a", "a", "a"], ["x", "x"], [1, 1])
    assert (agent.recommend("a"), agent.recommend("b"), agent.act("b")) == ("x", "x", "x")
    for call, message in (
        (lambda: agent.recommend("b", allowed=["y"]), "'b' allows none of these"),
        (lambda: Agent(allowed={"b": []}, **names), "'b' has no allowed action"),
        (lambda: Agent(allowed={"c": ["x"]}, **names), "'c' is not one of"),
        (lambda: Agent(Recorder(), allowed={"b": ["x"]}, **names), "heeds_allowed"),
        (lambda: Agent(horizon=2, obs_shape=(1,), actions=2, allowed={}), "finite set of states"),
    ):
        with pytest.raises(UserError, match=message):
            call()


@pytest.mark.parametrize(
    "sizes",
    [
        {"states": 10**30},
        {"states": range(10**30)},
        {"states": 10**9, "actions": 10**9},
        {"states": 10**6, "horizon": 10**4},
        {"states": 2, "horizon": 10**30},
        {"states": 2, "features": [[10**400], [0]]},
        {"obs_shape": (10**9, 10**9, 10**9)},
        {"obs_shape": (2,), "actions": 2**31 - 1},
    ],
)
def test_absurd_sizes_are_refused(sizes):
    with pytest.raises(UserError, match=r"limit is|must be finite"):
        Agent(**{"horizon": 2, "actions": 2} | sizes)


def test_mistakes_are_refused_and_leave_the_episode_as_it_was(tmp_path):
    agent = Agent(Recorder(), horizon=3, states=["a", "b"], actions=2)
    rich = pd.DataFrame({"state": 0, "action": 0, "reward": [101, 0], "next_state": 0})
    with pytest.raises(UserError, match="Call act"):
        agent.observe(0, "a")
    agent.act("a")
    for call, message in (
        (lambda: agent.observe(np.nan, "b"), "reward must be finite"),
        (lambda: agent.observe(101, "b"), "The target pays too much"),
        (lambda: agent.observe_episode(["a", "a"], [0], [101]), "The target pays too much"),
        (lambda: Agent(Recorder(), horizon=3, states=1, actions=1, logs=rich), "DataFrame pays"),
        (lambda: agent.observe(0, "c"), "'c' is not one of the agent's states"),
        (lambda: agent.observe(0, "b", action=2), "actions, which go from 0 to 1"),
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
    assert agent.diagnostics == {"steps": 1}

    agent.save(tmp_path / "agent")
    with pytest.raises(UserError, match="learner of your own"):
        Agent.load(tmp_path / "agent")
    assert_same_leaves(Agent.load(tmp_path / "agent", Recorder()).state, rows)


class Scripted(gymnasium.Env):
    """Shows two observations, then ends in the given way."""

    def __init__(self, space, shown=(0, 0), ending=(True, False), actions=None, info=None):
        self.observation_space, self.shown, self.ending = space, shown, ending
        self.action_space, self.info = actions or spaces.Discrete(2, start=5), info or {}
        self.taken = []

    def reset(self, *, seed=None, options=None):
        return self.shown[0], self.info

    def step(self, action):
        assert self.action_space.contains(action)
        self.taken.append(action)
        return self.shown[1], 1.0, *self.ending, {}


ONE = spaces.Discrete(1)
PAIR = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2)])
MIXED = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 9, (1,)))
NESTED = spaces.Dict(a=spaces.MultiDiscrete([3], start=[-1]), b=spaces.Discrete(2))


@pytest.mark.parametrize("ending", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("space", "shown", "last"),
    [
        (spaces.Discrete(6, start=-1), (-1, 1), 2),
        (PAIR, ((0, 0), (2, True)), 5),
        (NESTED, ({"a": [0], "b": 0}, {"b": 0, "a": np.array([1])}), 4),
        (spaces.MultiBinary([1, 2]), (np.zeros((1, 2), np.int8), np.array([[1, 0]], np.int8)), 2),
        (spaces.Box(0, 9, (2, 1)), (np.zeros((2, 1)), np.array([[3], [4]])), [3, 4]),
        (MIXED, ({"a": 0, "b": [0]}, {"a": 1, "b": [7]}), [0, 1, 7]),
    ],
)
def test_each_space_and_ending_reaches_the_learner(space, shown, last, ending):
    env = Scripted(space, shown, ending)
    agent = agent_for(env, Recorder(), horizon=3)
    assert play(agent, env, 2).tolist() == [1, 1] and agent.episodes == 2
    rows = agent.state
    assert rows.weight.tolist() == [1, 0, 0]
    assert (rows.next_obs[0].tolist(), rows.terminated[0]) == (last, ending[0])


@pytest.mark.parametrize(
    ("space", "levels"),
    [
        (spaces.MultiDiscrete([2, 2], np.int8, start=[-1, 3]), None),
        (spaces.MultiBinary(2), None),
        (spaces.Tuple([spaces.Discrete(2, start=1), spaces.MultiBinary(1)]), None),
        (spaces.Dict(b=spaces.Discrete(2), a=spaces.Discrete(2)), None),
        (spaces.Box(-0.3, 0.7, (2,)), 2),
    ],
)
def test_every_action_is_one_of_the_environments_own(space, levels, tmp_path):
    env = Scripted(ONE, actions=space)
    agent_for(env, Recorder(4), horizon=3, action_levels=levels).save(tmp_path / "agent")
    agent = Agent.load(tmp_path / "agent", Recorder(4))
    play(agent, env, 30)
    assert len({str(action) for action in env.taken}) == 4
    assert space.contains(agent.act(0))
    agent.observe(0, 0, True, action=env.taken[0])
    first = Scripted(ONE, actions=space)
    play(numbered := Agent(Recorder(4), horizon=3, states=1, actions=4), first, 1)
    assert agent.state.action[0] == numbered.state.action[0]


class Reader(Recorder):
    """Keeps its source's rows as its state."""

    def init(self, key, spec, sources):
        return sources


def logged(env, rows, columns=("state", "action", "next_state"), **options):
    log = pd.DataFrame(rows, columns=list(columns)).assign(reward=0.0)
    rows = agent_for(env, Reader(), horizon=3, logs=[log], **options).state
    return np.stack([rows.obs[0], rows.action[0], rows.next_obs[0]], 1).tolist()


def test_logs_hold_the_environments_own_values():
    assert logged(Scripted(spaces.Discrete(3, start=1)), [(3, 5, 1)]) == [[2, 0, 0]]
    own = {"state": "was", "action": "did", "next_state": "then"}
    log = pd.DataFrame({"was": ["b"], "did": 1, "reward": 0.0, "then": "a"})
    rows = Agent(Reader(), horizon=3, states=["a", "b"], actions=2, logs=log, columns=own).state
    assert (rows.obs, rows.action, rows.next_obs) == (1, 1, 0)
    pairs = Scripted(PAIR, actions=spaces.MultiDiscrete([2, 3], start=[1, -1]))
    apart = "state_0", "state_1", "action", "next_state_0", "next_state_1"
    assert (
        logged(pairs, [((2, np.int64(0)), (2, -1), (0, True))])
        == logged(pairs, [(2, 0, "[ 2 -1]", 0, 1)], apart)
        == logged(pairs, [(4, 3, 1)])
        == [[4, 3, 1]]
    )
    with pytest.raises(UserError, match=r"row 1 .*'state'.*\(3, 0\)"):
        logged(pairs, [((2, 0), 0, (0, 0)), ((3, 0), 0, (0, 0))])

    def torques(*actions):
        env = Scripted(spaces.Discrete(3), actions=spaces.Box(-2, 2, (1,)))
        rows = logged(env, [(at, x, 0) for at, x in enumerate(actions)], action_levels=3)
        return [action for _, action, _ in rows]

    assert torques(2.4, -1.2, 1e-5) == torques(2, -2, 0) == torques(2, 0, 1) == [2, 0, 1]
    with pytest.raises(UserError, match="or their numbers from 0"):
        torques(0, 2)


class Corridor(gymnasium.Env):
    """Going on pays 1 in the third state. Each state has a third action, never allowed."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)
    mask = np.array([1, 1, 0], np.int8)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return 0, {"action_mask": self.mask}

    def step(self, action):
        assert action != 2
        reward, self.at = float(self.at == 2 and action == 1), min(self.at + action, 2)
        return self.at, reward, False, False, {"action_mask": self.mask}


def test_an_optimist_plans_with_the_masks_that_it_has_seen(tmp_path):
    agent = agent_for(Corridor(), "ucbvi", horizon=3)
    play(agent, Corridor(), 2)
    agent.save(tmp_path / "agent")
    agent = Agent.load(tmp_path / "agent")
    assert play(agent, Corridor(), 60)[-20:].mean() > 0.8
    assert agent.state.spec.allowed.tolist() == [[True, True, False]] * 3
    assert play(agent, Corridor(), 1, learn=False) == 1
    agent.observe_allowed(1, [2])
    assert agent.state.spec.allowed.sum(1).tolist() == [2, 3, 2]


@pytest.mark.parametrize(
    ("space", "info", "taken"),
    [
        (spaces.Discrete(4, start=5), {"action_mask": np.array([0, 0, 1, 0], np.int8)}, "7"),
        (spaces.Discrete(4), {"admissible_actions": [3]}, "3"),
        (spaces.MultiDiscrete([2, 2]), {"action_mask": ([0, 1], [1, 0])}, "[1 0]"),
    ],
)
def test_play_keeps_to_each_kind_of_mask(space, info, taken):
    env = Scripted(ONE, actions=space, info=info)
    agent = agent_for(env, Recorder(4), horizon=3)
    play(agent, env, 5), play(agent, env, 1, learn=False)
    assert {str(action) for action in env.taken} == {taken}
    env.info = {"action_mask": [1, 1, 1]}
    with pytest.raises(UserError, match="action_mask=False"):
        play(agent, env, 1)


def test_an_environment_that_does_not_fit_is_refused():
    lake = gymnasium.make("FrozenLake-v1")
    agent = agent_for(lake, Recorder())
    limited = gymnasium.wrappers.TimeLimit(gymnasium.wrappers.TimeLimit(Scripted(ONE), 3), 9)
    assert agent_for(limited, Recorder()).spec.horizon == 3
    for call, message in (
        (lambda: agent_for(gymnasium.make("Pendulum-v1"), "rwt-dqn"), "action_levels"),
        (lambda: agent_for(gymnasium.make("CliffWalking-v1")), "give a horizon"),
        (lambda: agent_for(lake, horizon=101), "stops after 100 steps"),
        (lambda: agent_for(gymnasium.make_vec("FrozenLake-v1", 2)), "vector environment"),
        (lambda: agent_for(Scripted(ONE, actions=spaces.MultiBinary(60)), horizon=2), "limit"),
        (lambda: agent_for(Scripted(spaces.Discrete(2**60)), horizon=2), "limit"),
        (lambda: play(agent, gymnasium.make("FrozenLake8x8-v1"), 1), "but the environment has"),
        (lambda: play(agent, lake, 10**30), "episodes must be"),
    ):
        with pytest.raises(UserError, match=message):
            call()
