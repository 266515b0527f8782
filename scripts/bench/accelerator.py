"""Wide batches on a GPU: each learner in a sweep, and under a user's own `vmap`."""

import concurrent.futures
import functools
import time

from bench.launch import launch, print_table
from bench.timing import serve

GRID = "`trap-grid`", {"name": "trap-grid"}, {"collect": "uniform", "episodes": 20}
LARGE = (
    "400 x 6",
    {"name": "random-mdp", "states": 400, "actions": 6},
    {"collect": "every-pair", "samples": 20},
)
SMOOTH = "`smooth-grid`", {"name": "smooth-grid"}, {"collect": "uniform", "episodes": 100}
PLANE = "`windy-plane`", {"name": "windy-plane"}, {"collect": "uniform", "episodes": 20}
MOST_LANES = 16_384
WORK = [  # learner, task, lanes, episodes
    *((name, GRID, MOST_LANES, 1000) for name in ("adaptive", "hysrl", "psrl", "ucbvi")),
    ("bpi-ucbvi", GRID, MOST_LANES, 1000),
    ("adaptive", LARGE, 1024, 100),
    ("rwt-kernel", SMOOTH, 256, 30),
    ("rwt-dqn", PLANE, 1024, 10),
    ("residual", PLANE, 64, 5),
]
UNDER_VMAP = "adaptive", "psrl", "bpi-ucbvi"


def in_a_sweep(learner, task, lanes, episodes):
    """Seconds in the compiled loop, and in the whole sweep."""
    from jaxrl_transfer.sweep import api

    config = {"task": task[1], "source": task[2], "learners": {learner: {}}, "checkpoints": 1}
    config |= {"seeds": lanes, "batch_width": lanes, "episodes": episodes}
    began, outcomes = time.perf_counter(), []
    with api.prepared(config) as sweep:
        run = sweep.workers.run

        def recorded(*job):
            outcomes.append(run(*job))
            return outcomes[-1]

        sweep.workers.run = recorded
        scores = sweep.compute(sweep.plan, lambda episodes: None).scores(sweep.plan.cells[0])
    assert not scores["failed"].any() and (scores["played"] == episodes).all()
    return sum(getattr(x, "seconds", 0) for x in outcomes), time.perf_counter() - began


def under_vmap(learner, task, lanes, episodes):
    """Seconds of one call, which collects the source data too."""
    import jax

    began = time.perf_counter()
    jax.block_until_ready(_vmapped(learner, episodes)(jax.numpy.arange(lanes)))
    return time.perf_counter() - began


@functools.cache
def _vmapped(learner, episodes):
    import jax

    import jaxrl_transfer as jt

    parts = jt.make_learner(learner), jt.make_task(GRID[1]["name"])
    source = jt.make_source("uniform", episodes=GRID[2]["episodes"])
    run = functools.partial(jt.run, *parts, source, episodes=episodes, checkpoints=1)
    return jax.jit(jax.vmap(lambda seed: run(seed=seed)[1]))


def rates(match, most_lanes=MOST_LANES):
    """Everything compiles side by side, and is then timed alone."""
    work = [(x, task, min(lanes, most_lanes), n) for x, task, lanes, n in WORK if match in x]
    vmapped = [x for x in work if x[0] in UNDER_VMAP and x[1] is GRID]
    calls = [*((in_a_sweep, x) for x in work), *((under_vmap, x) for x in vmapped)]
    with concurrent.futures.ThreadPoolExecutor(len(calls)) as threads:
        list(threads.map(lambda call: call[0](*call[1]), calls))
    rows = []
    for each in work:
        learner, task, lanes, episodes = each
        seconds = *in_a_sweep(*each), under_vmap(*each) if each in vmapped else None
        found = [f"{lanes * episodes / x:,.0f}" if x else "" for x in seconds]
        rows.append([f"`{learner}`", task[0], f"{lanes:,}", f"{episodes:,}", *found])
    return {"rows": rows}


def print_accelerator(match=""):
    header = ["Learner", "Task", "Lanes", "Episodes", "In the loop, /s", "Whole sweep, /s"]
    rows = launch("accelerator", "rates", one_core=False, match=match)["rows"]
    print_table([*header, "`vmap` of `run`, /s"], rows)


if __name__ == "__main__":
    serve({"rates": rates})
