"""Our tasks as plain NumPy tables, for the peers."""

import jax
import numpy as np

from jaxrl_transfer import make_task


def dense(mdp):
    """Transitions [S, A, S] and mean rewards [S, A] of a stationary task."""
    successor, probability = np.asarray(mdp.successor[0]), np.asarray(mdp.probability[0])
    state, action, _ = np.indices(successor.shape)
    transitions = np.zeros((*successor.shape[:2], len(successor)))
    np.add.at(transitions, (state, action, successor), probability)
    return transitions / transitions.sum(-1, keepdims=True), np.asarray(mdp.mean_reward[0], float)


def target_and_source(name):
    target, sources = make_task(name).build(jax.random.key(0))
    return target, jax.tree.map(lambda x: x[0], sources)


def trap_grid():
    """(transitions, rewards, first state, horizon) of the target and of the source."""
    pair = target_and_source("trap-grid")
    return [(*dense(mdp), int(mdp.start.argmax()), mdp.horizon) for mdp in pair]
