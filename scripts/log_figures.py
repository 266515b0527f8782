"""The figures in docs/logs.md: python scripts/log_figures.py decisions|shift|states|columns|rows"""

import argparse
import functools
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from decisions import held_out, trades, tuning

from jaxrl_transfer import offline

PROBLEMS = tuning.PROBLEMS | trades.PROBLEMS | held_out.PROBLEMS


def runs(names, seeds, measured):
    """The means of what is `measured` of a problem and two logs, for each problem and size."""
    rows = []
    for name in names:
        problem = PROBLEMS[name]
        for size, episodes in zip(("small", "moderate"), problem.sizes[1:], strict=True):
            logs = (
                (problem.log(0, problem.sizes[0], x), problem.log(1, episodes, x)) for x in seeds
            )
            found = pd.DataFrame(
                [measured(problem, *both, x) for both, x in zip(logs, seeds, strict=True)]
            )
            rows.append({"problem": name, "target": size, **found.mean()})
            print(
                pd.DataFrame(rows[-1:])
                .round(2)
                .to_string(index=False, header=len(rows) == 1, col_space=12),
                flush=True,
            )
    print(pd.DataFrame(rows).mean(numeric_only=True).round(3).to_string())


@functools.cache
def practice_and_room(problem):
    now = problem.value()
    return now, problem.value(problem.good) - now


def decision(problem, old, new, seed):
    """True gains as shares of the room, and whether `fit` knew its own."""
    from decisions.trees import boosted_policy

    (now, room), places = practice_and_room(problem), pd.Index(problem.actions).get_indexer
    found = offline.fit(old, new, problem.horizon, columns={"state": problem.columns})
    gain = problem.value(lambda states, step: places(found.recommend(states, step))) - now
    (low, high), unit = found.gain_interval, room if room > 1e-9 else np.nan
    pooled, alone = (
        problem.value(boosted_policy(problem, log)) - now for log in (pd.concat([old, new]), new)
    )
    shares = {"fit": gain, "pooled": pooled, "target only": alone, "width": high - low}
    checks = {"holds": low - 1e-9 <= gain <= high + 1e-9, "false claim": gain <= 1e-9 < low}
    return {name: x / unit for name, x in shares.items()} | checks


def shift(problem, old, new, seed):
    """Whether anything is found between the years, and between two logs of one year."""
    same = problem.log(1, problem.sizes[0], 1000 + seed)
    tables = (offline.shift(log, new, columns={"state": problem.columns}) for log in (old, same))
    return dict(
        zip(("found", "false alarm"), (bool(x.attrs["shared"]) for x in tables), strict=True)
    )


def wide_log(rows, columns, actions, seed):
    """Episodes of 10 steps, whose state is a category and numbers that drift."""
    rng = np.random.default_rng(seed)
    path = rng.normal(size=(columns - 1, rows // 10, 11)).cumsum(2).astype(np.float32).round(2)
    episode, step = np.indices((rows // 10, 10)).reshape(2, -1)
    action, kind = rng.integers(actions, size=rows), pa.array(list("abcde")).take(episode % 5)
    table = {"episode": episode, "step": step, "action": action}
    for prefix, part in (("state", path[..., :-1]), ("next_state", path[..., 1:])):
        table |= {f"{prefix}_{at}": x for at, x in enumerate([kind, *part.reshape(-1, rows)])}
    return pa.table(table | {"reward": np.sin(table["state_1"] + action) + rng.normal(size=rows)})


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


def write_log(path, make, *arguments):
    pyarrow.csv.write_csv(make(*arguments), path)


def measure(work, *logs):
    """Time and peak memory of `work` on CSV files, which other processes write."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.csv") for index in range(len(logs))]
        for path, arguments in zip(paths, logs, strict=True):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write_log, (path, *arguments))
        wall, cpu = time.perf_counter(), time.process_time()
        print(work(*paths))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux gives KB
    print(f"{wall:.0f} s, {cpu:.0f} CPU-seconds, peak memory {peak:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figure", choices=["decisions", "shift", "states", "columns", "rows"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=[*held_out.PROBLEMS])
    parser.add_argument(
        "--size",
        nargs=3,
        type=int,
        default=[1_000_000, 5, 4],
        metavar=("ROWS", "COLUMNS", "ACTIONS"),
    )
    options = parser.parse_args()
    match options.figure:
        case "decisions":
            runs(options.problems, range(options.seeds), decision)
        case "shift":
            runs(options.problems, range(options.seeds), shift)
        case "states":
            logs = (ring_log, 2_000_000, 20_000, 0), (ring_log, 400_000, 20_000, 1, 3)
            measure(lambda old, new: offline.fit(old, new, 20).interval, *logs)
        case "columns":
            rows, *shape = options.size
            logs = (wide_log, rows // 5 * 4, *shape, 0), (wide_log, rows // 5, *shape, 1)
            measure(lambda old, new: offline.fit(old, new, 10).gain_interval, *logs)
        case "rows":
            measure(offline.read_log, (ring_log, 10_000_000, 20_000, 0))
