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
from jaxrl_transfer.report.page import write_report

STORED = Path(__file__).parent / "stored/format-1"
AGENTS = json.loads((STORED / "agents.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", AGENTS)
def test_a_saved_agent_recommends_as_it_did_and_goes_on(name, tmp_path):
    path, states = STORED / f"{name}.safetensors", AGENTS[name]["states"]
    before, agent = path.read_bytes(), jt.Agent.load(path)
    assert (agent.episodes, agent.step) == (8, 1)
    recommended = [[agent.recommend(state, step) for state in states] for step in range(3)]
    # Actions that tie may be told apart by rounding, which differs between processors.
    assert (np.array(recommended) == AGENTS[name]["recommended"]).mean() >= 0.85
    assert agent.observe(0.0, states[0], truncated=True) and agent.episodes == 9
    agent.save(tmp_path / "again")
    assert jt.Agent.load(tmp_path / "again").act(states[1]) == agent.act(states[1])
    assert path.read_bytes() == before


def test_a_results_folder_opens_whole(tmp_path):
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    before, results = contents(folder), jt.load_results(folder)
    stored = pd.read_csv(folder / "summary.csv")
    assert len(results.curves) == 10 * 2 * 3 and len(results.pairs) == 2 * 6
    pd.testing.assert_frame_equal(results.summary[stored.columns[:4]], stored[stored.columns[:4]])
    assert "rwt-kernel" in write_report(results, folder).read_text()
    assert before.items() <= contents(folder).items()


@pytest.mark.parametrize("label", ["adaptive", "hysrl", "rwt-tabular"])
def test_a_stored_run_becomes_an_agent_of_the_value_recorded(label):
    results = jt.load_results(STORED / "sweep")
    agent = results.agent(label, 1)
    target, _ = jt.make_task("chain", states=3, horizon=5).build(None)
    policy = np.array([[agent.recommend(state, step) for state in range(3)] for step in range(5)])
    recorded = results.curves.query("learner == @label")["value"].iloc[-1]
    assert target.value(jnp.array(policy)) == pytest.approx(recorded, abs=0.02)


def test_a_new_sweep_keeps_all_that_the_folder_held(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxrl_transfer.report.page.write_report", lambda *arguments: None)
    folder = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    before = contents(folder)
    jt.run_sweep(CONFIG, folder)
    for path, content in before.items():
        kept = folder / "format-1" / path.name if path.parent == folder else path
        assert kept.read_bytes() == content
    assert jt.load_results(folder / "format-1").agent("ucbvi", 0).episodes == 12
    assert jt.load_results(folder).summary["learner"].tolist() == ["reward-free"]
