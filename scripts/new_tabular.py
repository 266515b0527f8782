"""Six problems that `adaptive` was not tuned on, as a plugin for a sweep.

    jaxrl-transfer sweep scripts/new_tabular.toml --plugin scripts/new_tabular.py

A model that had not read the package wrote them. Each function gives transitions [S, A, S], mean
rewards [S, A] and first states [S]. A state of two parts is flattened in C order.
"""

import math

import numpy as np

import jaxrl_transfer as jt
from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import FixedTask
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP


def binomial(n, p):
    return np.array([math.comb(n, k) * p**k * (1 - p) ** (n - k) for k in range(n + 1)])


def poisson(mean, cap):
    """Poisson probabilities of 0..cap, with the tail counted at cap."""
    head = [math.exp(-mean) * mean**k / math.factorial(k) for k in range(cap)]
    return np.array([*head, max(0.0, 1 - sum(head))])


def rounded_normal(mean, sd, size):
    """A normal rounded to the levels 0..size-1, with the tails counted at the ends."""
    cdf = [0.5 * math.erfc((mean - k - 0.5) / (sd * math.sqrt(2))) for k in range(size - 1)]
    return np.diff([0.0, *cdf, 1.0])


def one_hot(index, size):
    return np.eye(size)[index]


def fishery(growth=0.6, capacity=34.0):
    """A co-operative sets each season's harvest rate. Profit in thousands of euros.

    State: stock, 1..40 hundred tonnes. Action: catch 0%, 8%, ..., 40% of it.
    Changed: warmer water slows the stock's growth and lowers what the grounds can carry.
    """
    size, rates = 40, np.linspace(0, 0.4, 6)
    transitions, rewards = np.zeros((size, 6, size)), np.zeros((size, 6))
    for s, a in np.ndindex(size, 6):
        catch = rates[a] * (s + 1)
        left = s + 1 - catch
        stock = left * (1 + growth * (1 - left / capacity))
        transitions[s, a] = rounded_normal(stock - 1, 0.4 + 0.06 * stock, size)
        rewards[s, a] = 150 * catch - 600 * rates[a] - 80
    return transitions, rewards, rounded_normal(21, 3, size)


def nurse_staffing(quit_rate=0.03, acceptance=0.8):
    """A ward makes job offers each month and fills gaps from an agency. Minus cost in pounds.

    State: nurses employed (10..25) x workload (16, 19 or 22 needed). Action: 0..5 offers.
    Changed: in a tighter labour market more nurses leave and fewer offers are accepted.
    """
    staff, needed = np.arange(10, 26), (16, 19, 22)
    workload = np.array([[0.7, 0.25, 0.05], [0.15, 0.7, 0.15], [0.05, 0.25, 0.7]])
    transitions, rewards = np.zeros((16, 3, 6, 48)), np.zeros((16, 3, 6))
    for s, w, offers in np.ndindex(16, 3, 6):
        total = np.convolve(binomial(staff[s], 1 - quit_rate), binomial(offers, acceptance))
        after = np.bincount(np.clip(np.arange(len(total)) - 10, 0, 15), total, minlength=16)
        transitions[s, w, offers] = np.kron(after, workload[w])
        agency = max(needed[w] - staff[s], 0)
        rewards[s, w, offers] = -(3800 * staff[s] + 8500 * agency + 600 * offers)
    start = np.kron(rounded_normal(8, 1, 16), [0.25, 0.5, 0.25])
    return transitions.reshape(48, 6, 48), rewards.reshape(48, 6), start


def race_tyres(wear_rate=0.45, pit_loss=21.0):
    """A racing team picks the pace and the pit stops, lap by lap. Minus lap time in seconds.

    State: compound (soft, hard) x wear (0..11). Action: save, race, push, pit for soft, for hard.
    Changed: the circuit was resurfaced with abrasive asphalt, so tyres wear much faster.
    """
    pace_time, pace_wear = (0.7, 0.0, -0.5), (0.6, 1.0, 1.7)
    compound_time, compound_wear = (0.0, 0.9), (1.0, 0.55)
    transitions, rewards = np.zeros((2, 12, 5, 2, 12)), np.zeros((2, 12, 5))
    for compound, wear, a in np.ndindex(2, 12, 5):
        fitted, worn, pace, stop = (compound, wear, a, 0) if a < 3 else (a - 3, 0, 1, pit_loss)
        mean_wear = wear_rate * pace_wear[pace] * compound_wear[fitted]
        transitions[compound, wear, a, fitted, worn:] = poisson(mean_wear, 11 - worn)
        lost_grip = 0.12 * worn + 0.3 * max(worn - 7, 0) ** 2
        lap = 88 + compound_time[fitted] + pace_time[pace] + lost_grip
        rewards[compound, wear, a] = -(lap + stop)
    return transitions.reshape(24, 5, 24), rewards.reshape(24, 5), one_hot(0, 24)


