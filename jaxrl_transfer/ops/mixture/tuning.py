"""Every tuned constant of `adaptive`."""

from jaxrl_transfer.core.pytree import PyTree


class Tuning(PyTree):
    near_visits: float = 6.0
    first_share: float = 0.4
    state_weight: float = 3.0
    noise_weight: float = 6.0
    most_worth: float = 60.0
    own_guess: float = 0.1
    group_guess: float = 0.1
    lifetime: float = 200.0
    redrawn: float = 20.0
    best: float = 0.1
    nearby: float = 2.0
    hidden: float = 20.0
    prize: float = 3.0
    jitter: float = 0.8
    often: float = 0.5
    upside: float = 1.0
    kappa: float = 1.0
    same: float = 1.0
    known: float = 1.0
    local: float = 1.0
    trend: float = 1.0
    limit: float = 1.0
    sampling: float = 1.2
