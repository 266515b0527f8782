"""Gymnasium, ICU-Sepsis and gymnax tasks, against published values and the packages' own steps."""

import sys

import gymnasium
import gymnax
import jax
import numpy as np
import pytest
import scipy.sparse
from gymnasium.envs.toy_text import CliffWalkingEnv

from jaxrl_transfer import UserError, make_learner, make_task, run
from jaxrl_transfer.envs import gymnax_env
from jaxrl_transfer.loop.rollout import rollout

SEPSIS = "Sepsis/ICU-Sepsis-v2"
optimal_value = jax.jit(lambda mdp: mdp.optimal_value())


def gymnasium_task(name, horizon=50, sources=(), **target):
    return make_task("gymnasium", id=name, horizon=horizon, target=target, sources=sources)


def first_source(task):
    return jax.tree.map(lambda x: x[0], task.sources)


@pytest.mark.parametrize(
    ("name", "horizon", "arguments", "value"),
    [
        ("FrozenLake-v1", 20, {}, 0.199133),
        ("FrozenLake-v1", 20, {"success_rate": 0.8}, 0.784611),
        ("FrozenLake8x8-v1", 50, {}, 0.228351),
        ("CliffWalking-v1", 50, {}, -13),
        ("CliffWalkingSlippery-v1", 50, {}, -47.102230),
        ("Taxi-v4", 50, {}, 7.93),
        ("Taxi-v4", 50, {"is_rainy": True}, 3.954548),
    ],
)
def test_exact_values_of_toy_text(name, horizon, arguments, value):
    target = gymnasium_task(name, horizon, **arguments).target
    assert optimal_value(target) == pytest.approx(value, abs=1e-4)


def test_the_dry_cliffs_policy_falls_off_the_slippery_one():
    task = gymnasium_task("CliffWalking-v1", sources=[{}], is_slippery=True)
    assert task.target.mean_reward[0, 36, 0] == pytest.approx(-34)
    assert task.target.spec.reward_bounds.tolist() == [-100, -1]
    value = jax.jit(lambda task: task.target.value(first_source(task).plan().policy))(task)
    assert value == pytest.approx(-678, abs=0.5)


def test_masks_are_the_packages_own():
    taxi = make_task("gymnasium", id="Taxi-v4", horizon=50, action_mask=True).target
    env = gymnasium.make("Taxi-v4")
    for seed in range(20):
        state, info = env.reset(seed=seed)
        assert taxi.spec.allowed[state].tolist() == info["action_mask"].tolist()
    assert optimal_value(taxi) == pytest.approx(7.93, abs=1e-4)
    assert taxi.spec.reward_bounds.tolist() == [-1, 20]

    allowed = np.asarray(
        make_task("gymnasium", id=SEPSIS, horizon=5, action_mask=True).target.allowed
    )
    listed = gymnasium.make(SEPSIS).unwrapped.dynamics["admissible_actions"]
    assert [set(np.flatnonzero(row)) for row in allowed[:713]] == [*map(set, listed[:713])]
    with pytest.raises(UserError, match=r"action_mask\(state\)"):
        make_task("gymnasium", id="FrozenLake-v1", horizon=5, action_mask=True)


@pytest.fixture(scope="module")
def sepsis():
    return gymnasium_task(SEPSIS, sources=[{}], tolerant_from_sofa=8)


def test_exact_values_of_icu_sepsis(sepsis):
    mdp = first_source(sepsis)
    assert optimal_value(mdp) == pytest.approx(0.869139, abs=1e-4)
    assert (
        sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 2**26
    )  # dense would be 103 MB a table

    # The package's expert is stochastic, so these values come from the converted tables in NumPy.
    going_on = np.zeros((716, 25, 716))
    state, action, _ = np.indices(mdp.successor.shape[1:], sparse=True)
    np.add.at(going_on, (state, action, mdp.successor[0]), (mdp.probability * ~mdp.terminated)[0])
    reward, start = np.asarray(mdp.mean_reward[0]), np.asarray(mdp.start)
    expert = gymnasium.make(SEPSIS).unwrapped.expert_policy
    for policy, values in (
        (expert, (0.777809, 0.781845)),
        (0 * expert + 0.04, (0.775435, 0.780071)),
    ):
        step, paid = np.einsum("sa,sat->st", policy, going_on), (policy * reward).sum(1)
        returns = [np.zeros(716)]
        for _ in range(500):
            returns.append(paid + step @ returns[-1])
        assert (start @ returns[50], start @ returns[500]) == pytest.approx(values, abs=1e-4)
    best = np.zeros(716)
    backup = scipy.sparse.csr_array(going_on.reshape(-1, 716))
    for _ in range(500):
        best = (reward + (backup @ best).reshape(716, 25)).max(1)
    assert start @ best == pytest.approx(0.875142, abs=1e-4)


