import hysrl_oracle as oracle
import jax
import numpy as np
import pytest

from jaxrl_transfer import TabularMDP, UserError, make_source, make_task
from jaxrl_transfer.envs import shift
from jaxrl_transfer.loop.rollout import rollout

KEY = jax.random.key(0)


@jax.jit
def pair_of(task):
    target, sources = task.build(KEY)
    return target, jax.tree.map(lambda x: x[0], sources)


def test_trap_grid_exact_figures():
    target, source = pair_of(make_task("trap-grid"))
    assert target.optimal_value() == pytest.approx(2.222854, abs=2e-6)
    assert source.optimal_value() == pytest.approx(3.297034, abs=2e-6)
    assert target.value(source.plan().policy) == pytest.approx(0.010358, abs=2e-6)
    assert jax.jit(shift.shifted_set)(target, source).sum() == 11
    assert jax.jit(shift.separation)(target, source) == pytest.approx(1)
    assert jax.jit(shift.reachability)(target) == pytest.approx(0.8698, abs=1e-4)


@pytest.mark.parametrize(
    ("step", "value"),
    list(
        enumerate(
            [2.025887, 1.819475, 1.604948, 1.385087, 1.164245, 0.948552, 0.745394, 0.561801], 1
        )
    ),
)
def test_a_more_slippery_target(step, value):
    target, source = pair_of(make_task("trap-grid", success=0.95 - 0.05 * step))
    assert jax.jit(TabularMDP.optimal_value)(target) == pytest.approx(value, abs=2e-6)
    assert jax.jit(shift.shifted_set)(target, source).sum() == 11 + 35
    assert jax.jit(shift.separation)(target, source) == pytest.approx(0.05 * step, abs=1e-6)
    assert (jax.jit(shift.reachability)(target) < 0.25) == (step >= 6)


def test_hard_family_closed_forms():
    target, source = pair_of(make_task("hard-mdp", gap=0.2, horizon=7, actions=3))
    stays = 7 * (1 - 1 / 7) ** 7
    assert target.optimal_value() == pytest.approx(0.7 * stays, abs=1e-5)
    assert target.value((target.plan().policy + 1) % 3) == pytest.approx(stays / 2, abs=1e-5)
    assert jax.jit(shift.separation)(target, source) == pytest.approx(0.2 / 7, abs=1e-6)


def random_mdp(seed, **optional):
    """By stage, with repeated successors, edge rewards and endings."""
    rng, shape = np.random.default_rng(seed), (3, 4, 2, 3)
    probability = rng.dirichlet(np.ones(3), shape[:3])
    edges = rng.integers(4, size=shape), probability, rng.normal(size=shape)
    return TabularMDP.create(3, *edges, [0.5, 0, 0.2, 0.3], rng.random(shape) < 0.2, **optional)


def test_planning_distance_and_sampling_agree_with_numpy():
    mdp, other = random_mdp(0, reward_noise=0.5), random_mdp(1)
    p, r = oracle.dense(mdp)
    np.testing.assert_allclose(mdp.plan().q, oracle.optimal_q(p, r), atol=1e-5)
    difference = p - oracle.dense(other)[0]
    distance = (np.abs(difference).sum(-1) + np.abs(difference.sum(-1))) / 2
    np.testing.assert_allclose(jax.jit(shift.total_variation)(mdp, other), distance, atol=1e-6)

    policy = jax.random.randint(KEY, (3, 4), 0, 2)
    value = np.asarray(mdp.start) @ oracle.policy_values(p, r, np.asarray(policy))
    assert mdp.value(policy) == pytest.approx(value, abs=1e-5)
    play = jax.jit(jax.vmap(lambda key: rollout(key, mdp, lambda s, h: policy[h, s])))
    episodes = play(jax.random.split(KEY, 40_000))
    assert episodes.reward.sum(1).mean() == pytest.approx(value, abs=0.03)
    assert not (episodes.terminated[:, :-1] * episodes.weight[:, 1:]).any()


def frequencies(rows, stages):
    moves = np.zeros((stages, 4, 2, 5))
    outcome = np.where(rows.terminated, 4, rows.next_obs)
    np.add.at(moves, (rows.step, rows.obs, rows.action, outcome), rows.weight)
    return moves


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("uniform", {"episodes": 30_000}),
        ("reward-free", {"episodes": 30_000}),
        ("every-pair", {"samples": 3000}),
    ],
)
def test_each_source_is_sampled_from_its_own_task(name, table):
    mdps = [random_mdp(seed, reward_noise=0.5) for seed in (0, 1)]
    stacked = jax.tree.map(lambda *x: np.stack(x), *mdps)
    data = jax.jit(lambda envs: make_source(name, **table).collect(KEY, envs))(stacked)
    assert data.weight.shape == (2, 72)
    for index, mdp in enumerate(mdps):
        rows = jax.tree.map(lambda x, index=index: np.asarray(x[index]), data)
        moves, (p, r) = frequencies(rows, 3), oracle.dense(mdp)
        visits = moves.sum(-1)
        often = visits > 1000
        assert often.sum() >= 12
        np.testing.assert_allclose(moves[often][:, :4] / visits[often, None], p[often], atol=0.05)
        rewards = (rows.weight * rows.reward).reshape(3, 4, 2, 3).sum(-1)
        np.testing.assert_allclose(rewards[often] / visits[often], r[often], atol=0.12)
        assert np.median(rows.reward_variance[rows.weight > 300]) == pytest.approx(0.25, abs=0.03)
        assert name == "every-pair" or visits[0].sum() == 30_000


