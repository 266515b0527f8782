"""`Simulator` and continuous actions, on a cart whose best policy is known."""

import functools

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer.agent.simulators import simulation_for
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.interop.gymnasium_agent import agent_for, play, record
from jaxrl_transfer.logs.source import collect_logs
from jaxrl_transfer.loop.run import Run

OPTIMISED = True
H, RANGES = 12, {"gain": (-2, 2)}
SMALL = {"hidden": [16, 16], "draws": 2, "landmarks": 8, "memory": 4096, "rounds": 30}
LEARNER = jt.make_learner("residual", **SMALL)


class Cart:
    """It has only `reset` and `step`. A push from 0 to 10 is at rest at 5, and x is near 100."""

    def __init__(self, gain=1.0, wind=0.0, goal=100.0):
        self.gain, self.wind, self.goal = gain, wind, goal

    def reset(self, seed=None):
        self.x = np.random.default_rng(seed).uniform(99, 101, 1)
        return self.x.copy(), {}

    def step(self, action):
        self.x = self.x + 0.1 * self.gain * (action - 5) + self.wind
        return self.x.copy(), -abs(self.x[0] - self.goal), False, False, {}


class Real(Cart, gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), float)
    action_space = gymnasium.spaces.Box(0, 10, (1,))

    def best(self, obs):
        return np.clip(5 + (self.goal - obs - self.wind) / (0.1 * self.gain), 0, 10)


class PureCart(jt.Env):
    gain: float = 1.0

    @property
    def spec(self):
        return jt.Spec(H, obs_shape=(1,), action_bounds=([0], [10]))

    def reset(self, key):
        x = jax.random.uniform(key, (1,), minval=99, maxval=101)
        return x, x

    def step(self, key, x, action, h):
        x = x + 0.1 * self.gain * (action - 5) + jnp.where(self.gain > 1.5, jnp.nan, 0)
        return x, x, -jnp.abs(x[0] - 100), False


def set_obs(env, obs):
    env.x = obs


def trained(real, simulator, episodes=1, learner=LEARNER, **options):
    agent = agent_for(real, learner, horizon=H, simulator=simulator, **options)
    play(agent, real, episodes)
    return agent


def shortfall(agent, real):
    """Against the best policy, from the same starts. Doing nothing falls short by about 6."""
    best, own = (record(real, x, 20, horizon=H).reward.sum() / 20 for x in (real.best, agent))
    return best - own


@functools.cache
def reversed_cart():
    return trained(Real(-1.2), jt.Simulator(Cart, RANGES))


def test_one_real_episode_finds_a_reversed_motor():
    agent = reversed_cart()
    assert agent.diagnostics["fitted_gain"] == pytest.approx(-1.2, abs=0.15)
    assert shortfall(agent, Real(-1.2)) < 0.7
    action = agent.recommend([0.0])
    assert action.shape == (1,) and Real.action_space.contains(action)


@pytest.mark.parametrize("setter", [set_obs, None])
def test_what_the_ranges_leave_out_is_corrected(setter):
    real = Real(1.0, wind=0.35)
    simulator = jt.Simulator(Cart, {"gain": (0.5, 2)}, setter)
    corrected = trained(real, simulator, 2)
    assert shortfall(corrected, real) < 1 and corrected.diagnostics["model_error"] < 0.2
    if setter:
        fitted = trained(real, simulator, 2, LEARNER.replace(transfer="fitted"))
        assert shortfall(fitted, real) > 1.5 and fitted.diagnostics["model_error"] > 0.4


def test_a_changed_reward_is_followed():
    real = Real(goal=101.0)
    assert shortfall(trained(real, jt.Simulator(Cart, RANGES), 3), real) < 3  # the old goal: 11


def test_a_simulator_that_fails_for_some_parameters_costs_no_real_data():
    class Fragile(Cart):
        def __init__(self, gain):
            super().__init__(np.nan if gain > 1.5 else gain)
            if -0.3 < gain < 0.3:
                raise ZeroDivisionError

        def step(self, action):
            if self.gain < -1.15:  # where the real one is
                raise FloatingPointError
            return super().step(action)

    with pytest.warns(UserWarning, match="The simulator raised"):
        agent = trained(Real(-1.3), jt.Simulator(Fragile, RANGES))
    assert agent.state.samples == H and shortfall(agent, Real(-1.3)) < 1.5


def test_an_interrupted_plan_loses_no_episode():
    interruptions = []

    def make(gain):
        if interruptions:
            raise interruptions.pop()
        return Cart(gain)

    agent = trained(Real(), jt.Simulator(make, RANGES), 0)
    interruptions.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        play(agent, Real(), 1)
    agent.end_episode()
    assert agent.episodes == 1 and agent.state.samples == H


