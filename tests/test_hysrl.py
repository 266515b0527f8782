import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_transfer import TabularMDP, make_learner, make_source, make_task, run
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.envs import shift
from jaxrl_transfer.ops.device.lanes import when

OPTIMISED = True
GRID = make_task("trap-grid")
TRAPS = [[1, 2], [2, 1], [2, 3]]


def test_the_papers_experiment():
    source = make_source("reward-free", episodes=100_000)
    state, curve = run(make_learner("hysrl"), GRID, source, episodes=70_000, checkpoints=70)
    target, sources = GRID.build(jax.random.key(0))
    truth = shift.shifted_set(target, jax.tree.map(lambda x: x[0], sources))
    np.testing.assert_array_equal(state.flagged, truth)
    np.testing.assert_array_equal(state.explored, truth)
    switch = state.identification_episodes
    assert 50_000 <= switch <= 65_000
    np.testing.assert_array_equal(curve["phase"], 1 + (curve["episode"] >= switch))
    assert curve["gap"][curve["episode"] >= switch + 5000].max() < 0.02
    assert not curve["stopped"].any() and not curve["certified"].any()


def quick(task=GRID, samples=20_000, episodes=3000, **table):
    learner = make_learner("hysrl", identification_scale=2e-8, **table)
    source = make_source("every-pair", samples=samples)
    return run(learner, task, source, episodes=episodes, checkpoints=3)


def test_when_the_gate_fires_it_is_bpi_ucbvi():
    state, curve = quick(separation=0.1)
    plain_state, plain = run(make_learner("bpi-ucbvi"), GRID, episodes=3000, checkpoints=3)
    assert state.identification_episodes == 0 and (curve["phase"] == 2).all()
    np.testing.assert_array_equal(state.model.moves[0], plain_state.model.moves[0])
    np.testing.assert_allclose(curve["regret"], plain["regret"])


def test_a_thin_source_is_explored_and_not_flagged():
    state, _ = quick(samples=1000)
    assert state.explored.all() and state.flagged.sum() == 11
    assert quick(samples=0)[0].explored.all()


def test_an_uneven_source_that_would_mislead_for_ever_is_set_aside():
    source = make_source("uniform", episodes=10_000)

    def final(**table):
        learner = make_learner("hysrl", identification_scale=2e-8, bonus_scale=5e-4, **table)
        state, curve = run(learner, GRID, source, episodes=90_000, checkpoints=9)
        return state, curve["return"][-1]

    (_, frozen), (state, default) = final(least_source_count=1), final()
    assert frozen < 1.5 and default > 2 and state.explored.all()


def test_source_estimates_stay_frozen_outside_the_explored_set():
    learner, (early, _), (late, _) = make_learner("hysrl"), quick(), quick(episodes=3300)
    assert not early.identifying and early.explored.sum() == 11
    (before, n_before), (after, n_after) = learner.hybrid_model(early), learner.hybrid_model(late)
    trusted = ~early.explored
    assert (n_after[trusted] == 20_000).all() and (n_after > n_before).any()
    on_edges = early.model.edges.spread(trusted)
    np.testing.assert_array_equal(before.probability[on_edges], after.probability[on_edges])


def test_sources_are_pooled_where_they_match():
    learner = make_learner("hysrl")
    state, _ = quick(make_task("trap-grid", source_traps=[[], [], TRAPS[:1]]), least_source_count=1)
    assert state.flagged.sum() == state.explored.sum() == 7
    np.testing.assert_array_equal(state.matches[0], state.matches[1])
    counts = learner.hybrid_model(state)[1][0]
    assert (counts[0] == 60_000).all() and (counts[6] == 20_000).all()


def coin(**optional):
    """One step, one state and two actions: small enough for the unscaled rules to fire."""
    edges = np.zeros((1, 2, 1)), np.ones((1, 2, 1)), np.array([[[0.2], [0.9]]])
    mdp = TabularMDP.create(1, *edges, [1.0], **optional)
    return FixedTask(mdp, stack([mdp]))


@pytest.mark.parametrize(
    ("scale", "optional", "certified"),
    [
        (1.0, {"reward_bounds": (0, 1)}, True),
        (0.5, {"reward_bounds": (0, 1)}, False),
        (1.0, {"reward_bounds": (0, 1), "reward_noise": 0.01}, False),
        (1.0, {}, False),
    ],
)
def test_stopping_is_certified_only_under_the_theorem(scale, optional, certified):
    learner = make_learner("bpi-ucbvi", bonus_scale=scale, epsilon=0.2)
    _, curve = run(learner, coin(**optional), episodes=30_000, checkpoints=3)
    assert curve["stopped"].all() and curve["certified"][-1] == certified
    assert curve["bound"][-1] <= 0.2 and curve["gap"][-1] == 0
    assert curve["samples"][0] == curve["samples"][-1] < 10_000
    assert np.isfinite(curve["return"][0]) and np.isnan(curve["return"][1:]).all()


@pytest.mark.parametrize(("scale", "certified"), [(1.0, True), (0.1, False)])
def test_hysrl_certifies_with_a_trusted_source(scale, certified):
    learner = make_learner(
        "hysrl", bonus_scale=1, identification_scale=scale, separation=1, reachability=1
    )
    source = make_source("every-pair", samples=20_000)
    state, curve = run(learner, coin(reward_bounds=(0, 1)), source, episodes=200_000, checkpoints=1)
    assert state.stopped and not state.explored.any() and curve["certified"][0] == certified


def test_a_lane_that_stops_early_is_frozen_beside_one_that_goes_on():
    def curve(epsilon):
        learner = make_learner("bpi-ucbvi", bonus_scale=1).replace(epsilon=epsilon)
        return run(learner, coin(reward_bounds=(0, 1)), episodes=3000, checkpoints=3)[1]

    both = jax.vmap(curve)(jnp.array([0.8, 0.0]))
    np.testing.assert_array_equal(both["stopped"][:, -1], [True, False])
    assert both["samples"][0, -1] == curve(0.8)["samples"][-1] < both["samples"][1, -1] == 3000


def test_a_branch_that_no_lane_needs_does_not_run():
    calls = []

    def lane(flag):
        def costly():
            jax.debug.callback(lambda: calls.append(1))
            return 1

        return when(flag, costly, 0)

    lanes = jax.jit(jax.vmap(jax.vmap(lane)))
    assert lanes(jnp.zeros((2, 2), bool)).sum() == 0 and not calls
    np.testing.assert_array_equal(lanes(jnp.eye(2, dtype=bool)), np.eye(2))
    jax.effects_barrier()
    assert calls
