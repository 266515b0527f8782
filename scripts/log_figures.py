"""The figures in docs/logs.md. Usage: python scripts/log_figures.py shift|decisions|states|rows"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from jaxrl_transfer import make_source, make_task, offline, tune_cpu
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.envs.shift import shifted_set
from jaxrl_transfer.sweep.document import PRESETS

ONLY_BY_NAME = "thin", "lake-holes", "taxi", "large-5", "large-100"
"""The first would repeat another case here, and the rest are slow."""
FORMAT = {"float_format": "{:.3g}".format, "col_space": 9}


def target_log(target, samples, seed):
    """Samples of every pair, drawn apart from the source data of any seed that is reported."""
    task, source = FixedTask(target, stack([target])), make_source("every-pair", samples=samples)
    return offline.collect_logs(task, source, 10**6 + seed)[0]


def shift(seeds):
    """Does `shift` find the trap grid's changed pairs, and no others?"""
    task, source = make_task("trap-grid"), make_source("every-pair", samples=1000)
    target, sources = task.build(jax.random.key(0))
    truth = np.ravel(shifted_set(target, jax.tree.map(lambda x: x[0], sources)))
    rows = []
    for seed in range(seeds):
        (old,) = offline.collect_logs(task, source, seed)
        verdict = offline.shift(old, target_log(target, 50, seed))["verdict"]
        changed = verdict == "changed"
        rows.append((changed[truth].sum(), changed[~truth].sum(), (verdict == "unsure").sum()))
    found = pd.DataFrame(rows, columns=[f"found of {truth.sum()}", "false", "unsure"])
    print(found.value_counts().rename("seeds").reset_index().to_string(index=False))


class Known(NamedTuple):
    """A finite task in NumPy, as [S, A, K] edges."""

    probability: np.ndarray
    successor: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    start: np.ndarray
    horizon: int
    noise: float = 0.0

    @classmethod
    def of(cls, mdp):
        edges = mdp.probability, mdp.successor, mdp.reward, mdp.terminated
        noise = 0.0 if mdp.reward_noise is None else float(mdp.reward_noise)
        return cls(*(np.asarray(x[0]) for x in edges), np.asarray(mdp.start), mdp.horizon, noise)

    def q(self, values):
        later = values[self.successor] * ~self.terminated
        return (self.probability * (self.reward + later)).sum(-1)

    def best(self):
        values, policy = np.zeros(len(self.start)), []
        for _ in range(self.horizon):
            policy.insert(0, self.q(values).argmax(1))
            values = self.q(values).max(1)
        return np.array(policy)

    def value(self, policy, random=0.0):
        """Of `policy` [H, S], with this share of random actions."""
        values = np.zeros(len(self.start))
        for actions in policy[::-1]:
            q = self.q(values)
            values = (1 - random) * q[np.arange(len(q)), actions] + random * q.mean(1)
        return self.start @ values

    def entered(self):
        """The states that an episode can be in."""
        found = self.start > 0
        for _ in range(self.horizon):
            found[
                self.successor[found][(self.probability[found] > 0) & ~self.terminated[found]]
            ] = True
        return np.flatnonzero(found)

    def log(self, policy, random, episodes, rng, also_from=()):
        """Episodes of `policy` [H, S] with this share of random actions."""

        def draw(chances):
            cumulative = chances.cumsum(-1)
            return (cumulative < rng.random((len(chances), 1)) * cumulative[:, -1:]).sum(1)

        state = np.append(draw(np.tile(self.start, (episodes, 1))), also_from).astype(int)
        episode, parts = np.arange(len(state)), []
        for step in range(self.horizon):
            chance = rng.integers(self.reward.shape[1], size=len(state))
            action = np.where(rng.random(len(state)) < random, chance, policy[step, state])
            edge = state, action, draw(self.probability[state, action])
            reward = self.reward[edge] + self.noise * rng.normal(size=len(state))
            after, ended = self.successor[edge], self.terminated[edge]
            parts.append((episode, np.full_like(state, step), state, action, reward, after, ended))
            episode, state = episode[~ended], after[~ended]
        columns = "episode", "step", "state", "action", "reward", "next_state", "terminated"
        return pd.DataFrame(
            dict(zip(columns, map(np.concatenate, zip(*parts, strict=True)), strict=True))
        )


