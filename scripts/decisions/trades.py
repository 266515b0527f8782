"""More problems that the method was tuned on, from eight trades.

Each `good` is a simple rule on the logged columns. Its thresholds come from a search in year 1.
"""

import numpy as np

from decisions.simulation import Problem


def logistic(x):
    return 1 / (1 + np.exp(-x))


class Claims(Problem):
    """Pay or audit an insurance claim of skewed size. Fraud has moved to the app, which used to
    be the cleanest channel; the other channels are as they were."""

    columns = ("amount", "channel", "policy_months", "office", "claimant_age")
    actions = ("pay", "audit")
    horizon, sizes, trials = 1, (6000, 600, 3000), 100_000

    def start(self, rng, n):
        return {
            "amount": rng.lognormal(7.2, 1.1, n).round(2),
            "channel": rng.choice(["broker", "phone", "app"], n, p=[0.4, 0.35, 0.25]),
            "policy_months": rng.geometric(1 / 36, n),
            "office": rng.choice(["Leeds", "Cardiff", "Derby", "Perth", "Exeter"], n),
            "claimant_age": rng.integers(19, 85, n),
        }

    def step(self, s, action, year, rng):
        risk = np.where(s.policy_months <= 12, 0.2, 0.04)
        risk = np.where(s.channel == "app", (0.01, 0.35)[year], risk)
        return action * (0.9 * s.amount * (rng.random(len(s)) < risk) - 220), {}, True

    def practice(self, s):
        return self.usually((s.amount > 3000) & (s.channel != "app"), 0.3)

    def good(self, s, step):
        least = np.select([s.channel == "app", s.policy_months <= 12], [700, 1300], 6000)
        return np.array(s.amount > least, int)


class Brewing(Problem):
    """Set a fermenter's jacket daily; the batch is paid for only on the last day, by its gravity
    and off-flavour. The new yeast is slower, and stays clean up to a higher temperature."""

    columns = ("day", "gravity", "kelvin", "fusel_ppm", "tank")
    actions = ("cool", "hold", "warm")
    horizon, sizes, trials = 8, (700, 75, 400), 20_000

    def start(self, rng, n):
        return {
            "day": np.zeros(n, int),
            "gravity": rng.normal(1.055, 0.006, n),
            "kelvin": rng.normal(290.5, 1.5, n),
            "fusel_ppm": rng.uniform(20, 30, n),
            "tank": rng.choice(["FV1", "FV2", "FV3", "FV4"], n),
        }

    def step(self, s, action, year, rng):
        kelvin = s.kelvin + 1.5 * (action - 1) + rng.normal(0, 0.4, len(s))
        rate = (0.22, 0.17)[year] * np.exp(0.11 * (kelvin - 291))
        gravity = 1.008 + (s.gravity - 1.008) * np.exp(-rate)
        fusel = s.fusel_ppm + 3 * np.maximum(kelvin - (292, 294.5)[year], 0) ** 1.5
        price = 4000 - 90_000 * (gravity - 1.008) - 15 * fusel + rng.normal(0, 200, len(s))
        changes = {"day": s.day + 1, "gravity": gravity, "kelvin": kelvin, "fusel_ppm": fusel}
        return price * (s.day == 7), changes, s.day == 7

    def practice(self, s):
        return self.usually(2 - np.digitize(s.kelvin, (290, 292.5)), 0.35)

    def good(self, s, step):
        return 2 - np.digitize(s.kelvin, (293.5, 295))


