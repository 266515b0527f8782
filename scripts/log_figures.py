"""The figures in docs/logs.md. Usage: python scripts/log_figures.py shift|suite|states|rows"""

import argparse
import multiprocessing
import resource
import tempfile
import time
import tomllib
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from jaxrl_transfer import make_source, make_task, offline, tune_cpu
from jaxrl_transfer.core import settings
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.envs.shift import shifted_set
from jaxrl_transfer.loop.rollout import Stream, stream_key
from jaxrl_transfer.sweep.config import Config, Expansion
from jaxrl_transfer.sweep.document import PRESETS


@jax.jit
def target_of(task, seed):
    return task.build(stream_key(seed, Stream.TASK))[0]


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


def plain_policy(logs, spec):
    """[H, S] by planning on the pooled rows as if they were the truth, among tried actions."""
    log, shape = pd.concat(logs), (spec.num_states, spec.num_actions)
    pair = log["state"].to_numpy(), log["action"].to_numpy()
    visits, paid, moves = np.zeros(shape), np.zeros(shape), np.zeros((*shape, shape[0]))
    np.add.at(visits, pair, 1)
    np.add.at(paid, pair, log["reward"].to_numpy())
    np.add.at(moves, (*pair, log["next_state"].to_numpy()), ~log["terminated"].to_numpy())
    policy, values = [], np.zeros(shape[0])
    for _ in range(spec.horizon):
        q = np.where(visits > 0, (paid + moves @ values) / np.maximum(visits, 1), -np.inf)
        values = np.where(visits.any(1), q.max(1), 0)
        policy.insert(0, q.argmax(1))
    return np.array(policy)


@jax.jit
def exact_values(target, policies):
    return target.optimal_value(), jax.vmap(target.value)(policies)


def suite(seeds):
    """Gaps over the shift suite with 5 target samples a pair, as a percentage of |V*|."""
    document = tomllib.loads(PRESETS["shift-suite"].read_text("utf-8"))
    document |= {"learners": {"adaptive": {}}, "baseline": "adaptive", "grid": {}}
    rows = []
    for cell in Expansion(settings.build(Config, document, ""), Path(), {}, {}).cells():
        for seed in range(seeds):
            target = target_of(cell.task, seed)
            old, new = (
                offline.collect_logs(cell.task, cell.source, seed),
                target_log(target, 5, seed),
            )
            (start, *others), horizon = np.flatnonzero(target.start), target.spec.horizon
            found = offline.fit(old, new, horizon, start=None if others else start)
            policies = [found.policy["action"].to_numpy().reshape(horizon, -1)]
            policies += [plain_policy(logs, target.spec) for logs in (old, [new], [*old, new])]
            best, values = jax.device_get(exact_values(target, np.array(policies)))
            covered = np.nan if others else found.interval[0] <= values[0] <= found.interval[1]
            rows.append(
                (cell.coordinates["case"], *100 * (best - values) / abs(best), 100 * covered)
            )
    columns = ["case", "fit", "source alone", "target alone", "pooled", "interval covers, %"]
    means = pd.DataFrame(rows, columns=columns).groupby("case", sort=False).mean()
    means = pd.concat([means, means.agg(["mean", "median"])])
    print(means.to_string(float_format="{:.1f}".format))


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
    parser.add_argument("figure", choices=["shift", "suite", "states", "rows"])
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    tune_cpu()
    match options.figure:
        case "shift":
            shift(options.seeds)
        case "suite":
            suite(options.seeds)
        case "states":
            logs = (2_000_000, 20_000, 0), (400_000, 20_000, 1, 3)
            measure(lambda old, new: offline.fit(old, new, 20).interval, *logs)
        case "rows":
            measure(offline.read_log, (10_000_000, 20_000, 0))
