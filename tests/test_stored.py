"""What released versions stored still opens, whole. `stored/write.py` wrote the data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxrl_transfer as jt
from jaxrl_transfer.report.page import write_report
from jaxrl_transfer.report.results import Results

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
    before, results = contents(folder), Results.read(folder)
    stored = pd.read_csv(folder / "summary.csv")
    assert len(results.curves) == 10 * 2 * 3 and len(results.pairs) == 2 * 6
    pd.testing.assert_frame_equal(results.summary[stored.columns[:4]], stored[stored.columns[:4]])
    assert "rwt-kernel" in write_report(results, folder).read_text()
    assert before.items() <= contents(folder).items()
