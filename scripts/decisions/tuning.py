"""The problems on which `fit`'s constants were chosen."""

import numpy as np

from decisions.simulation import Problem


class Collections(Problem):
    """Skewed debts. A call recovers more, which pays above a balance; calls have become dearer."""

    columns, actions, horizon = ("balance", "overdue"), ("letter", "call"), 6
    sizes = 1500, 120, 800

    def start(self, rng, n):
        return {"balance": rng.lognormal(5, 1.1, n), "overdue": rng.integers(10, 90, n)}

    def step(self, s, action, year, rng):
        paid = rng.random(len(s)) < (0.1 + 0.1 * action) * (1.2 - s.overdue / 400)
        return paid * s.balance - action * (5, 14)[year], {"overdue": s.overdue + 14}, paid

    def practice(self, s):
        return [0.7, 0.3]

    def good(self, s, step):
        return s.balance > 260


class Harvest(Problem):
    """Only the last week pays. Water helps dry soil and harms wet soil, and this year is drier."""

    columns, actions, horizon = ("week", "moisture", "growth"), ("wait", "water"), 6
    sizes = 600, 60, 400

    def start(self, rng, n):
        growth = rng.normal(10, 2, n)
        return {"week": np.zeros(n, int), "moisture": rng.uniform(10, 70, n), "growth": growth}

    def step(self, s, action, year, rng):
        moisture = (s.moisture + 18 * action - (6, 10)[year] + rng.normal(0, 4, len(s))).clip(0, 99)
        growth = s.growth + 3 - np.abs(moisture - 50) / 10 + rng.normal(0, 0.5, len(s))
        changes, last = {"week": s.week + 1, "moisture": moisture, "growth": growth}, s.week == 5
        return last * np.maximum(growth, 0) ** 1.5, changes, last

    def practice(self, s):
        return self.usually(s.moisture < 25, 0.5)

    def good(self, s, step):
        return s.moisture < 51


class Ward(Problem):
    """A stay pays once, at a random end. The right dose turns on a threshold that has moved."""

    columns, actions, horizon = ("marker", "age", "ward"), ("low", "high"), 10
    sizes = 1500, 150, 1000

    def start(self, rng, n):
        ward = rng.choice(["east", "west", "north"], n)
        return {"marker": rng.normal(5, 2, n), "age": rng.integers(30, 90, n), "ward": ward}

    def step(self, s, action, year, rng):
        right = action == (s.marker > (6, 4.5)[year])
        luck = rng.random(len(s))
        died, left = luck < np.where(right, 0.02, 0.08) * s.age / 60, luck > 0.75
        marker = s.marker + rng.normal(0, 0.6, len(s))
        return 100.0 * left - 100 * died, {"marker": marker}, died | left

    def practice(self, s):
        return self.usually(s.marker > 7, 0.5)

    def good(self, s, step):
        return s.marker > 4.5


class Credit(Problem):
    """One decision, with heavy tails. Lending pays only in a corner of two columns."""

    columns, actions, horizon = ("score", "income", "term"), ("refuse", "lend"), 1
    sizes, trials = (8000, 800, 6000), 60_000

    def start(self, rng, n):
        income = rng.lognormal(10.5, 0.6, n).round(-2)
        return {
            "score": rng.integers(300, 850, n),
            "income": income,
            "term": rng.choice([12, 36], n),
        }

    def step(self, s, action, year, rng):
        safe = (s.score >= (560, 640)[year]) & (s.income > 25_000)
        lost = rng.random(len(s)) < np.where(safe, 0.04, 0.3)
        amount = s.income / 10 * rng.lognormal(0, 0.5, len(s))
        return action * amount * np.where(lost, -0.9, 0.15), {}, True

    def practice(self, s):
        return self.usually(s.score > 500, 0.4)

    def good(self, s, step):
        return (s.score >= 640) & (s.income > 25_000)


class Boost(Problem):
    """Boosting a hot furnace used to pay. Now it does harm, and is no longer tried there."""

    columns, actions, horizon = ("heat", "load"), ("idle", "run", "boost"), 8
    sizes = 500, 40, 300

    def start(self, rng, n):
        return {"heat": rng.normal(600, 50, n), "load": rng.uniform(0, 1, n)}

    def step(self, s, action, year, rng):
        boost = np.where(s.heat > 600, (3, -5)[year], 0.5)
        reward = np.choose(action, [0, 1, boost]) + s.load + rng.normal(0, 1, len(s))
        heat = 600 + 0.7 * (s.heat - 600) + rng.normal(0, 35, len(s))
        return reward, {"heat": heat, "load": rng.uniform(0, 1, len(s))}, False

    def log(self, year, episodes, seed):
        self.may_boost = year == 0
        log, self.may_boost = super().log(year, episodes, seed), False
        return log

    may_boost = False

    def practice(self, s):
        barred = (s.heat > 600).to_numpy()[:, None] & (not self.may_boost)
        return np.where(barred, [0.6, 0.4, 0], [0.4, 0.3, 0.3])

    def good(self, s, step):
        return np.ones(len(s), int)


class Placebo(Problem):
    """No action matters, and takings are heavy-tailed."""

    columns, actions, horizon = ("size", "town"), ("none", "poster", "radio"), 5
    sizes = 600, 50, 400

    def start(self, rng, n):
        return {"size": rng.lognormal(3, 0.8, n), "town": rng.choice(list("ABCDEFGH"), n)}

    def step(self, s, action, year, rng):
        return s["size"] * rng.lognormal(0.1 * year, 0.9, len(s)), {}, False

    def practice(self, s):
        return self.usually(2 * (s["size"] > 30), 0.5)

    def good(self, s, step):
        return np.zeros(len(s), int)


PROBLEMS = {x.__name__.lower(): x() for x in (Collections, Harvest, Ward, Credit, Boost, Placebo)}
