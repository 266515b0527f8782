"""Write a results folder and saved agents with the installed release, as test data.

Run it once for each format version, with the commit that introduced it:

    python tests/stored/write.py tests/stored/format-N
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import jaxrl_transfer as jt

SMALL = {"updates": 2, "batch_size": 8}
LEARNERS = {
    "adaptive": {},
    "psrl": {"source_weight": 0.5},
    "ucbvi": {},
    "source-policy": {},
    "hysrl": {},
    "bpi-ucbvi": {},
    "reward-free": {},
    "rwt-kernel": {"landmarks": 4},
    "rwt-tabular": {},
    "rwt-dqn": {"hidden": [4], "correction_hidden": [2], **SMALL},
}
SWEEP = {
    "seeds": 2,
    "episodes": 12,
    "checkpoints": 3,
    "baseline": "psrl",
    "task": {"name": "chain", "states": 3, "horizon": 5},
    "source": {"collect": "uniform", "episodes": 20},
    "learners": LEARNERS,
}
HORIZON, ACTIONS = 3, ["stay", "go"]


def write_agent(path, learner, states, shape):
    """An agent on a ring, saved while it awaits an outcome. Returns what it recommends."""
    rng = np.random.default_rng(0)

    def step(at, action):
        after = (at + (action == "go") * (rng.random() < 0.8)) % len(states)
        return float(after == 2) - 0.1 * (action == "go") + rng.normal(0, 0.01), after

    def log():
        pairs = [(at, action) for at in range(len(states)) for action in ACTIONS] * 5
        rows = [(at, action, *step(at, action)) for at, action in pairs]
        rows = [(states[at], action, paid, states[after]) for at, action, paid, after in rows]
        return pd.DataFrame(rows, columns=["state", "action", "reward", "next_state"])

    agent = jt.Agent(learner, horizon=HORIZON, actions=ACTIONS, logs=[log(), log()], **shape)
    at = 0
    for _ in range(8 * HORIZON + 1):
        reward, at = step(at, agent.act(states[at]))
        agent.observe(reward, states[at])
    agent.act(states[at])
    agent.save(path)
    return {
        "states": states,
        "recommended": [[agent.recommend(x, h) for x in states] for h in range(HORIZON)],
    }


def main(folder):
    jt.run_sweep(SWEEP, folder / "sweep")
    shutil.rmtree(folder / "sweep/figures")  # large, and drawn again from the tables
    for name in ("report.html", ".lock"):
        (folder / "sweep" / name).unlink()
    names, many = ["a", "b", "c"], list(range(30))
    vectors = [[0.0, 1.0], [1.0, 0.5], [2.0, 0.0]]
    agents = {name: (name, names, {"states": names}) for name in LEARNERS}
    agents["adaptive-sparse"] = "adaptive", many, {"states": 30, "reward_bounds": (-1, 2)}
    for name in ("rwt-kernel", "rwt-dqn"):
        agents[f"{name}-vectors"] = name, vectors, {"obs_shape": (2,)}
    expected = {
        file: write_agent(
            folder / f"{file}.safetensors", jt.make_learner(name, **LEARNERS[name]), states, shape
        )
        for file, (name, states, shape) in agents.items()
    }
    (folder / "agents.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
