"""What released versions stored still opens, whole. `stored/write.py` wrote the data."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from small_sweep import CONFIG

import jaxrl_transfer as jt
from jaxrl_transfer.core import storage
from jaxrl_transfer.report.page import write_report

STORED = Path(__file__).parent / "stored"
FORMATS = sorted(path.name for path in STORED.glob("format-*"))
AGENTS = {
    f"{folder}/{name}": expected
    for folder in FORMATS
    for name, expected in json.loads((STORED / folder / "agents.json").read_text()).items()
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def recommended(agent, states):
    return np.array([[agent.recommend(state, step) for state in states] for step in range(3)])


@pytest.mark.parametrize("name", AGENTS)
def test_a_saved_agent_recommends_as_it_did_and_goes_on(name, tmp_path):
    path, expected = STORED / f"{name}.safetensors", AGENTS[name]
    before, agent, states = path.read_bytes(), jt.Agent.load(path), expected["states"]
    assert agent.episodes == expected.get("episodes", 8)
    assert agent.open_episodes == dict(expected.get("open", [[None, 1]]))
    # Actions that tie may be told apart by rounding, which differs between processors.
    assert (recommended(agent, states) == expected["recommended"]).mean() >= 0.85
    for episode in agent.open_episodes:
        episodes = agent.episodes
        assert agent.observe(0.0, states[0], truncated=True, episode=episode)
        assert agent.episodes == episodes + 1
    agent.save(tmp_path / "again")
    assert jt.Agent.load(tmp_path / "again").act(states[1]) == agent.act(states[1])
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["adaptive-sparse", "fit-finite", "certify", "ucbvi-large"])
def test_every_count_is_kept(name):
    stored, _ = storage.load(STORED / f"format-2/{name}.safetensors")
    model = jt.Agent.load(STORED / f"format-2/{name}.safetensors").state.model
    for table in ("visits", "endings", "reward", "reward_variance"):
        assert np.array_equal(getattr(model, table), stored[f"['state'].model.{table}"])
    assert model.moves.sum() == stored["['state'].model.moves"].sum() > 0


def test_a_list_of_edges_becomes_slots_that_lead_to_the_same_states():
    path = STORED / "format-2/ucbvi-large.safetensors"
    old, values = storage.section(storage.load(path)[0], "['state'].model."), np.arange(80.0) ** 2
    sums = np.bincount(old["edges.pair"][0], old["moves"][1, 0] * values[old["edges.successor"][0]])
    model = jt.Agent.load(path).state.model
    got = model.edges.expect(model.moves[1], 0, jnp.asarray(values))
    np.testing.assert_allclose(got.ravel(), sums)


def test_weights_of_another_size_are_refused():
    wider = jt.make_learner("rwt-dqn", hidden=[6], correction_hidden=[2], updates=2, batch_size=8)
    with pytest.raises(jt.UserError, match="does not fit this learner"):
        jt.Agent.load(STORED / "format-2/rwt-dqn.safetensors", wider)


@pytest.mark.parametrize("version", FORMATS)
def test_a_results_folder_opens_whole(version, tmp_path):
    folder = shutil.copytree(STORED / version / "sweep", tmp_path / "sweep")
    before, results = contents(folder), jt.load_results(folder)
    stored = pd.read_csv(folder / "summary.csv")
    assert len(results.curves) == len(stored) * 2 * 3 and len(results.pairs) >= 2 * 6
    assert len(results.trials) == (0 if version == "format-1" else 2 * 2)
    pd.testing.assert_frame_equal(results.summary[stored.columns[:4]], stored[stored.columns[:4]])
    assert "rwt-kernel" in write_report(results, folder).read_text()
    assert (folder / "curves.parquet").read_bytes() == before[folder / "curves.parquet"]


@pytest.mark.parametrize("version", FORMATS)
@pytest.mark.parametrize("label", ["adaptive", "hysrl", "rwt-tabular"])
def test_a_stored_run_becomes_an_agent_of_the_value_recorded(label, version):
    results = jt.load_results(STORED / version / "sweep")
    agent = results.agent(label, 1)
    target, _ = jt.make_task("chain", states=3, horizon=5).build(None)
    policy = np.array([[agent.recommend(state, step) for state in range(3)] for step in range(5)])
    recorded = results.curves.query("learner == @label")["value"].iloc[-1]
    assert target.value(jnp.array(policy)) == pytest.approx(recorded, abs=0.02)


def test_a_stored_run_on_vectors_becomes_an_agent():
    agent = jt.load_results(STORED / "format-2/vector-sweep").agent("residual", 0)
    assert agent.episodes == 2 and agent.state.samples > 0
    assert agent.recommend(np.zeros(agent.spec.obs_shape)) in range(agent.spec.num_actions)


@pytest.mark.parametrize("version", FORMATS)
def test_a_new_sweep_keeps_all_that_the_folder_held(version, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl_transfer.report.page.write_report", lambda *arguments: None)
    folder = shutil.copytree(STORED / version / "sweep", tmp_path / "sweep")
    before, trials = contents(folder), jt.load_results(folder).trials
    jt.run_sweep(CONFIG, folder)
    for path, content in before.items():
        kept = folder / version / path.name if path.parent == folder else path
        assert kept.read_bytes() == content
    earlier = jt.load_results(folder / version)
    assert earlier.agent("ucbvi", 0).episodes == 12 and earlier.trials.equals(trials)
    assert jt.load_results(folder).summary["learner"].tolist() == ["reward-free"]