def test_real_returns_overrule_a_simulator_that_is_wrong():
    real, rng = Real(), np.random.default_rng(0)
    noisy = lambda obs: real.best(obs) if rng.random() < 0.8 else rng.uniform(0, 10, 1)  # noqa: E731
    wrong = jt.Simulator(functools.partial(Cart, goal=102.0), RANGES)
    learner = LEARNER.replace(transfer="fitted", exploration=0.1)
    agent = trained(real, wrong, 5, learner, logs=[record(real, noisy, 60, horizon=H)])
    found = agent.diagnostics
    assert found["recommends_rule"] and found["real_episodes"] >= 2
    assert found["real_return"] == found["rule_return"] > -2 and shortfall(agent, real) < 0.7


def test_a_saved_agent_acts_without_its_simulator_and_plans_with_it(tmp_path):
    agent, real, path = reversed_cart(), Real(-1.2), tmp_path / "agent"
    agent.save(path)
    alone, whole = jt.Agent.load(path), jt.Agent.load(path, simulator=jt.Simulator(Cart, RANGES))
    assert alone.recommend([100.3]) == agent.recommend([100.3])
    assert alone.diagnostics["fitted_gain"] == agent.diagnostics["fitted_gain"]
    with pytest.warns(UserWarning, match="without its simulator"):
        play(alone, real, 1)
    assert alone.state.samples == 2 * H
    again = trained(real, jt.Simulator(Cart, RANGES), 2)
    play(whole, real, 1)
    jax.tree.map(np.testing.assert_array_equal, whole.state, again.state)
    with pytest.raises(jt.UserError, match="other ranges"):
        jt.Agent.load(path, simulator=jt.Simulator(Cart, {"gain": (0, 1)}))


def test_planning_tells_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("jaxrl_transfer.core.progress.QUIET_SECONDS", 0)
    trained(Real(), jt.Simulator(Cart, RANGES), 0)
    assert "Planning: 2 of " in capsys.readouterr().err


def test_a_simulator_in_jax_serves_an_agent():
    agent = trained(Real(-1.2), jt.Simulator(PureCart, RANGES, lambda env, obs: obs))
    assert shortfall(agent, Real(-1.2)) < 0.7


TASK = FixedTask(PureCart(-1.2), jt.stack([PureCart(1.0)]))
SOURCE = jt.make_source("simulator", ranges=RANGES)


def test_a_run_with_a_simulator_is_one_pure_program():
    def run(seed):
        return jt.run(LEARNER, TASK, SOURCE, seed=seed, episodes=1)[1]

    traced = jax.jit(jax.vmap(run)).trace(jnp.arange(2))
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert traced.out_info["fitted_gain"].shape == (2, 1)


@pytest.mark.slow
def test_a_sweep_runs_the_arms_and_gives_their_agents(tmp_path):
    arms = "residual", "fitted", "randomised", "nominal"
    task = {"id": "Pendulum-v1", "horizon": 10, "target": {"g": 4.0}, "sources": [{}]}
    config = {
        "seeds": 2,
        "episodes": 1,
        "task": {"name": "gymnax", **task},
        "source": {"collect": "simulator", "ranges": {"g": [2, 12]}},
        "learners": {x: {"name": "residual", "transfer": x, **SMALL} for x in arms},
    }
    results = jt.run_sweep(config, tmp_path)
    assert np.isfinite(results.curves["value"]).all()
    assert results.agent("fitted", 1).diagnostics["fitted_g"] == pytest.approx(4, abs=1)
    assert results.agent("nominal", 1).recommend([1, 0, 0]).shape == (1,)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"])
def test_a_gymnax_state_is_found_from_its_observation(name):
    env, key = jt.make_task("gymnax", id=name, horizon=5).target, jax.random.key(3)

    @jax.jit
    def next_observations():
        action = jnp.ones(env.spec.action_shape, int if env.spec.num_actions else float)
        state, obs, *_ = env.step(key, env.reset(key)[0], action, 0)
        return [env.step(key, x, action, 1)[1] for x in (state, env.state_at(obs))]

    np.testing.assert_allclose(*next_observations(), atol=1e-5)


def test_gymnax_is_a_simulator_with_its_parameters():
    def make(force_mag):
        env, params = gymnax.make("CartPole-v1")
        return env, params.replace(force_mag=force_mag)

    simulator, spec = jt.Simulator(make, {"force_mag": (-10, 10)}), jt.Spec(9, 2, obs_shape=(4,))
    simulation, key = simulation_for(simulator, spec, spec.states, spec.actions), jax.random.key(0)

    @jax.jit
    def speeds():
        copies = simulation.open(key, jnp.array([[-1.0], [0.5]]))[0]
        copies = simulation.set_obs(copies, jnp.zeros((2, 4)))
        return simulation.step(key, copies, jnp.ones(2, int))[1][:, 1]

    np.testing.assert_allclose(speeds(), [-0.1951, 0.0976], atol=1e-4)  # from its equations