def irrigation(evaporation=1.2, rain_chance=0.45):
    """A grower irrigates every few days, with a weather forecast. Euros per hectare.

    State: soil water (0..14, in 8 mm steps) x forecast (dry, unsettled). Action: 0..4 steps.
    Changed: a hotter summer, in which the soil dries faster and forecast rain comes less often.
    """
    weather = np.array([[0.75, 0.25], [0.4, 0.6]])
    levels = np.arange(15)
    growth = 160 * np.minimum(levels / 8, 1) ** 1.5 - 12 * np.maximum(levels - 11, 0)
    transitions, rewards = np.zeros((15, 2, 5, 30)), np.zeros((15, 2, 5))
    for water, forecast, a in np.ndindex(15, 2, 5):
        rain = rain_chance * (0.15, 1.5)[forecast]
        mean = water + 0.9 * a - evaporation * (0.4 + 0.075 * water)
        soil = (1 - rain) * rounded_normal(mean, 0.6, 15) + rain * rounded_normal(mean + 3, 1.2, 15)
        transitions[water, forecast, a] = np.kron(soil, weather[forecast])
        rewards[water, forecast, a] = soil @ growth - 11 * a - 20 * (a > 0)
    start = np.kron(rounded_normal(8, 1.5, 15), [0.6, 0.4])
    return transitions.reshape(30, 5, 30), rewards.reshape(30, 5), start


def taxi_shift(airport_hail=0.75):
    """A taxi driver chooses where to look for the next fare. Dollars per trip or attempt.

    State: one of 12 zones along a ring road; 3 is downtown and 8 the airport.
    Action: wait here, or drive empty one or two zones either way and look there.
    Changed (a few pairs): a new rail link took most airport fares. Only the five pairs that look
    for a fare at the airport differ.
    """
    hail = np.array([0.35, 0.45, 0.6, 0.8, 0.65, 0.45, 0.3, 0.3, airport_hail, 0.3, 0.25, 0.3])
    appeal = np.array([1, 1.5, 2.5, 5, 3, 1.5, 1, 1, 3, 1, 0.7, 1])
    gap = np.abs(np.arange(12)[:, None] - np.arange(12))
    distance = np.minimum(gap, 12 - gap)
    trip_scale = np.where(np.arange(12) == 8, 10.0, 2.5)[:, None]
    destination = appeal * np.exp(-distance / trip_scale)
    destination[8, 8] = 0
    destination /= destination.sum(axis=1, keepdims=True)
    fare = (destination * (6 + 4.5 * distance)).sum(axis=1)
    moves = np.array([0, -1, 1, -2, 2])
    zone = (np.arange(12)[:, None] + moves) % 12
    outcome = hail[:, None] * destination + np.diag(1 - hail)
    return outcome[zone], (hail * fare)[zone] - 2.5 * np.abs(moves) - 3, np.full(12, 1 / 12)


def security_patching(exploit_rate=0.0002, disclosures=1.5):
    """An IT team schedules each week's patching. Minus cost in thousands of dollars.

    State: 0..14 open vulnerabilities, or 15, a breach (a week of recovery that costs 900).
    Action: defer, patch 2 at night, patch 5 at the weekend, or shut down and patch everything.
    Changed (rare costly event): each open vulnerability is five times likelier to be exploited,
    although a breach still happens in well under 1% of well-run weeks.
    """
    patched, cost = (0, 2, 5, 14), (0.0, 4.0, 7.0, 16.0)
    transitions, rewards = np.zeros((16, 4, 16)), np.zeros((16, 4))
    for backlog, a in np.ndindex(15, 4):
        left = max(backlog - patched[a], 0)
        safe = (1 - exploit_rate) ** (left + disclosures / 2)
        transitions[backlog, a, left:15] = safe * poisson(disclosures, 14 - left)
        transitions[backlog, a, 15] = 1 - safe
        rewards[backlog, a] = -5 - cost[a]
    transitions[15, :, 0], rewards[15] = 1, -900
    return transitions, rewards, np.append(poisson(3, 14), 0)


# name: (function, horizon, reward_noise_sd, source_kwargs, target_kwargs)
PROBLEMS = {
    "fishery": (fishery, 25, 60.0, {}, {"growth": 0.45, "capacity": 22.0}),
    "nurse_staffing": (nurse_staffing, 24, 2500.0, {}, {"quit_rate": 0.07, "acceptance": 0.45}),
    "race_tyres": (race_tyres, 30, 0.3, {"wear_rate": 0.25}, {"wear_rate": 0.7}),
    "irrigation": (irrigation, 20, 10.0, {}, {"evaporation": 2.5, "rain_chance": 0.25}),
    "taxi_shift": (taxi_shift, 18, 4.0, {}, {"airport_hail": 0.2}),
    "security_patching": (security_patching, 26, 1.5, {}, {"exploit_rate": 0.001}),
}


class NewProblem(jt.Task):
    """One of `PROBLEMS`. Learners get no features and no bounds on the rewards."""

    problem: str = setting(doc="Its name.", static=True)

    def load(self):
        function, horizon, noise, *years = PROBLEMS[self.problem]
        tables = [function(**year) for year in years]
        source, target = (
            TabularMDP.from_dense(horizon, *x, width=len(x[2]), reward_noise=noise) for x in tables
        )
        return FixedTask(target, stack([source]))
