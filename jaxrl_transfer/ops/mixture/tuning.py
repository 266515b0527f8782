"""Every tuned constant of `adaptive`."""

from jaxrl_transfer.core.pytree import PyTree


class Tuning(PyTree):
    near_visits: float = 4.0
    first_share: float = 0.6
    state_weight: float = 8.0
    noise_weight: float = 6.0
    most_worth: float = 35.0
    own_guess: float = 0.1
    group_guess: float = 0.5
    lifetime: float = 160.0
    redrawn: float = 25.0
    best: float = 0.25
    nearby: float = 5.0
    hidden: float = 11.0
    prize: float = 2.2
    jitter: float = 0.5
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
    sharp: float = 4.0
