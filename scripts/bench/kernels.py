"""The imported kernels, each beside the fastest thing that a user would otherwise call."""

import warnings

import numpy as np

from bench.launch import launch, print_table
from bench.timing import measure, serve

BATCH, HORIZON, RIDGE = 256, 20, 0.1


def planning(rng, states, actions):
    from quantecon.markov import DiscreteDP, backward_induction

    from jaxrl_transfer import ops

    def inputs():
        return rng.dirichlet(np.ones(states), (states, actions)), rng.random((states, actions))

    def numpy(p, r):
        """Takes a batch as it is."""
        flat, values, policy = p.reshape(*p.shape[:-3], -1, states), r[..., :1] * 0, []
        for _ in range(HORIZON):
            q = r + (flat @ values).reshape(r.shape)
            policy.append(q.argmax(-1))
            values = q.max(-1, keepdims=True)
        return values[..., 0]

    def quantecon(p, r):
        return backward_induction(DiscreteDP(r, p, 1.0), HORIZON)[0][0]

    def ours(p, r):
        plan = ops.backward_induction(p, r, HORIZON)
        return plan.values[0], plan.policy

    return inputs, ours, {"NumPy": numpy, "QuantEcon": _each(quantecon, 3)}


def gram(rng, points, size):
    from scipy.spatial.distance import cdist
    from sklearn.metrics.pairwise import rbf_kernel

    from jaxrl_transfer import ops

    peers = {
        "scikit-learn": _each(lambda x: rbf_kernel(x, gamma=0.5)),
        "SciPy": _each(lambda x: np.exp(-cdist(x, x, "sqeuclidean") / 2)),
    }
    return (
        lambda: (rng.normal(size=(points, size)),),
        lambda x: (ops.gram(ops.Kernel(), x, x),),
        peers,
    )


def dual_ridge(rng, points):
    from scipy import linalg
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.metrics.pairwise import rbf_kernel

    from jaxrl_transfer import ops

    def inputs():
        return rbf_kernel(rng.normal(size=(points, 4))), rng.normal(size=points)

    def scipy(k, y):
        factor = linalg.cho_factor(k + RIDGE * np.eye(points, dtype="f"), check_finite=False)
        return linalg.cho_solve(factor, y, check_finite=False)

    def sklearn(k, y):
        return KernelRidge(RIDGE, kernel="precomputed").fit(k, y).dual_coef_

    def ours(k, y):
        return (ops.DualRidge.fit(k, np.ones(points, "f"), RIDGE).solve(y),)

    return inputs, ours, {"scikit-learn": _each(sklearn), "SciPy": _each(scipy)}


def feature_ridge(rng, rows, size):
    from scipy import linalg
    from sklearn.linear_model import ridge_regression

    from jaxrl_transfer import ops

    def scipy(x, y):
        factor = linalg.cho_factor(x.T @ x + RIDGE * np.eye(size, dtype="f"), check_finite=False)
        return linalg.cho_solve(factor, y @ x, check_finite=False)

    def ours(x, y):
        return (ops.FeatureRidge.fit(x, np.ones(rows, "f"), RIDGE).solve(y @ x),)

    peers = {
        "scikit-learn": _each(lambda x, y: ridge_regression(x, y, RIDGE)),
        "SciPy": _each(scipy),
    }
    return lambda: (rng.normal(size=(rows, size)), rng.normal(size=rows)), ours, peers


CASES = {
    "`backward_induction`, 30 x 4": (planning, 30, 4),
    "`backward_induction`, 200 x 6": (planning, 200, 6),
    "`gram`, 64 x 3": (gram, 64, 3),
    "`gram`, 400 x 20": (gram, 400, 20),
    "`DualRidge`, 48 points": (dual_ridge, 48),
    "`DualRidge`, 300 points": (dual_ridge, 300),
    "`FeatureRidge`, 200 x 16": (feature_ridge, 200, 16),
    "`FeatureRidge`, 2,000 x 100": (feature_ridge, 2000, 100),
}


def _each(function, rank=2):
    """For a peer that takes one problem at a time."""
    return lambda *x: function(*x) if x[0].ndim == rank else list(map(function, *x))


def compare(seconds):
    """For each case, alone and in a batch: our rate, the fastest peer, and its rate."""
    import jax

    import jaxrl_transfer as jt

    jt.tune_cpu()
    warnings.simplefilter("ignore")
    rows = {}

    def rate(function, *arguments):
        def run(count):
            for _ in range(count):
                function(*arguments)
            return count

        return measure(run, seconds, tries=3)["rate"]

    for name, (make, *sizes) in CASES.items():
        inputs, ours, peers = make(np.random.default_rng(0), *sizes)
        one = [np.float32(x) for x in inputs()]
        batch = [np.stack([x] * BATCH) for x in one]
        rows[name] = []
        for arguments, function in ((one, jax.jit(ours)), (batch, jax.jit(jax.vmap(ours)))):
            placed = jax.device_put(arguments)
            expected = next(iter(peers.values()))(*arguments)
            np.testing.assert_allclose(function(*placed)[0], expected, 1e-2, 1e-2)
            ours_rate = rate(lambda f=function, x=placed: jax.block_until_ready(f(*x)))
            theirs = {peer: rate(call, *arguments) for peer, call in peers.items()}
            rows[name].append((ours_rate, max(theirs, key=theirs.get), max(theirs.values())))
    return {"rows": rows}


def print_kernels():
    found = launch("kernels", "compare", seconds=0.1)
    header = ["Kernel", "Alone, µs", "Over the fastest peer", f"Batch of {BATCH}, ms", "Over it"]
    rows = (
        [
            name,
            f"{1e6 / a:,.0f}",
            f"{a / x:.1f} ({first})",
            f"{1e3 / b:,.1f}",
            f"{b / y:.1f} ({second})",
        ]
        for name, ((a, first, x), (b, second, y)) in found.get("rows", {}).items()
    )
    print_table(header, rows)


if __name__ == "__main__":
    serve({"compare": compare})
