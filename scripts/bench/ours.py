"""Our side of each comparison, through the planner, scheduler and programs that sweeps use."""

import jax

from bench.timing import measure, serve
from jaxrl_transfer.sweep import api, program, workers

LANES_ON_AN_ACCELERATOR = 16_384


def sweep(config, seconds, grow="episodes", fill=False, unit=1, tries=5):
    """Episodes a second, times `unit`. `grow` is the key that is raised to make a long enough run.

    With `fill`, an accelerator gets enough seeds to fill it.
    """
    if fill and workers.local_pools()[0].platform != "cpu":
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
            ledger = planned.compute(planned.plan, lambda episodes: None)
        cells = [ledger.scores(cell) for cell in planned.plan.cells]
        assert not any(scores["failed"].any() for scores in cells)
        return unit * sum(int(scores["played"][:, -1].sum()) for scores in cells)

    run(1)
    result = measure(run, seconds if grow else 0, tries)
    used = [p.memory_analysis() for p in program.compiled_programs()]
    sizes = [m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes for m in used]
    return result | {"compile_seconds": sum(compiling), "program_mb": max(sizes) / 2**20}


def machine():
    return {"pools": [pool.name for pool in workers.local_pools()], "jax": jax.__version__}


if __name__ == "__main__":
    serve({"sweep": sweep, "machine": machine})
