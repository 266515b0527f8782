"""Each way in, timed as a user meets it: in a new process, on all cores, small and large."""

import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

from bench.launch import launch, print_table
from bench.timing import serve

WIDE = """
seeds = 8192
episodes = 50
batch_width = 2048
task.name = "trap-grid"
learners.ucbvi = {}
"""
SMALL = {"name": "random-mdp", "states": 12, "actions": 3, "horizon": 10}
LARGE = {"name": "random-mdp", "states": 600, "actions": 8, "horizon": 30}


def compile_clock():
    """A list whose sum is the seconds spent lowering and compiling, over all threads."""
    import jax.monitoring

    spans = []

    def listen(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            spans.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    return spans


def command(arguments):
    from jaxrl_transfer import cli

    compiling = [] if "--help" in arguments else compile_clock()
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            cli.main(arguments)
        except SystemExit as stop:
            assert not stop.code
    return {"compiling": sum(compiling), "ended": time.time()}


def sweep(task, seeds, episodes):
    import jaxrl_transfer as jt

    compiling = compile_clock()
    source = {"collect": "every-pair", "samples": 50}
    config = {"task": task, "source": source, "learners": {"adaptive": {}}}
    jt.run_sweep(config | {"seeds": seeds, "episodes": episodes})
    return {"compiling": sum(compiling), "ended": time.time()}


def run(task, seeds, episodes, tuned):
    import jax

    import jaxrl_transfer as jt

    if tuned:
        jt.tune_cpu()
    compiling, settings = compile_clock(), dict(task)
    learner, made = jt.make_learner("ucbvi"), jt.make_task(settings.pop("name"), **settings)
    lanes = jax.jit(jax.vmap(lambda seed: jt.run(learner, made, seed=seed, episodes=episodes)[1]))
    jax.block_until_ready(lanes(jax.numpy.arange(seeds)))
    first, began = time.time(), time.perf_counter()
    jax.block_until_ready(lanes(jax.numpy.arange(seeds)))
    rate = seeds * episodes / (time.perf_counter() - began)
    return {
        "compiling": sum(compiling),
        "ended": first,
        "note": f"then {rate:,.0f} episodes a second",
    }


def agent(task, episodes):
    import gymnasium

    from jaxrl_transfer.interop.gymnasium_agent import agent_for

    compiling, env = compile_clock(), gymnasium.make(task)
    player, steps, first = agent_for(env), [], None
    for episode in range(episodes):
        state, over = env.reset(seed=episode)[0], False
        while not over:
            began = time.perf_counter()
            state, reward, *ended, _ = env.step(player.act(state))
            over, first = player.observe(reward, state, *ended), first or time.time()
            steps.append(time.perf_counter() - began)
    usual, slowest = 1e3 * statistics.median(steps), max(steps[1:])
    note = f"then {usual:.2f} ms a step; the slowest of {len(steps):,} took {slowest:.1f} s"
    return {"compiling": sum(compiling), "ended": first, "note": note}


def write_logs(folder, rows, states):
    """Episodes on a ring, one of whose actions drifts in the shorter, later log."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    for name, count, drift in (("old", rows, 0), ("new", rows // 10, 1)):
        action = rng.integers(4, size=(count // 20, 20))
        move = np.array([1, -1, 3, -3])[action] + rng.integers(2, size=action.shape)
        move += drift * (action == 0)
        after = (rng.integers(states, size=(len(action), 1)) + move.cumsum(1)) % states
        columns = {
            "episode": np.indices(action.shape)[0],
            "state": (after - move) % states,
            "action": action,
            "reward": (np.sin(after / 3) + rng.normal(0, 0.2, after.shape)).round(3),
            "next_state": after,
        }
        table = pd.DataFrame({name: column.ravel() for name, column in columns.items()})
        table.to_csv(Path(folder, f"{name}{rows}.csv"), index=False)
    return {}


def cases(folder):
    """Each one's title, measurement and arguments. Only "again" finds programs in the cache."""

    def cli(title, *arguments):
        return title, "command", {"arguments": [str(x) for x in arguments]}

    (folder / "wide.toml").write_text(WIDE)
    yield cli("`--help`", "--help")
    yield cli("`sweep quickstart`", "sweep", "--out", folder / "a")
    yield cli("`sweep quickstart`, again", "sweep", "--out", folder / "b")
    yield cli("`sweep`, 8,192 lanes", "sweep", folder / "wide.toml", "--out", folder / "c")
    yield cli("`report`, quickstart", "report", folder / "a")
    yield cli("`report`, 8,192 lanes", "report", folder / "c")
    for rows, states in ((10_000, 25), (1_000_000, 1000)):
        launch("interfaces", "write_logs", folder=str(folder), rows=rows, states=states)
        old, new, out = (folder / f"{name}{rows}.csv" for name in ("old", "new", "out"))
        logs, size = ("--source", old, "--target", new, "--horizon", 20), f"{rows:,} rows"
        yield cli(f"`shift`, {size}", "shift", old, new, "--out", out)
        yield cli(f"`fit`, {size}", "fit", *logs, "--out", out)
        yield cli(f"`evaluate`, {size}", "evaluate", out / "policy.csv", *logs, "--out", out)
    for task, episodes in ((SMALL, 2000), (LARGE, 200)):
        size = f"{task['states']} x {task['actions']}"
        yield f"`run_sweep`, {size}", "sweep", {"task": task, "seeds": 4, "episodes": episodes}
        for tuned in (True, False):
            title = f"`run` under `vmap`, {size}" + ", no `tune_cpu`" * (not tuned)
            yield title, "run", {"task": task, "seeds": 4, "episodes": episodes, "tuned": tuned}
    for name, episodes in (("FrozenLake-v1", 200), ("Taxi-v4", 50), ("CartPole-v1", 5)):
        yield f"`Agent`, {name}", "agent", {"task": name, "episodes": episodes}


def print_interfaces(match=""):
    def rows(folder):
        for title, name, arguments in cases(folder):
            if match in title:
                cache = folder / "cache" / title.removesuffix(", again").replace("/", "")
                began = time.time()
                found = launch("interfaces", name, one_core=False, cache=cache, **arguments)
                sizes = found["ended"] - began, found["compiling"]
                peak = f"{found['peak_mb']:,.0f}"
                yield [title, *(f"{x:.1f}" for x in sizes), peak, found.get("note", "")]

    with tempfile.TemporaryDirectory() as folder:
        print_table(["Way in", "Seconds", "Compiling, s", "Peak MB", ""], rows(Path(folder)))


if __name__ == "__main__":
    serve({x.__name__: x for x in (command, sweep, run, agent, write_logs)})