class Gritting(Problem):
    """Salt a road or not each night. Ice needs both frost and damp, and now and then causes a
    costly crash. Bridges now ice over at a reading two degrees higher."""

    columns = ("surface_f", "humidity", "road", "salt_gsm", "pressure_pa")
    actions = ("skip", "salt")
    horizon, sizes, trials = 10, (700, 70, 400), 25_000

    def start(self, rng, n):
        return {
            "surface_f": rng.normal(34, 5, n),
            "humidity": rng.integers(50, 101, n),
            "road": rng.choice(["street", "trunk", "bridge"], n),
            "salt_gsm": np.zeros(n),
            "pressure_pa": rng.normal(101_300, 900, n),
        }

    def step(self, s, action, year, rng):
        n, salt = len(s), s.salt_gsm + 20 * action
        frost = s.surface_f < 32 + 2 * year * (s.road == "bridge")
        icy = frost & (s.humidity >= 75) & (salt < 8)
        crash = (rng.random(n) < 0.001 + 0.15 * icy) * rng.lognormal(9, 0.5, n)
        changes = {
            "surface_f": 34 + 0.6 * (s.surface_f - 34) + rng.normal(0, 4, n),
            "humidity": rng.integers(50, 101, n),
            "salt_gsm": salt * np.where(s.humidity >= 90, 0.15, 0.45),
            "pressure_pa": rng.normal(101_300, 900, n),
        }
        return -250 * action - crash, changes, False

    def practice(self, s):
        return self.usually(s.surface_f < 31, 0.2)

    def good(self, s, step):
        frost = s.surface_f < np.where(s.road == "bridge", 34, 32)
        return np.array(frost & (s.humidity >= 75) & (s.salt_gsm < 8), int)


class Driving(Problem):
    """Give a learner driver lessons or book the test; the only reward is a bonus for a pass,
    less the hours taught. Instructors seldom stray (8%), and the pass mark has gone up."""

    columns = ("week", "mock_score", "gearbox", "birth_year")
    actions = ("lesson", "simulator", "test")
    horizon, sizes, trials = 12, (1200, 120, 700), 15_000

    def start(self, rng, n):
        return {
            "week": np.zeros(n, int),
            "mock_score": rng.uniform(25, 65, n),
            "gearbox": rng.choice(["manual", "automatic"], n, p=[0.65, 0.35]),
            "birth_year": 2008 - rng.geometric(0.2, n),
        }

    def step(self, s, action, year, rng):
        lesson = np.where(s.gearbox == "manual", 0.13, 0.18) * (100 - s.mock_score)
        gain = np.where(action == 0, lesson, np.where(s.mock_score < 55, 11, 1))
        score = s.mock_score + (action < 2) * (gain + rng.normal(0, 2.5, len(s)))
        passed = rng.random(len(s)) < logistic((s.mock_score - (62, 70)[year]) / 4)
        ended = (action == 2) | (s.week == 11)
        reward = ended * (900 * (passed & (action == 2)) - 35 * s.week)
        return reward, {"week": s.week + 1, "mock_score": score.clip(0, 100)}, ended

    def practice(self, s):
        return self.usually(2 * ((s.mock_score > 70) | (s.week == 11)), 0.08)

    def good(self, s, step):
        ready = s.mock_score > np.where(s.gearbox == "manual", 78, 80)
        return np.where(ready | (s.week == 11), 2, s.mock_score < 55)


class Translation(Problem):
    """Route a job to a machine or a linguist. Coordinators see a difficulty that is not logged
    and send hard jobs to linguists, who so look worse. The machine has got better at manuals."""

    columns = ("words", "subject", "memory_match", "weekday")
    actions = ("machine", "linguist")
    horizon, sizes, trials = 1, (5000, 500, 3000), 100_000
    logs_propensity = True

    def start(self, rng, n):
        return {
            "words": rng.lognormal(7, 0.6, n).astype(int),
            "subject": rng.choice(["legal", "marketing", "manual"], n),
            "memory_match": rng.random(n).round(2),
            "weekday": rng.integers(1, 6, n),
            "difficulty": rng.normal(0, 1, n),
        }

    def step(self, s, action, year, rng):
        flaws = s.subject.map({"legal": 0.2, "marketing": 0.08, "manual": (0.12, 0.03)[year]})
        rework = flaws * (1 - s.memory_match) * (1 + 0.1 * s.difficulty)
        margin = 0.16 - 0.04 * s.difficulty - np.where(action == 1, 0.045, rework)
        return s.words * (margin + rng.normal(0, 0.02, len(s))), {}, True

    def practice(self, s):
        chance = 0.1 + 0.8 * logistic(2 * s.difficulty.to_numpy())
        return np.column_stack([1 - chance, chance])

    def good(self, s, step):
        most = s.subject.map({"legal": 0.78, "marketing": 0.44, "manual": 0})
        return np.array(s.memory_match < most, int)


