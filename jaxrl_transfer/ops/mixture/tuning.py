"""Every tuned constant of `adaptive`."""

from jaxrl_transfer.core.pytree import PyTree


class Tuning(PyTree):
    near_visits: float = 4.0
    first_share: float = 1.0
    state_weight: float = 8.0
    noise_weight: float = 6.0
    most_worth: float = 35.0
    own_guess: float = 0.07
    group_guess: float = 1.0
    lifetime: float = 160.0
    redrawn: float = 20.0
    best: float = 0.35
    nearby: float = 5.0
    hidden: float = 11.0
    prize: float = 2.2
    jitter: float = 0.5
    often: float = 0.5
    upside: float = 0.0
    kappa: float = 1.0
    same: float = 1.0
    known: float = 1.0
    local: float = 0.0
    trend: float = 0.0
    limit: float = 1.0
    label: float = 2.0
    usemax: float = 1.0
    most_own: float = 100.0
    moved: float = 1e-06
    repriced: float = 1e-6
    alone: float = 1.5
    tilt: float = 15.0
    sharp: float = 1.0