def test_a_source_grows_at_a_fractional_rate():
    _, sources = make_task("hard-mdp").build(KEY)
    source = make_source("uniform", episodes=0, kappa=1.25)
    more = jax.jit(jax.vmap(lambda n: source.collect_more(KEY, sources, n)))(np.arange(1, 9))
    np.testing.assert_array_equal(more.weight.sum((1, 2)), [10, 10, 10, 20] * 2)


def write_task(path, **changes):
    arrays = {
        "transitions": np.full((3, 2, 3), 1 / 3, np.float32),
        "rewards": np.array([[0, 1], [0, 2], [3, 0]]),
        "start": np.array([1, 0, 0]),
    } | changes
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})
    return path


def test_arrays_with_a_source_by_stage(tmp_path):
    source = write_task(
        tmp_path / "s.npz", transitions=np.broadcast_to(np.eye(3)[:, None], (2, 3, 2, 3))
    )
    task = make_task("arrays", target=write_task(tmp_path / "t.npz"), sources=[source], horizon=2)
    assert [float(mdp.optimal_value()) for mdp in pair_of(task)] == pytest.approx([3, 2])


def test_arrays_with_masks_features_and_rewards_on_the_edge(tmp_path):
    transitions, rewards = np.zeros((3, 2, 3)), np.full((3, 2, 3), -np.inf)
    transitions[0, 0, 1:], rewards[0, 0, 1:] = (0.25, 0.75), (8, -4)
    transitions[1:, 1, 0], rewards[1:, 1, 0] = 1, (2, -2)
    known = {"allowed": transitions.any(-1), "features": np.arange(6).reshape(3, 2)}
    target = write_task(tmp_path / "t.npz", transitions=transitions, rewards=rewards, **known)
    sources = [write_task(tmp_path / "s.npz"), target]
    task = make_task("arrays", target=target, sources=sources, horizon=2, reward_bounds=[-4, 8])
    mdp = task.target
    assert mdp.optimal_value() == pytest.approx(0.25 * (8 + 2) + 0.75 * (-4 - 2))
    assert mdp.reward[0, 0, 0][mdp.probability[0, 0, 0] > 0].tolist() == [8, -4]
    assert mdp.spec.features[2].tolist() == [4, 5]
    assert task.sources.allowed.sum((1, 2)).tolist() == [6, 3]


def test_rewards_that_may_be_by_step_or_on_the_edge_are_asked_about(tmp_path):
    def value(rewards):
        arrays = {"transitions": np.full((2, 2, 2), 0.5), "start": np.array([1, 0])}
        path = write_task(tmp_path / "t.npz", rewards=rewards, **arrays)
        return make_task("arrays", target=path, horizon=2).target.optimal_value()

    rewards = np.arange(8).reshape(2, 2, 2)
    assert value(rewards[None]) == 2.5 + (2.5 + 6.5) / 2
    assert value(rewards[..., None]) == 1 + (5 + 7) / 2
    with pytest.raises(UserError, match=r"may be \[S, A, S\] or \[H, S, A\]"):
        value(rewards)


LACKS_ONE = np.full((3, 3, 3), 1 / 3) * (np.arange(9).reshape(3, 3, 1) != 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.full((2, 3, 3), 1 / 3)}, r"is \[A, S, S\].*swapaxes"),
        ({"transitions": np.full((3, 3, 2), 1 / 3)}, r"is \[S, S, A\].*swapaxes"),
        ({"transitions": LACKS_ONE, "allowed": LACKS_ONE.any(-1).T}, r"is \[A, S, S\]"),
        ({"transitions": LACKS_ONE}, r"transitions\[0, 1\] sums to 0.*allowed"),
        ({"rewards": np.zeros((2, 3, 3))}, "actions come first"),
        ({"allowed": np.array([[1, 1], [0, 0], [1, 0]])}, "State 1 has no allowed action"),
        ({"features": np.zeros((2, 2))}, "features has shape"),
        ({"transitions": np.full((3, 2, 3), 0.3)}, r"transitions\[0, 0\] sums to 0.9"),
        ({"start": np.array([1.5, -0.5, 0])}, r"start\[1\] is a negative"),
        ({"rewards": np.array([[0, 1], [0, np.nan], [3, 0]])}, r"rewards\[1, 1\] is not finite"),
        ({"rewards": np.zeros((5, 3, 2))}, "rewards has shape"),
        ({"rewards": np.array([[{}]])}, "npz file of numbers"),
        ({"start": None}, "no array 'start'"),
        ({"transitions": np.full((3, 1, 3), 1 / 3), "rewards": np.zeros((3, 1))}, "but the target"),
    ],
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    source = write_task(tmp_path / "s.npz", **changes)
    with pytest.raises(UserError, match=f"s.npz.*{message}"):
        make_task("arrays", target=write_task(tmp_path / "t.npz"), sources=[source], horizon=2)