class Battery(Problem):
    """Trade a battery's charge every two hours at a price with a daily swing. Nothing changed."""

    columns = ("hour", "stored_wh", "price_mwh", "grid_hz")
    actions = ("sell", "idle", "buy")
    horizon, sizes, trials = 12, (500, 50, 300), 20_000

    def market(self, hour, rng):
        price = (85 - 35 * np.sin(hour * np.pi / 12)) * rng.lognormal(0, 0.3, len(hour))
        return {"hour": hour, "price_mwh": price, "grid_hz": rng.normal(50, 0.02, len(hour))}

    def start(self, rng, n):
        return {"stored_wh": 500_000 * rng.integers(0, 3, n), **self.market(np.zeros(n, int), rng)}

    def step(self, s, action, year, rng):
        stored = (s.stored_wh + 500_000 * (action - 1)).clip(0, 2_000_000)
        bought = (stored - s.stored_wh) / 1e6
        reward = -bought * s.price_mwh * np.where(bought > 0, 1.05, 0.95)
        return reward, {"stored_wh": stored, **self.market(s.hour + 2, rng)}, s.hour == 22

    def practice(self, s):
        return self.usually(2 - np.digitize(s.price_mwh, (55, 90)), 0.15)

    def good(self, s, step):
        buy = (s.price_mwh < 70) & (s.hour <= 14)
        spare = s.stored_wh / 250_000 >= 24 - s.hour
        dear = s.price_mwh > np.where(s.hour >= 20, 80, 105)
        return np.where(spare | dear, 0, 1 + buy)


class Haulage(Problem):
    """Take or pass each day's freight offer; a load moves the lorry to its destination. Loads
    out of the port paid best and now pay worst. Dispatchers seldom stray (10%)."""

    columns = ("place", "bound_for", "offer_cents", "pallets")
    actions = ("pass", "take")
    horizon, sizes, trials = 6, (1000, 100, 600), 25_000
    places = ("city", "inland", "port")

    def offer(self, place, year, rng):
        n = len(place)
        usual = np.select([place == "city", place == "port"], [600, (750, 230)[year]], 480)
        return {
            "place": place,
            "bound_for": rng.choice(self.places, n),
            "offer_cents": (100 * usual * rng.lognormal(0, 0.45, n)).astype(int),
            "pallets": rng.integers(4, 27, n),
        }

    def start(self, rng, n):
        return self.offer(rng.choice(self.places, n), 0, rng)  # The first is at the old rates.

    def step(self, s, action, year, rng):
        reward = action * (s.offer_cents / 100 - rng.gamma(16, 25, len(s))) - 60
        return reward, self.offer(np.where(action == 1, s.bound_for, s.place), year, rng), False

    def practice(self, s):
        return self.usually(s.offer_cents > np.where(s.bound_for == "port", 30_000, 45_000), 0.1)

    def good(self, s, step):
        # Where the lorry ends up matters less as the week runs out.
        port = (s.bound_for == "port").astype(int) - (s.place == "port")
        city = (s.bound_for == "city").astype(int) - (s.place == "city")
        ahead = (30_000 * port - 20_000 * city) * min(5 - step, 3) / 3
        return np.array(s.offer_cents > 40_000 + ahead, int)


class Canvassing(Problem):
    """Pick the pitch for each hour of a charity's street stall. The story used to raise the most
    in shopping streets; now all pitches do alike, and no policy gains anything."""

    columns = ("site", "footfall", "rain_mm")
    actions = ("facts", "story", "petition")
    horizon, sizes, trials = 5, (1000, 100, 600), 30_000

    def start(self, rng, n):
        return {
            "site": rng.choice(["shops", "station", "campus"], n),
            "footfall": rng.integers(200, 1500, n),
            "rain_mm": rng.exponential(2, n) * (rng.random(n) < 0.3),
        }

    def step(self, s, action, year, rng):
        lift = 1 + 0.6 * (year == 0) * (action == 1) * (s.site == "shops")
        raised = lift * s.footfall / (1 + 0.2 * s.rain_mm) * rng.lognormal(-3, 0.8, len(s))
        footfall = (0.7 * s.footfall + rng.integers(50, 450, len(s))).astype(int)
        return raised - 18, {"footfall": footfall}, False

    def practice(self, s):
        return self.usually(2 * (s.site == "campus"), 0.3)

    def good(self, s, step):
        return np.zeros(len(s), int)


PROBLEMS = {
    family.__name__.lower(): family()
    for family in (Claims, Brewing, Gritting, Driving, Translation, Battery, Haulage, Canvassing)
}