def machine(risk):
    """It ages from 0 to 7. A run pays 5, or rarely fails and costs 200. A service renews it."""
    age = np.arange(8)[:, None, None]
    fails = risk * (1 + age) * np.array([1, 0])[:, None]
    probability = np.concatenate([1 - fails, fails], -1)
    successor = np.minimum(age + 1, 7) * np.array([[1, 0], [0, 0]])
    reward = np.broadcast_to([[5.0, -200], [-3, -3]], successor.shape)
    return Known(probability, successor, reward, reward > np.inf, np.eye(8)[0], 20)


def adverts(rates):
    """One page, on which each advert is clicked at its own small rate."""
    probability = np.stack([1 - rates, rates], -1)[None]
    reward = np.broadcast_to([0.0, 1], probability.shape)
    return Known(probability, 0 * reward.astype(int), reward, reward > 1, np.ones(1), 50)


def cases(names):
    """Each case's name, target and sources."""
    rates = np.linspace(0.012, 0.002, 10)
    own = {
        "rare-failures": (machine(0.006), [machine(0.002)]),
        "rare-clicks": (adverts(rates * np.where(rates > 0.01, 0.3, 1)), [adverts(rates)]),
    }
    suite = tomllib.loads(PRESETS["shift-suite"].read_text("utf-8"))["cases"]
    for name in names or [*(x for x in suite if x not in ONLY_BY_NAME), *own]:
        if name in own:
            yield name, *own[name]
            continue
        table = dict(suite[name]["task"])
        task = make_task(table.pop("name"), **table).load()
        target, sources = jax.device_get(jax.jit(type(task).build)(task, jax.random.key(0)))
        each = [jax.tree.map(lambda x, m=m: x[m], sources) for m in range(len(sources.start))]
        yield name, Known.of(target), [*map(Known.of, each)]


def plain_policy(logs, rule, actions):
    """[H, S] by planning on the pooled rows as if they were the truth, among tried actions."""
    log, states = pd.concat(logs), rule.shape[1]
    pair = (log["state"] * actions + log["action"]).to_numpy()
    reward, after, ended = (log[x].to_numpy() for x in ("reward", "next_state", "terminated"))
    visits = np.bincount(pair, minlength=states * actions).reshape(states, actions)
    policy, values = [], np.zeros(states)
    for old in rule[::-1]:
        totals = np.bincount(pair, reward + values[after] * ~ended, visits.size)
        q = np.where(visits > 0, totals.reshape(visits.shape) / visits.clip(1), -np.inf)
        seen = visits.any(1)
        values = np.where(seen, q.max(1), q.max(1)[seen].mean())
        policy.insert(0, np.where(seen, q.argmax(1), old))
    return np.array(policy)


def one_run(target, tasks, rule, episodes, rng):
    # One further episode from each state gives all runs the same states, and so one compile.
    sources = [task.log(rule, 0.3, 1000, rng, task.entered()) for task in tasks]
    log = target.log(rule, 0.1, episodes, rng)
    found, policy = offline.fit(sources, log, target.horizon), rule.copy()
    policy[found.policy["step"], found.policy["state"]] = found.policy["action"]
    truth, actions = target.value(policy), target.reward.shape[1]
    gain = truth - target.value(rule, 0.1)
    pooled, alone = (plain_policy(x, rule, actions) for x in ([*sources, log], [log]))
    return {
        "error": found.value - truth,
        "holds": found.interval[0] - 1e-4 <= truth <= found.interval[1] + 1e-4,
        "gain holds": found.gain_interval[0] - 1e-4 <= gain <= found.gain_interval[1] + 1e-4,
        "width": found.interval[1] - found.interval[0],
        "fit": truth,
        "pooled": target.value(pooled),
        "alone": target.value(alone),
    }


