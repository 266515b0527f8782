"""Our side of each comparison, through the planner, scheduler and programs that sweeps use."""

import jax

from bench.timing import measure, serve
from jaxrl_transfer.sweep import api, program, workers


def sweep(config, seconds, grow="episodes", unit=1, tries=5):
    """Episodes a second, times `unit`. `grow` is the key that is raised to make a long run."""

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
    names = [pool.name for pool in workers.local_pools()]
    return {"pools": names, "jax": jax.__version__, "has_accelerator": len(names) > 1}


if __name__ == "__main__":
    serve({"sweep": sweep, "machine": machine})
