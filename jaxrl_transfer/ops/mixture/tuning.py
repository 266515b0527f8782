"""Every tuned constant of `adaptive`. `scripts/tune_adaptive.py` searches over them."""

from jaxrl_transfer.core.pytree import PyTree

OPTIMISM, PATIENCE = 0.1, 20.0
"""The defaults of the learner's two settings. The prices' weights below are relative to them."""


class Tuning(PyTree):
    """They are leaves, so that trying other values compiles nothing."""

    # The posterior.
    near_visits: float = 3.0
    """What a source is worth in foretelling the outcomes of a pair that has shifted from it."""
    noise_weight: float = 8.0
    """What all pairs' noise is worth, in visits, at a pair: it may not have shown a rare event."""
    most_worth: float = 23.0
    """The most visits that a regression is worth at a pair, so that the pair's own overrule it."""
    own_guess: float = 0.12
    """The variance of a pair's own part until the data says: most of a shift is shared."""
    group_guess: float = 0.38
    """That of each group of features, over the own part's, so that none is ruled out early."""

    # The prices of checks.
    lifetime: float = 140.0
    """Episodes that are expected to come, beyond as many as have passed."""
    shared: float = 2.7
    """Weight of the error in the shared shift, beside a pair's own: one check serves many."""
    redrawn: float = 13.0
    """Weight of a pair's being drawn afresh, as good as pairs may be."""
    door: float = 0.43
    """Weight of its leading to the best known state."""
    hidden: float = 11.0
    """Weight of its leading to a state with no data."""
    prize: float = 2.8
    """Weight of its paying the greatest reward."""
    tilt: float = 14.0
    """How far the hypotheses under which a pair is better are favoured, in case of bad luck."""
    jitter: float = 0.5
    """A thin pair's price varies by this share from step to step, so an episode checks many."""
