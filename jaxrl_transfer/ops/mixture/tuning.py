"""Every tuned constant of `adaptive`."""

from jaxrl_transfer.core.pytree import PyTree


class Tuning(PyTree):
    near_visits: float = 6.0
    first_share: float = 0.7
    state_weight: float = 10.0
    noise_weight: float = 10.0
    most_worth: float = 60.0
    own_guess: float = 0.05
    group_guess: float = 0.5
    lifetime: float = 200.0
    redrawn: float = 30.0
    best: float = 0.3
    nearby: float = 8.0
    hidden: float = 20.0
    prize: float = 3.0
    jitter: float = 0.8
    often: float = 0.5
    upside: float = 1.0
    kappa: float = 1.0
    same: float = 1.0
    known: float = 1.0
    local: float = 0.0
    trend: float = 0.0
    limit: float = 1.0
    label: float = 2.0
    usemax: float = 1.0
    most_own: float = 100.0
    sharp: float = 2.0