def test_the_sepsis_shift_weakens_doses_in_the_sickest_states_only(sepsis):
    sick = gymnasium.make(SEPSIS).unwrapped.sofa_scores >= 8
    target, source = (np.asarray(x.probability[0]) for x in (sepsis.target, first_source(sepsis)))
    np.testing.assert_array_equal(target[~sick], source[~sick])
    np.testing.assert_array_equal(target[sick, 5 * 3 + 1], source[sick, 5 * 2 + 0])
    assert (target != source).any()


class DoubledRewards(CliffWalkingEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, 2 * reward, *rest


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("FrozenLake-v1", {"success_rate": 1.2}, r"P\[0\]\[0\] has a negative probability"),
        ("FrozenLake-v1", {"succes_rate": 0.5}, "succes_rate"),
        ("FrozenLake-v1", {"sources": [{"map_name": "8x8"}]}, r"\(64, 4\), but the target"),
        ("FrozenLake-v1", {"max_episode_steps": 5}, "horizon is the time limit"),
        ("FrozenLak-v1", {}, "Did you mean: `FrozenLake`"),
        ("Taxi-v4", {"fickle_passenger": True}, "hidden state"),
        ("CartPole-v1", {}, "no transition table"),
        ("Doubled-v0", {}, "does not list"),
        (SEPSIS, {"tolerant_from": 8}, "Did you mean 'tolerant_from_sofa'"),
    ],
)
def test_what_cannot_be_converted_exactly_is_refused(name, arguments, message, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Doubled-v0", DoubledRewards)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with pytest.raises(UserError, match=message):
        gymnasium_task(name, **arguments)


@pytest.mark.parametrize(
    ("task", "name", "extra"),
    [
        ("gymnasium", "Taxi-v4", "gymnasium"),
        ("gymnasium", SEPSIS, "icu-sepsis"),
        ("gymnax", "CartPole-v1", "gymnax"),
    ],
)
def test_a_missing_package_gives_the_install_command(task, name, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra.replace("-", "_"), None)
    gymnax_env.registered.cache_clear()
    with pytest.raises(UserError, match=rf'pip install ".\[{extra}\]"'):
        make_task(task, id=name, horizon=5)


def test_toy_text_tells_termination_from_the_horizon():
    lake = gymnasium_task("FrozenLake-v1", 4, is_slippery=False).target
    play = jax.jit(lambda action: rollout(jax.random.key(0), lake, lambda obs, h: action))
    into_hole, along_the_top = play(1), play(2)
    assert into_hole.next_obs[:3].tolist() == [4, 8, 12] and into_hole.terminated[2]
    assert into_hole.weight.tolist() == [1, 1, 1, 0]
    assert along_the_top.weight.all() and not along_the_top.terminated.any()


def cartpole(horizon=30, **target):
    return make_task("gymnax", id="CartPole-v1", horizon=horizon, target=target)


def test_gymnax_keeps_the_last_observation_and_both_endings():
    play = jax.jit(lambda env: rollout(jax.random.key(0), env, lambda obs, h: 1))
    rows = play(cartpole(force_mag=7.0).target)
    steps = int(rows.weight.sum())
    assert 0 < steps < 30 and rows.terminated[:steps].tolist() == [False] * (steps - 1) + [True]

    env, params = gymnax.make("CartPole-v1")
    state = gymnax.environments.classic_control.cartpole.EnvState(0, *rows.obs[0])
    for step in range(steps):
        _, state, *_, info = env.step(jax.random.key(1), state, 1, params.replace(force_mag=7.0))
        np.testing.assert_allclose(rows.next_obs[step], info["final_observation"], 1e-4, 1e-6)

    endless = play(cartpole(x_threshold=1e9, theta_threshold_radians=1e9).target)
    assert endless.weight.all() and not endless.terminated.any()
    heavier = play(cartpole(force_mag=7.0, masscart=3.0).target)
    assert heavier.weight.sum() > steps


def test_gymnax_parameters_are_checked_and_tell_stored_results_apart():
    def leaves(force):
        return [(x.dtype, x.tolist()) for x in jax.tree.leaves(cartpole(force_mag=force))]

    assert leaves(8) != leaves(7) == leaves(7.0)
    for arguments, message in (
        ({"force": 1}, "force_mag"),
        ({"force_mag": "high"}, "must be a number"),
        ({"max_steps_in_episode": 10}, "horizon is the time limit"),
    ):
        with pytest.raises(UserError, match=message):
            cartpole(**arguments)
    with pytest.raises(UserError, match=r"continuous actions.*action_levels"):
        run(make_learner("rwt-dqn"), make_task("gymnax", id="Pendulum-v1", horizon=5), episodes=1)
