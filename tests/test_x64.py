"""`jax_enable_x64` changes nothing that an agent, a run or a sweep gives, and widens `ops`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer import ops, testing
from jaxrl_transfer.core import catalog, storage

SMALL = {
    "residual": {"landmarks": 8, "hidden": [16], "memory": 256, "draws": 4},
    "rwt-dqn": {"hidden": [4], "correction_hidden": [], "updates": 2, "batch_size": 4},
    "certify": {"separation": 0.5},
}
LOG = pd.DataFrame({"state": [0, 1], "action": [1, 0], "reward": [0.1, 0.7], "next_state": [1, 0]})


@contextlib.contextmanager
def x64():
    """As a program sets it: for every thread, which `jax.enable_x64` does not."""
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def assert_identical(first, second):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), first, second)


def episode(agent):
    actions = [agent.act(0), agent.observe(0.3, 1), agent.act(1), agent.observe(0.6, 0)][::2]
    return actions, agent.recommend(0), agent.diagnostics, agent.stopped


@pytest.mark.parametrize("name", catalog.LEARNERS)
def test_an_agent_is_the_same_and_its_file_opens_either_way(name, tmp_path):
    def saved(path):
        learner = jt.make_learner(name, **SMALL.get(name, {}))
        task = {"reward_bounds": (0, 1), "features": [[0.1], [0.7]]}
        agent = jt.Agent(learner, horizon=2, states=2, actions=2, logs=[LOG], **task)
        agent.save(path)
        return storage.load(path)

    def continued(path):
        agent = jt.Agent.load(path)
        return episode(agent), agent.state

    with x64():
        wide = saved(tmp_path / "wide")
    assert_identical(wide, saved(tmp_path / "narrow"))
    with x64():
        wide = continued(tmp_path / "narrow")
    assert_identical(wide, continued(tmp_path / "wide"))


def test_a_run_is_the_same_under_the_users_own_jit_and_vmap():
    learner, source = jt.make_learner("rwt-tabular"), jt.make_source("uniform", episodes=5)

    def outcome():
        task = testing.tiny_task()

        def run(seed, ridge):
            return jt.run(learner.replace(ridge=ridge), task, source, seed=seed, episodes=5)

        states, curves = jax.jit(jax.vmap(run))(jnp.arange(2), jnp.array([0.1, 0.3]))
        agent = jt.Agent.from_run(states, learner, task, source, seed=1, episodes=5, lane=1)
        return curves, agent.state, agent.spec

    with x64():
        wide = outcome()
    assert_identical(wide, outcome())


def test_a_vmap_outside_a_jit_traces_residuals_fit_again_in_32_bits():
    learner, task = jt.make_learner("residual", **SMALL["residual"]), testing.tiny_task()
    run = jax.jit(lambda seed: jt.run(learner, task, seed=seed, episodes=2)[1]["value"])
    with x64():
        assert jax.eval_shape(jax.vmap(run), jnp.arange(2)).dtype == "float32"


def test_a_sweep_is_the_same_and_resumes_either_way(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl_transfer.report.page.write_report", lambda *arguments: None)
    config = {
        "seeds": 2,
        "episodes": 5,
        "task": {"name": "random-mdp"},
        "source": {"collect": "uniform", "episodes": 5},
        "learners": {"ucbvi": {}},
    }
    types = []

    def sweep(out):
        return jt.run_sweep(config, out, callback=lambda rows: types.append(jnp.ones(1).dtype))

    with x64():
        wide = sweep(tmp_path / "wide")
        state = wide.agent("ucbvi", 1).state
    assert set(types) == {np.dtype("float64")}
    narrow = sweep(tmp_path / "narrow")
    for table in "curves", "pairs":
        pd.testing.assert_frame_equal(
            getattr(wide, table), getattr(narrow, table), check_exact=True
        )
    assert_identical(state, narrow.agent("ucbvi", 1).state)
    types.clear()
    sweep(tmp_path / "wide")
    assert not types  # nothing was computed again


def test_ops_keep_double_precision():
    spec, tiny = jt.Spec(2, 1, 1), 1e-12

    @jax.jit
    def value(reward):
        rows = jt.Transitions.empty(spec, (1,))
        rows = rows.replace(reward=rows.reward + reward, weight=rows.weight + 1)
        model = ops.EmpiricalModel.create(spec).add_episode(rows)
        return ops.backward_induction(model.estimate(), model.reward[0], 2).values[0, 0]

    with x64():
        assert float(value(1 + tiny)) - 2 == pytest.approx(2 * tiny, rel=1e-3, abs=0)