def decisions(seeds, names, first_seed):
    """`fit` on logs of a rule that seldom explores, against each task's exact values."""
    rows = []
    for name, target, tasks in cases(names):
        rule = tasks[0].best()
        old = target.value(rule)
        room = target.value(target.best()) - old
        for episodes in (5, 20, 100):
            rngs = (np.random.default_rng([episodes, first_seed + seed]) for seed in range(seeds))
            runs = pd.DataFrame([one_run(target, tasks, rule, episodes, rng) for rng in rngs])
            mean, noise = runs.mean(), runs["error"].std()
            ahead = runs["fit"] - runs[mean[["pooled", "alone"]].idxmax()]
            row = {"case": name, "episodes": episodes, "room": room, "bias": mean["error"]}
            row |= {"noise": noise, **mean[["holds", "gain holds", "width"]]}
            row |= {**(mean[["fit", "pooled", "alone"]] - old)}
            row["biased"] = abs(row["bias"]) > (room / 4 if room > noise else noise) + 1e-4
            row["behind"] = ahead.mean() < -2 * ahead.sem() - 1e-4
            rows.append(row)
            print(
                pd.DataFrame([row]).to_string(index=False, header=len(rows) == 1, **FORMAT),
                flush=True,
            )
    table = pd.DataFrame(rows)
    table[["holds in 90%", "gain holds in 90%"]] = table[["holds", "gain holds"]] >= 0.9
    totals = dict.fromkeys(["biased", "behind", "holds in 90%", "gain holds in 90%"], "sum")
    totals = {"case": "count", **totals, "holds": "mean", "gain holds": "mean"}
    print(table.groupby("episodes").agg(totals).to_string(**FORMAT))


def ring_log(rows, states, seed, drift=0):
    """Episodes of 50 steps on a ring of named states, with noisy rewards."""
    rng = np.random.default_rng(seed)
    action = rng.integers(4, size=(rows // 50, 50))
    move = (
        np.array([1, -1, 7, -7])[action] + rng.integers(-1, 2, action.shape) + drift * (action == 0)
    )
    after = (rng.integers(states, size=(len(action), 1)) + move.cumsum(1)) % states
    names = pa.array([f"cell {state}" for state in range(states)])
    episode, step = np.indices(action.shape).reshape(2, -1)
    return pa.table(
        {
            "episode": episode,
            "step": step,
            "state": names.take(((after - move) % states).ravel()),
            "action": pa.array(["next", "back", "jump", "return"]).take(action.ravel()),
            "reward": (np.sin(after / 9) + rng.normal(0, 0.1, action.shape)).ravel(),
            "next_state": names.take(after.ravel()),
            "terminated": np.zeros(action.size, bool),
        }
    )


def write_ring_log(path, *arguments):
    pyarrow.csv.write_csv(ring_log(*arguments), path)


def measure(work, *logs):
    """Time and peak memory of `work` on CSV files, which other processes write."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.csv") for index in range(len(logs))]
        for path, arguments in zip(paths, logs, strict=True):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write_ring_log, (path, *arguments))
        wall, cpu = time.perf_counter(), time.process_time()
        print(work(*paths))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux gives KB
    print(f"{wall:.0f} s, {cpu:.0f} CPU-seconds, peak memory {peak:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["shift", "decisions", "states", "rows"])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument(
        "--cases", nargs="+", help="Of `decisions`; by default, all the small ones."
    )
    options = parser.parse_args()
    tune_cpu()
    match options.figure:
        case "shift":
            shift(options.seeds)
        case "decisions":
            decisions(options.seeds, options.cases, options.first_seed)
        case "states":
            logs = (2_000_000, 20_000, 0), (400_000, 20_000, 1, 3)
            measure(lambda old, new: offline.fit(old, new, 20).interval, *logs)
        case "rows":
            measure(offline.read_log, (10_000_000, 20_000, 0))
