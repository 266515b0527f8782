"""The cases and arms of the preset `sim-to-real`, with logs of a noisy rule.

    python scripts/sim_to_real.py log pooled --cases cartpole car --episodes 3
    python scripts/sim_to_real.py log --cases distracted-16

Episode 0 of `log` is the `source` arm. Unlike a sweep, it scores puddle world with its
authors' discount.
"""

import argparse
import itertools

import jax
import jax.numpy as jnp
import pandas as pd

import jaxrl_transfer as jt
from jaxrl_transfer.core.data import Spec, stack
from jaxrl_transfer.core.protocols import Env
from jaxrl_transfer.core.pytree import static
from jaxrl_transfer.core.runtime import cache_compiled_programs, jitted, program
from jaxrl_transfer.core.simulator import checked_ranges
from jaxrl_transfer.core.stages import driven
from jaxrl_transfer.loop.rollout import Stream, rollout, stream_key
from jaxrl_transfer.loop.simulation import PureSimulation
from jaxrl_transfer.sweep import document

PRESET = document.read(document.PRESETS["sim-to-real"])
LOG_EPISODES, TEST_EPISODES = 100, 50
# A cheaper learner than the default is enough to play puddle world's sources.
PUDDLE_PLAYER = {"name": "residual", "rounds": 40}


def swing_up(obs):
    cos, sin, speed = obs
    return 2 * jnp.where(cos > 0.85, 5 * sin + speed < 0, speed * (speed**2 + 30 * (cos - 1)) < 0)


RULES = {
    "CartPole-v1": lambda obs: obs[2] + obs[3] / 2 > 0,
    "MountainCar-v0": lambda obs: 2 * (obs[1] > 0),
    "Pendulum-v1": swing_up,
    "Acrobot-v1": lambda obs: 2 * (obs[5] > 0),
}


class Distracted(Env):
    """A task with further coordinates that wander and mean nothing."""

    inner: Env
    extra: int = static()

    @property
    def id(self):
        return self.inner.id

    @property
    def spec(self) -> Spec:
        return self.inner.spec.replace(obs_shape=(self.inner.spec.obs_shape[0] + self.extra,))

    def reset(self, key):
        inner_key, key = jax.random.split(key)
        (state, obs), noise = self.inner.reset(inner_key), jax.random.normal(key, (self.extra,))
        return (state, noise), jnp.append(obs, noise)

    def step(self, key, state, action, h):
        inner_key, key = jax.random.split(key)
        noise = 0.95 * state[1] + 0.31 * jax.random.normal(key, (self.extra,))
        inner, obs, reward, ended = self.inner.step(inner_key, state[0], action, h)
        return (inner, noise), jnp.append(obs, noise), reward, ended


def environments(case):
    """`distracted-N` is `car-reversed` with N coordinates in all."""
    if case.startswith("distracted-"):
        extra = int(case.removeprefix("distracted-")) - 2
        return [Distracted(env, extra) for env in environments("car-reversed")]
    table = dict(PRESET["cases"][case]["task"])
    return jt.make_task(table.pop("name"), **table).build(jax.random.key(0))


def rule_log(sources, seed):
    """Episodes of the task's rule, with from 10% to 100% of the actions random."""
    env = first(sources)

    def play(key, randomness):
        env_key, luck_key = jax.random.split(key)
        luck = jax.random.uniform(luck_key, (env.spec.horizon, 2))
        random = (luck[:, 1] * env.spec.num_actions).astype(int)
        return rollout(
            env_key,
            env,
            lambda obs, h: jnp.where(luck[h, 0] < randomness, random[h], RULES[env.id](obs)),
        )

    keys = jax.random.split(stream_key(seed, Stream.SOURCE), LOG_EPISODES)
    return stack([jax.vmap(play)(keys, jnp.linspace(0.1, 1, LOG_EPISODES)).flatten()])


def learner_log(sources, seed):
    source = jt.make_source("learner", learner=PUDDLE_PLAYER, episodes=20)
    return source.load(None).collect(stream_key(seed, Stream.SOURCE), sources)


@program
def episode(learner, state, env, seed, number):
    keys = jax.random.split(stream_key(seed, Stream.LEARNER, number), env.spec.horizon + 1)
    env_key = stream_key(seed, Stream.ENVIRONMENT, number)
    return keys[-1], rollout(env_key, env, lambda obs, h: learner.act(keys[h], state, obs, h))


@program
def value(learner, state, env, seed, discount):
    keys = jax.random.split(stream_key(seed, Stream.EVALUATION), TEST_EPISODES)
    rewards = jax.vmap(lambda key: rollout(key, env, learner.recommend(state)).reward)(keys)
    return (rewards * discount ** jnp.arange(env.spec.horizon)).sum(1).mean()


def scores(case, label, seed, episodes):
    """A row for each checkpoint."""
    (env, sources), table = environments(case), dict(PRESET["learners"][label])
    table.pop("episodes", None)
    learner = jt.make_learner(table.pop("name", label), **table)
    collect, discount = (learner_log, 0.99) if case == "puddle-world" else (rule_log, 1.0)
    log = jitted(collect)(sources, seed)
    spec = env.spec.replace(capacity=log.weight.size + episodes * env.spec.horizon)
    source = PRESET["cases"].get(case, {}).get("source", {})
    simulation = PureSimulation(checked_ranges(source.get("ranges", {})), first(sources))
    equipped = learner.with_simulator(simulation) or learner
    # In stages, all cases of one shape share their programs.
    call = driven(lambda news: None) if learner.runs_in_stages else jitted
    state = call(type(learner).init)(equipped, stream_key(seed, Stream.LEARNER), spec, log)
    for number in range(episodes + 1):
        if number:
            key, rows = episode(learner, state, env, seed, number)
            state = call(type(learner).update)(equipped, key, state, rows)
        if number in (0, *PRESET["checkpoints"]):
            yield case, label, seed, number, float(value(learner, state, env, seed, discount))


def first(sources):
    return jax.tree.map(lambda x: x[0], sources)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("arms", nargs="+", choices=list(PRESET["learners"]))
    parser.add_argument("--cases", nargs="+", default=[""], help="names, or their first words")
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--first-seed", type=int, default=0, help="tuning starts at 1,000")
    parser.add_argument("--episodes", type=int, default=20)
    parser.add_argument("--csv", help="a file to add every seed's scores to")
    options = parser.parse_args()
    cache_compiled_programs()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for word in options.cases:
        known = [case for case in PRESET["cases"] if word in ("", case, case.split("-")[0])]
        for case in known or [word]:
            runs = itertools.product([case], options.arms, seeds, [options.episodes])
            rows = [row for run in runs for row in scores(*run)]
            frame = pd.DataFrame(rows, columns=["case", "arm", "seed", "episode", "value"])
            if options.csv:
                frame.to_csv(options.csv, mode="a", header=False, index=False)
            cells = frame.groupby(["arm", "episode"], sort=False).value.agg(
                lambda x: f"{x.mean():.1f} ± {x.sem():.1f}"
            )
            print(case, cells.unstack(fill_value="").to_string(), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
