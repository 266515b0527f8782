"""The tasks that the shift suite adds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl_transfer import UserError, make_task

TRAPS = [[1, 2], [2, 1], [2, 3]]


def built(name, seed=0, **table):
    task = make_task(name, **table)
    return jax.tree.map(np.asarray, jax.jit(type(task).build)(task, jax.random.key(seed)))


def test_random_mdp_follows_its_definition():
    target, sources = built("random-mdp", states=500, sources=2, redrawn=0.5)
    successor = np.sort(target.successor, -1)
    assert (np.diff(successor) > 0).all() and (successor.min(), successor.max()) == (0, 499)
    assert stats.chisquare(np.bincount(successor.ravel())).pvalue > 1e-3
    assert stats.kstest(target.probability[..., 0].ravel(), stats.beta(1, 2).cdf).pvalue > 1e-3
    assert stats.kstest(np.cbrt(target.reward[..., 0]).ravel(), "uniform").pvalue > 1e-3
    redrawn = (sources.probability != target.probability).any(-1)
    assert redrawn[0].sum() == 1000 and (redrawn.sum(0) == 1).all()
    other, _ = built("random-mdp", 1, states=500, sources=2, redrawn=0.5)
    assert (other.successor != target.successor).mean() > 0.9


def test_the_chain_can_be_climbed_in_the_target_only():
    target, sources = jax.tree.map(jnp.asarray, built("chain"))
    # Seven moves up, each with chance 1/3, then 1 for each step that is left.
    arrival = np.arange(7, 25)
    climbing = stats.nbinom.pmf(arrival - 7, 7, 1 / 3) @ (25 - arrival)
    assert target.value(jnp.ones((25, 8), int)) == pytest.approx(climbing, rel=1e-5)
    assert jax.tree.map(lambda x: x[0], sources).optimal_value() == pytest.approx(25 * 0.05)


def test_the_grids_prize_moves_and_its_actions_rotate():
    target, sources = built("trap-grid", prize=[1, 0], source_traps=TRAPS, source_rotation=1)
    moved = target.reward[0, :, 0, 0] - sources.reward[0, 0, :, 0, 0]
    np.testing.assert_allclose(moved, 0.15 * (np.eye(17)[4] - np.eye(17)[7]))
    np.testing.assert_array_equal(sources.probability[0], np.roll(target.probability, -1, 2))


@pytest.mark.parametrize(
    ("name", "table"), [("random-mdp", {"states": 2}), ("trap-grid", {"prize": [4, 0]})]
)
def test_impossible_settings_are_refused(name, table):
    with pytest.raises(UserError):
        make_task(name, **table)
