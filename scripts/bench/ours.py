"""Our side of each comparison, through the planner, scheduler and programs that sweeps use."""

import time

import jax
import jax.numpy as jnp

from bench.timing import measure, serve
from jaxrl_transfer import cli
from jaxrl_transfer.sweep import api, program, workers
from jaxrl_transfer.sweep.scheduler import Scheduler

LANES_ON_AN_ACCELERATOR = 16_384


def sweep(config, seconds, grow="episodes", fill=False, library_gamma=False, unit=1):
    """Episodes a second, times `unit`. `grow` is the key that is raised to make a long enough run.

    With `fill`, an accelerator gets enough seeds to fill it.
    """
    if library_gamma:
        _use_library_gamma()
    if fill and workers.Machine.here().platform != "cpu":
        config = config | {"seeds": LANES_ON_AN_ACCELERATOR // unit}
        grow = None if grow == "seeds" else grow
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration, **_: (
            event.endswith("backend_compile_duration") and compiling.append(duration)
        )
    )

    def run(size):
        overrides = {"checkpoints": 1} | ({grow: size} if grow else {})
        with api.prepared(config, overrides=overrides) as planned:
            scheduler = Scheduler(planned.plan, planned.workers, lambda episodes: None)
            scheduler.run()
        lanes = [lane.record.scores for cell in scheduler.lanes.values() for lane in cell]
        assert not any(scores["failed"].any() for scores in lanes)
        return unit * sum(int(scores["played"][-1]) for scores in lanes)

    run(1)
    result = measure(run, seconds if grow else 0)
    used = [p.executable("advance").memory_analysis() for p in program.compiled_programs()]
    sizes = [m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes for m in used]
    return result | {"compile_seconds": sum(compiling), "program_mb": max(sizes) / 2**20}


def _use_library_gamma():
    """Draw as `jax.random.dirichlet` does, leaving the rest of the learner as it is."""
    from jaxrl_transfer.models import posterior

    def gamma(key, concentration):
        return jnp.exp(jax.random.loggamma(key, concentration))

    assert callable(posterior.gamma)
    posterior.gamma = gamma


def command(arguments, launched):
    """One whole `jaxrl-transfer sweep`, timed from when its process was launched."""
    work, finished, inside = workers.work, [], []

    def timed_work(job, device):
        outcome = work(job, device)
        finished.append(time.time())
        inside.append(outcome.seconds)
        return outcome

    workers.work = timed_work
    try:
        cli.main(["sweep", *arguments])
    except SystemExit as stop:
        assert not stop.code
    seconds = time.time() - launched
    return {
        "seconds": seconds,
        "first_job_seconds": min(finished) - launched,
        "outside_share": 1 - sum(inside) / workers.LocalWorkers().count() / seconds,
        "compiles": len(program.compiled_programs()),
    }


def machine():
    here = workers.Machine.here()
    return {"devices": here.devices, "cores": here.cores, "jax": here.versions["jax"]}


if __name__ == "__main__":
    serve({"sweep": sweep, "command": command, "machine": machine})
