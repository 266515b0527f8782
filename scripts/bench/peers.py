"""Other people's libraries. Each is imported only in the environment that has it."""

import time

from bench.timing import measure, serve


def rlberry_ucbvi(seconds):
    from rlberry_scool.agents import UCBVIAgent
    from rlberry_scool.envs import GridWorld

    def run(episodes):
        grid = GridWorld(4, 4, walls=(), success_probability=0.95, terminal_states=())
        agent = UCBVIAgent(grid, horizon=20)
        agent.set_writer(None)
        agent.fit(episodes)
        return episodes

    return measure(run, seconds)


def rejax_dqn(seconds, seeds, batch_size):
    """Updates a second on CartPole, one update for each step, with seeds under vmap."""
    import jax
    from rejax import DQN

    steps = 500
    agent = DQN.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "relu"},
        num_envs=1,
        num_epochs=1,
        batch_size=batch_size,
        buffer_size=4096,
        fill_buffer=0,
        ddqn=False,
    )

    def train(state):
        return jax.lax.fori_loop(0, steps, lambda _, state: agent.train_iteration(state), state)

    states = jax.vmap(agent.init_state)(jax.random.split(jax.random.PRNGKey(0), seeds))
    began = time.perf_counter()
    program = jax.jit(jax.vmap(train)).lower(states).compile()
    compiled = {"compile_seconds": time.perf_counter() - began}

    def run(repeats):
        for _ in range(repeats):
            jax.block_until_ready(program(states))
        return repeats * seeds * steps

    return measure(run, seconds) | compiled


def sklearn_rwt(episodes, source_episodes):
    """Joint RWT on smooth-grid with a ratio of 1, refitted each episode on merged duplicates."""
    import numpy as np
    from sklearn.kernel_ridge import KernelRidge
    from sklearn.metrics.pairwise import rbf_kernel

    from bench.tables import dense, target_and_source

    mdps = target_and_source("smooth-grid")
    tables, horizon = [dense(mdp) for mdp in mdps], mdps[0].horizon
    (states, actions), features = tables[0][1].shape, np.asarray(mdps[0].features, float)
    correction = 4 * rbf_kernel(features, gamma=1 / 72)
    shared = rbf_kernel(features, gamma=1 / 2) + correction
    gram = np.block([[shared + correction, shared], [shared, shared]])  # target points, then source
    rng = np.random.default_rng(0)
    moves, rewards = np.zeros((actions, 2 * states, states)), np.zeros((actions, 2 * states))

    def play(task, policy):
        (p, r), state = tables[task], rng.integers(states)
        for rule in policy:
            action = rule[state]
            successor = rng.choice(states, p=p[state, action])
            moves[action, task * states + state, successor] += 1
            rewards[action, task * states + state] += r[state, action] + rng.normal(0, 0.5)
            state = successor

    def fit_and_predict(action, sums):
        counts = moves[action].sum(1)
        seen = np.flatnonzero(counts)
        model = KernelRidge(alpha=1.0, kernel="precomputed")
        model.fit(gram[np.ix_(seen, seen)], (sums[seen].T / counts[seen]).T, counts[seen])
        return model.predict(gram[:states, seen])

    def run(size):
        for _ in range(episodes):
            columns = [gram[:, :states] * moves[a].sum(1)[:, None] for a in range(actions)]
            explained = [fit_and_predict(a, columns[a]).diagonal() for a in range(actions)]
            bonus = 0.5 * np.sqrt(np.maximum(gram.diagonal()[:states] - explained, 0))
            values, policy = np.zeros(states), []
            for _ in range(horizon):
                labels = rewards + moves @ (values - values.mean())
                q = bonus + [fit_and_predict(a, labels[a]) for a in range(actions)]
                values, policy = q.max(0) + values.mean(), [q.argmax(0), *policy]
            play(0, policy)
        return episodes

    for _ in range(source_episodes):
        play(1, rng.integers(actions, size=(horizon, states)))
    return measure(run, 0)


if __name__ == "__main__":
    serve({"rlberry_ucbvi": rlberry_ucbvi, "rejax_dqn": rejax_dqn, "sklearn_rwt": sklearn_rwt})
