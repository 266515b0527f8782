"""The figures of docs/sim-to-real.md: the cases and arms of the preset, from logs of a noisy rule.

    python scripts/sim_to_real.py residual=8x3,2x20 pooled=4x3 --cases cartpole car
    python scripts/sim_to_real.py residual=4x3 --cases distracted-16

`residual=8x3,2x20` runs 8 seeds for 3 episodes, and the first 2 of them on to 20. Episode 0 of
`residual` is the `source` arm. Unlike a sweep, it scores puddle world with its authors' discount.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxrl_transfer as jt
from jaxrl_transfer.core.data import Spec, stack
from jaxrl_transfer.core.protocols import Env
from jaxrl_transfer.core.pytree import static
from jaxrl_transfer.core.runtime import cache_compiled_programs, compiler_options
from jaxrl_transfer.loop.rollout import Stream, rollout, stream_key
from jaxrl_transfer.sweep import document

PRESET = document.read(document.PRESETS["sim-to-real"])
LOG_EPISODES, TEST_EPISODES = 100, 50
# A cheaper learner than the default is enough to play puddle world's sources.
PUDDLE_PLAYER = {"name": "residual", "rounds": 30, "landmarks": 64}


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


def rule_log(key, sources):
    """Episodes of the task's rule, with from 10% to 100% of the actions random."""
    env = jax.tree.map(lambda x: x[0], sources)

    def play(key, randomness):
        env_key, luck_key = jax.random.split(key)
        luck = jax.random.uniform(luck_key, (env.spec.horizon, 2))
        random = (luck[:, 1] * env.spec.num_actions).astype(int)
        return rollout(
            env_key,
            env,
            lambda obs, h: jnp.where(luck[h, 0] < randomness, random[h], RULES[env.id](obs)),
        )

    keys = jax.random.split(key, LOG_EPISODES)
    return stack([jax.vmap(play)(keys, jnp.linspace(0.1, 1, LOG_EPISODES)).flatten()])


def learner_log(key, sources):
    source = jt.make_source("learner", learner=PUDDLE_PLAYER, episodes=20)
    return source.load(None).collect(key, sources)


def start(learner, key, spec, log):
    return learner.init(key, spec, log)


def episode(learner, seed, number, state, env):
    keys = jax.random.split(stream_key(seed, Stream.LEARNER, number), env.spec.horizon + 1)
    env_key = stream_key(seed, Stream.ENVIRONMENT, number)
    rows = rollout(env_key, env, lambda obs, h: learner.act(keys[h], state, obs, h))
    return learner.update(keys[-1], state, rows)


def value(learner, seed, state, env, discount):
    keys = jax.random.split(stream_key(seed, Stream.EVALUATION), TEST_EPISODES)
    rewards = jax.vmap(lambda key: rollout(key, env, learner.recommend(state)).reward)(keys)
    return (rewards * discount ** jnp.arange(env.spec.horizon)).sum(1).mean()


@functools.cache
def compiled(function):
    return jax.jit(function, compiler_options=compiler_options())


def call(function, *arguments):
    """With NumPy arguments, whose types are strong, so that one program serves every call."""
    return jax.tree.map(np.asarray, compiled(function)(*arguments))


def scores(case, label, lengths, shared):
    """A row for each seed and checkpoint. Cases with one source share its log and first state."""
    (env, sources), table = environments(case), dict(PRESET["learners"][label])
    table.pop("episodes", None)
    learner = jt.make_learner(table.pop("name", label), **table)
    collect, discount = (learner_log, 0.99) if case == "puddle-world" else (rule_log, 1.0)
    # Once started, these two are the same program.
    running = learner.replace(transfer="none") if label == "pooled" else learner
    for seed, episodes in enumerate(lengths):
        at = repr(sources), seed
        if at not in shared:
            shared[at] = call(collect, stream_key(seed, Stream.SOURCE), sources)
        if (at, label) not in shared:
            spec = env.spec.replace(
                capacity=shared[at].weight.size + max(lengths) * env.spec.horizon
            )
            shared[at, label] = call(
                start, learner, stream_key(seed, Stream.LEARNER), spec, shared[at]
            )
        state = shared[at, label]
        for number in range(episodes + 1):
            if number:
                state = call(episode, running, seed, number, state, env)
            if number in PRESET["checkpoints"] or (number, label) == (0, "residual"):
                score = float(call(value, running, seed, state, env, discount))
                yield case, label, seed, number, score


def lengths_of(text):
    """The episodes of each seed, from such as "8x3,2x20"."""
    pairs = [tuple(map(int, part.split("x"))) for part in text.split(",")]
    return [max(e for n, e in pairs if seed < n) for seed in range(max(n for n, _ in pairs))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arms", nargs="+", help="LABEL=SEEDSxEPISODES[,SEEDSxEPISODES]")
    parser.add_argument("--cases", nargs="+", default=[""], help="names, or their first words")
    parser.add_argument("--csv", help="a file to add every seed's scores to")
    options = parser.parse_args()
    jt.tune_cpu()
    cache_compiled_programs()
    shared = {}
    for word in options.cases:
        known = [case for case in PRESET["cases"] if word in ("", case, case.split("-")[0])]
        for case in known or [word]:
            arms = (arm.split("=") for arm in options.arms)
            rows = [row for label, n in arms for row in scores(case, label, lengths_of(n), shared)]
            frame = pd.DataFrame(rows, columns=["case", "arm", "seed", "episode", "value"])
            if options.csv:
                frame.to_csv(options.csv, mode="a", header=False, index=False)
            cells = frame.groupby(["arm", "episode"], sort=False).value.agg(
                lambda x: f"{x.mean():.1f} ± {x.sem():.1f} ({len(x)})"
            )
            print(case, cells.unstack(fill_value="").to_string(), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
