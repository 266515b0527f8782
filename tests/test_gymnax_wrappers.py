"""gymnax environments with wrappers or their own `step`, against those steps themselves."""

import itertools

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments.classic_control.cartpole import CartPole
from gymnax.wrappers import compat, purerl

from jaxrl_transfer import UserError, make_task
from jaxrl_transfer.loop.rollout import rollout

KEY, NUMBERS = jax.random.key(0), itertools.count()


def task(env, horizon=30, **target):
    gymnax.register(name := f"Wrapped-v{next(NUMBERS)}", lambda: env)
    return make_task("gymnax", id=name, horizon=horizon, target=target).target


def play(env, action=1):
    """The rows that count, of an episode of one action."""
    rows = jax.jit(lambda env: rollout(KEY, env, lambda obs, h: action))(env)
    return jax.tree.map(lambda column: np.asarray(column)[np.asarray(rows.weight) > 0], rows)


def assert_same(rows, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), rows, expected)


class Fined(CartPole):
    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = super().step(key, state, action, params)
        return obs, state, reward - 5, *rest


class Doubled(purerl.GymnaxWrapper):
    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return 2 * obs, state

    def step(self, key, state, action, params=None):
        obs, *rest, info = self._env.step(key, state, action, params)
        return 2 * obs, *rest, self.info(info)

    def info(self, info):
        return info | {"final_observation": 2 * info["final_observation"]}


@pytest.mark.parametrize(("horizon", "terminated"), [(30, True), (4, False)])
def test_wrappers_and_overrides_run_and_keep_the_last_observation(horizon, terminated):
    changes = {"masscart": 2.0, "max_steps_in_episode": horizon}  # so either ending resets
    bare = play(make_task("gymnax", id="CartPole-v1", horizon=horizon, target=changes).target)
    assert bare.terminated[-1] == terminated
    wrapped = purerl.LogWrapper(Doubled(Fined()))
    expected = bare.replace(obs=2 * bare.obs, next_obs=2 * bare.next_obs, reward=bare.reward - 5)
    for env in wrapped, compat.LegacyStepAPIWrapper(wrapped):
        assert_same(play(task(env, horizon, **changes)), expected)


def test_a_wrapper_keeps_its_own_state():
    always_the_first = task(purerl.StickyActionWrapper(CartPole(), 1.0))
    assert_same(play(always_the_first, 1).next_obs, play(task(CartPole()), 0).next_obs)


class Forgetful(Doubled):
    def info(self, info):
        return info


class Silent(Doubled):
    def info(self, info):
        return {}


class Limited(purerl.GymnaxWrapper):
    def step(self, key, state, action, params=None):
        return self._env.step(key, state, action, params.replace(max_steps_in_episode=3))


@pytest.mark.parametrize("wrapper", [Forgetful, Silent, Limited])
def test_a_wrapper_that_would_let_a_reset_leak_in_is_refused(wrapper):
    with pytest.raises(UserError, match=r"final_observation.*before the horizon"):
        task(wrapper(CartPole()))


def test_a_fault_that_loading_did_not_meet_fails_the_run():
    class LimitedAtSpeed(purerl.GymnaxWrapper):
        def step(self, key, state, action, params=None):
            limit = jnp.where(state.x_dot > 1.3, 0, 500)
            return self._env.step(key, state, action, params.replace(max_steps_in_episode=limit))

    env = task(LimitedAtSpeed(CartPole()), 10, theta_threshold_radians=9.0)
    assert np.isnan(play(env, 1).reward).any() and np.isfinite(play(env, 0).reward).all()


def test_a_wrapped_task_loads_under_jit():
    @jax.jit
    def paid():
        return rollout(KEY, task(Fined(), 3), lambda obs, h: 0).reward

    assert paid().tolist() == [-4] * 3
