"""Every tuned constant of `adaptive`. `scripts/tune_adaptive.py` searches over them."""

from jaxrl_transfer.core.pytree import PyTree

OPTIMISM, PATIENCE = 0.1, 20.0
"""The defaults of the learner's two settings. The prices' weights below are relative to them."""


class Tuning(PyTree):
    """They are leaves, so that trying other values compiles nothing."""

    # The posterior.
    near: float = 3.0
    """How much likelier a shifted pair is to have an outcome that its source had than another."""
    noise_weight: float = 8.0
    """What all pairs' noise is worth, in visits, at a pair: it may not have shown a rare event."""
    most_worth: float = 28.0
    """The most visits that a regression of moves is worth, since it fits only a few values."""
    own_guess: float = 0.25
    """The variance of a pair's own part until the data says: most of a shift is shared."""
    group_guess: float = 0.5
    """That of each group of features, over the own part's, so that none is ruled out early."""
    state_weight: float = 2.0
    """What all pairs are worth, in a state's other actions, in telling how one has changed."""

    # The prices of checks.
    lifetime: float = 200.0
    """Episodes that are expected to come, beyond as many as have passed."""
    sampling: float = 1.0
    """Weight of plain sampling error."""
    shared: float = 2.0
    """Weight of the error in the shared shift, beside a pair's own: one check serves many."""
    redrawn: float = 8.0
    """Weight of a pair's being drawn afresh, as good as pairs may be."""
    door: float = 0.6
    """Weight of its leading to the best known state."""
    hidden: float = 20.0
    """Weight of its leading to a state that no data vouches for."""
    prize: float = 2.5
    """Weight of its paying the greatest reward."""