class Steady(jt.Learner):
    """Always pushes with 7, and keeps its sources and its last episode."""

    takes_continuous_actions = True

    def init(self, key, spec, sources):
        return sources, jt.Transitions.empty(spec, (spec.horizon,))

    def act(self, key, state, obs, h):
        return jnp.full(state[1].action.shape[1:], 7.0)

    def update(self, key, state, episode):
        return state[0], episode

    def recommend(self, state):
        return functools.partial(self.act, None, state)


def test_continuous_actions_pass_through_logs_agents_and_files(tmp_path):
    log = record(Real(), None, 3, horizon=H)
    assert len(log) == 3 * H and np.allclose(
        log.next_state_0 - log.state_0, (log.action_0 - 5) / 10
    )
    options = {"horizon": H, "obs_shape": (1,), "action_bounds": (0, 10)}
    agent = jt.Agent(Steady(), logs=[log], **options)
    np.testing.assert_allclose(agent.state[0].action[0], log.action_0)
    assert agent.act([100.0]) == 7
    agent.observe(0.0, [101.0], action=2.5)
    agent.act([101.0])
    agent.save(tmp_path / "agent")
    agent = jt.Agent.load(tmp_path / "agent", Steady())
    with pytest.raises(jt.UserError, match=r"outside its bounds, 0.0 to 10.0"):
        agent.observe(0.0, [102.0], action=11)
    agent.observe(0.0, [102.0], True)
    assert agent.state[1].action[:2].tolist() == [2.5, 7]
    with pytest.raises(jt.UserError, match="outside the bounds"):
        jt.Agent(Steady(), logs=[log.assign(action_0=log.action_0 + 5)], **options)


def test_continuous_actions_pass_through_runs():
    log = collect_logs(TASK, jt.make_source("uniform", episodes=20))[0]
    assert 0 < log.action_0.min() < 1 and 9 < log.action_0.max() < 10
    state, scores = jt.run(Steady(), TASK, jt.make_source("logs", logs=[log]), episodes=1)
    np.testing.assert_allclose(state[0].action[0, :, 0], log.action_0)
    np.testing.assert_allclose(state[1].next_obs - state[1].obs, -0.24, atol=1e-4)
    assert not scores["failed"].any()


def test_mistakes_are_named():
    def agent(make=Cart, ranges=RANGES, learner=None, setter=None):
        agent_for(Real(), learner, horizon=H, simulator=jt.Simulator(make, ranges, setter))

    def start(**source):
        source = jt.make_source("simulator", **source).load(TASK)
        jax.eval_shape(lambda: Run(LEARNER, TASK, source, 0).start(8))

    one = Cart()
    for call, message in (
        (lambda: agent(one), "make must be a function"),
        (lambda: agent(ranges={"gain": (2, 1)}), "low below high"),
        (lambda: agent(ranges={"gain": (0, np.inf)}), "must be finite"),
        (lambda: agent(ranges={"gain": 1}), r"ranges.gain must be \[a number, a number\]"),
        (lambda: agent(ranges={"gian": (0, 1)}), "Did you mean 'gain'"),
        (lambda: agent(lambda **x: Cart(**x), {"mass": (0, 1)}), "failed with all.*'mass'"),
        (lambda: agent(lambda gain: one), "the same one twice"),
        (lambda: agent(lambda gain: "Cart"), "must give a Gymnasium environment"),
        (lambda: agent(setter=lambda env, obs: env.state), "no attribute 'state'"),
        (lambda: agent(lambda gain: gymnasium.make("CartPole-v1")), r"actions \(2\)"),
        (lambda: agent(lambda gain: gymnasium.make("Pendulum-v1")), r"actions \(\[-2"),
        (lambda: agent(lambda gain: PureCart(float(gain))), "traced numbers"),
        (lambda: agent(learner=Steady()), "cannot run a simulator"),
        (lambda: agent(learner="rwt-dqn"), "continuous actions.*action_levels"),
        (lambda: jt.Agent(horizon=2, obs_shape=(1,)), "either actions, or action_bounds"),
        (lambda: jt.Agent(horizon=2, obs_shape=(1,), action_bounds=(1, 0)), "low below high"),
        (lambda: jt.Agent(horizon=2, obs_shape=(1,), action_bounds=3), r"be \(low, high\)"),
        (lambda: start(ranges={"mass": (0, 1)}), "Unknown parameter of PureCart"),
    ):
        with pytest.raises(jt.UserError, match=message):
            call()
    with pytest.raises(jt.UserError, match=r"observations .* \(2 numbers\)"):
        jt.Agent(horizon=H, obs_shape=(2,), action_bounds=(0, 10), simulator=jt.Simulator(Cart))
