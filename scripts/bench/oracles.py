"""Check this machine's default device against the tests' float64 oracles."""

import sys

import jax
import numpy as np

from bench.launch import ROOT
from bench.timing import serve
from jaxrl_transfer import make_task, ops


def check():
    sys.path.append(str(ROOT / "tests"))
    import hysrl_oracle as oracle

    rng, (horizon, states, actions) = np.random.default_rng(0), (10, 64, 4)
    pairs = horizon, states, actions
    p, r = rng.dirichlet(np.ones(states), pairs), rng.random(pairs)
    n = rng.integers(10**5, 10**6, pairs)
    # Under vmap the backups are matrix products, which is where reduced precision would show.
    scales = np.array([2e-3, 1e-4])
    bounds = jax.vmap(lambda scale: ops.value_bounds(p, r, n, horizon, 0.1, scale)[:2])(scales)
    w = jax.vmap(lambda scale: ops.uncertainty(p, n, horizon, 0.1, scale).w)(scales)
    target, _ = make_task("trap-grid").build(jax.random.key(0))
    errors = [
        np.array(bounds)[:, 0] - oracle.bounds(p, r, n, 0.1, scales[0])[:2],
        w[0] - oracle.uncertainty(p, n, 0.1, scales[0]),
        ops.backward_induction(p, r, horizon).q - oracle.optimal_q(p, r),
        target.plan().q - oracle.optimal_q(*oracle.dense(target)),
    ]
    error = float(np.max([np.abs(error).max() for error in errors]))
    assert error < 1e-4, f"results are off by {error}"
    return {"error": error}


if __name__ == "__main__":
    serve({"check": check})
