"""The tasks that the shift suite adds, and its learners on them, compiled as users get them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxrl_transfer import UserError, make_learner, make_source, make_task, testing
from jaxrl_transfer.core import catalog

OPTIMISED = True
TRAPS = [[1, 2], [2, 1], [2, 3]]
OPERATIONS = [name for name, at in catalog.TASKS.items() if at.startswith("envs.operations")]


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


def test_random_mdp_shifts_the_targets_rewards_alone():
    target, sources = built(
        "random-mdp", redrawn=0.0, reward_offset=-10.0, common_shift=5.0, action_shift=0.3
    )
    shift = (target.reward - sources.reward[0])[0, :, :, 0]
    assert np.ptp(shift, axis=0).max() < 1e-5 and np.ptp(shift[0]) > 0.1 and 4 < shift.mean() < 6
    assert sources.reward.min() >= -10 and sources.reward.max() <= -9


@pytest.mark.parametrize(("demand", "price"), [(7.0, 9.0), (40.0, 8.0)])
def test_inventory_has_the_value_of_its_definition(demand, price):
    stock, order, wanted = np.indices((21, 11, 150))
    shelf = np.minimum(stock + order, 20)
    sold = np.minimum(shelf, wanted)
    reward = price * sold - 3 * order - 4 * (order > 0) - 0.5 * (shelf - sold) - 2 * (wanted - sold)
    values = np.zeros(21)
    for _ in range(12):
        values = (stats.poisson.pmf(wanted, demand) * (reward + values[shelf - sold])).sum(2).max(1)
    target, _ = jax.tree.map(jnp.asarray, built("inventory", demand=demand, price=price))
    assert jax.jit(type(target).optimal_value)(target) == pytest.approx(values[0], abs=0.05)


def test_markdown_has_the_value_of_its_definition():
    stock, level, wanted = np.indices((31, 4, 31))
    price, sold = np.array([50, 45, 37.5, 30])[level], np.minimum(stock, wanted)
    chance = stats.poisson.pmf(wanted, 3 * np.exp(-3 * (price - 45) / 45))
    values = np.zeros(31)
    for _ in range(8):
        values = (chance * (price * sold + values[stock - sold])).sum(2).max(1)
    target, _ = jax.tree.map(jnp.asarray, built("markdown"))
    assert jax.jit(type(target).optimal_value)(target) == pytest.approx(values[30], abs=0.05)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operations_task_is_proper_and_its_sources_plan_falls_short(name):
    target, sources = built(name)
    for mdp in (target, sources):
        np.testing.assert_allclose(mdp.probability.sum(-1), 1, 1e-5)
        assert mdp.successor.min() >= 0 and mdp.successor.max() < len(target.start)
    source = jax.tree.map(lambda x: x[0], sources)
    assert jax.jit(lambda x, y: x.optimal_value() - x.value(y.plan().policy))(target, source) > 0.1


@pytest.fixture(scope="module")
def regret():
    task, trials = make_task("random-mdp", states=12, horizon=8), {}

    def mean_regret(name, transfer=None, **changes):
        if name not in trials:
            trials[name] = testing.Trial(
                make_learner(name), task, make_source("every-pair", samples=50)
            )
        run = trials[name].run.replace(task=task.replace(**changes))
        if transfer is not None:
            run = run.replace(learner=run.learner.replace(transfer=transfer))
        runs = [trials[name].play(100, run.replace(seed=seed)) for seed in range(24)]
        return np.mean([scores["regret"] for _, scores in runs])

    return mean_regret


@pytest.mark.parametrize("name", ["adaptive", "psrl", "ucbvi", "source-policy"])
def test_costs_far_from_zero_change_no_regret(regret, name):
    assert regret(name, reward_offset=-1000.0) == pytest.approx(regret(name), rel=0.15)


@pytest.mark.parametrize("shift", [{"common_shift": -30.0}, {"action_shift": 0.3}])
def test_a_source_that_is_right_up_to_a_shared_shift_halves_the_regret(regret, shift):
    helped, alone = (regret("adaptive", x, redrawn=0.0, **shift) for x in (True, False))
    assert helped < 0.45 * alone


def test_a_useless_source_costs_little(regret):
    assert regret("adaptive", redrawn=1.0) < 1.25 * regret("adaptive", False, redrawn=1.0)


def test_a_source_helps_where_a_sale_is_both_reward_and_move():
    source = make_source("every-pair", samples=200)
    trial = testing.Trial(make_learner("adaptive"), make_task("markdown"), source)

    def scores(transfer):
        run = trial.run.replace(learner=trial.run.learner.replace(transfer=transfer))
        runs = [trial.play(500, run.replace(seed=seed))[1] for seed in range(12)]
        return np.mean([[x["regret"], x["gap"]] for x in runs], 0).ravel()

    (helped, gap), (alone, _) = scores(True), scores(False)
    assert helped < 0.85 * alone and gap < 6
