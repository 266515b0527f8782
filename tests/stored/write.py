"""Write a results folder and saved agents with the installed release, as test data.

Run it once for each format version, with the commit that introduced it:

    python tests/stored/write.py tests/stored/format-N
"""

import json
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
from gymnasium import spaces

import jaxrl_transfer as jt
from jaxrl_transfer import offline
from jaxrl_transfer.interop.gymnasium_agent import agent_for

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
    "certify": {"separation": 0.5},
    "residual": {"landmarks": 8, "draws": 2, "hidden": [16], "memory": 64},
}
SWEEP = {
    "seeds": 2,
    "episodes": 12,
    "checkpoints": 3,
    "baseline": "psrl",
    "task": {"name": "chain", "states": 3, "horizon": 5},
    "source": {"collect": "uniform", "episodes": 20},
    "learners": {name: table for name, table in LEARNERS.items() if name != "residual"},
    "tune": {"seeds": 2, "learners": {"ucbvi": {"bonus_scale": [0.1, 1.0]}}},
}
VECTOR_SWEEP = {
    "seeds": 1,
    "episodes": 2,
    "task": {"name": "windy-plane"},
    "source": {"collect": "uniform", "episodes": 4},
    "learners": {"residual": LEARNERS["residual"]},
}
HORIZON, ACTIONS = 3, ["stay", "go"]


def ring(rng, size, at, action):
    """The reward and the next place."""
    after = (at + (action == "go") * (rng.random() < 0.8)) % size
    return float(after == 2) - 0.1 * (action == "go") + rng.normal(0, 0.01), after


def ring_log(rng, states, repeats=5):
    pairs = [(at, action) for at in range(len(states)) for action in ACTIONS] * repeats
    rows = [(at, action, *ring(rng, len(states), at, action)) for at, action in pairs]
    rows = [(states[at], action, paid, states[after]) for at, action, paid, after in rows]
    return pd.DataFrame(rows, columns=["state", "action", "reward", "next_state"])


def saved(agent, path, states):
    """Save the agent, and return what it must do when it is loaded."""
    agent.save(path)
    recommended = [[agent.recommend(x, h) for x in states] for h in range(HORIZON)]
    found = {"episodes": agent.episodes, "open": list(agent.open_episodes.items())}
    return {"states": states, "recommended": recommended, **found}


def ring_agent(learner, states, shape):
    """An agent that has played 8 episodes on a ring, and awaits an outcome in the next."""
    rng, at = np.random.default_rng(0), 0
    logs = [ring_log(rng, states), ring_log(rng, states)]
    agent = jt.Agent(learner, horizon=HORIZON, actions=ACTIONS, logs=logs, **shape)
    for _ in range(8 * HORIZON + 1):
        reward, at = ring(rng, len(states), at, agent.act(states[at]))
        agent.observe(reward, states[at])
    agent.act(states[at])
    return agent


def large_agent():
    """On 80 states, from a log in which a few pairs have many successors."""
    rng = np.random.default_rng(0)
    state, action = np.repeat(np.indices((80, 2)).reshape(2, -1), 12, 1)
    after = (state + rng.integers(np.where(state < 6, 80, 1 + 2 * action))) % 80
    columns = {"state": state, "action": action, "reward": np.sin(after), "next_state": after}
    learner = jt.make_learner("ucbvi", source_weight=1.0)
    agent = jt.Agent(learner, horizon=HORIZON, states=80, actions=2, logs=[pd.DataFrame(columns)])
    agent.act(0)
    return agent


def spaces_agent(observations, actions, states, **options):
    """An agent in Gymnasium's names, with two episodes open. Each state has its own best action."""
    env = gymnasium.Env()
    env.observation_space, env.action_space = observations, actions
    agent = agent_for(env, "ucbvi", horizon=HORIZON, **options)
    for turn in range(120 * HORIZON):
        at = turn // HORIZON % len(states)
        taken = agent.act(states[at])
        agent.observe(-abs(float(np.sum(taken)) - at), states[at])
    agent.act(states[0], episode="ann")
    agent.act(states[1], episode=7)
    return agent


def write_sweep(config, folder):
    jt.run_sweep(config, folder)
    shutil.rmtree(folder / "figures")  # large, and drawn again from the tables
    for name in ("report.html", ".lock"):
        (folder / name).unlink()


def main(folder):
    write_sweep(SWEEP, folder / "sweep")
    write_sweep(VECTOR_SWEEP, folder / "vector-sweep")
    expected = {}

    def keep(file, agent, states):
        expected[file] = saved(agent, folder / f"{file}.safetensors", states)

    def on_ring(file, name, states, /, **shape):
        keep(file, ring_agent(jt.make_learner(name, **LEARNERS[name]), states, shape), states)

    names, many = ["a", "b", "c"], list(range(30))
    vectors = [[0.0, 1.0], [1.0, 0.5], [2.0, 0.0]]
    known = {"certify": {"reward_bounds": (-1, 2)}, "residual": {"features": vectors}}
    for name in LEARNERS:
        on_ring(name, name, names, states=names, **known.get(name, {}))
    on_ring("adaptive-sparse", "adaptive", many, states=30, reward_bounds=(-1, 2))
    keep("ucbvi-large", large_agent(), list(range(12)))
    on_ring("adaptive-masked", "adaptive", names, states=names, allowed={"c": ["go"]})
    for name in ("rwt-kernel", "rwt-dqn", "residual"):
        on_ring(f"{name}-vectors", name, vectors, obs_shape=(2,))

    shop = spaces.Dict(stock=spaces.Discrete(2, start=1), day=spaces.MultiBinary(2))
    days = [{"stock": 1, "day": [0, 1]}, {"stock": 2, "day": [0, 0]}, {"stock": 2, "day": [1, 0]}]
    torque = spaces.Box(0, 2, (1,))
    keep("dict-and-levels", spaces_agent(shop, torque, days, action_levels=3), days)
    pair, hands = spaces.Tuple([spaces.Discrete(2)] * 2), [[0, 1], [1, 0], [1, 1]]
    keep("tuple-and-offset", spaces_agent(pair, spaces.Discrete(4, start=-1), hands), hands)

    rng = np.random.default_rng(1)
    logs = ring_log(rng, names, 30), ring_log(rng, names)
    keep("fit-finite", offline.fit(*logs, HORIZON).agent(), names)
    logs = ring_log(rng, vectors, 50), ring_log(rng, vectors, 15)
    for log in logs:  # measured with noise, so that states do not repeat
        for column in ("state", "next_state"):
            log[column] = list(np.stack(log[column]) + rng.normal(0, 0.01, (len(log), 2)))
    keep("fit-vectors", offline.fit(*logs, HORIZON).agent(), vectors)
    (folder / "agents.json").write_text(json.dumps(expected, default=lambda x: x.tolist()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
