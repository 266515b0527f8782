"""Six problems from different trades, written by a model that never saw or ran the method."""

import numpy as np

from decisions.simulation import Problem


class Customs(Problem):
    """Release, scan or open a container: the duty recovered is skewed, and mostly nil.
    Evasion has left textiles for electronics sent by rail, so the source is badly wrong there."""

    columns = ("goods", "route", "declared_eur", "weight_kg", "desk")
    actions = ("release", "scan", "open")
    horizon, sizes, trials = 1, (6000, 800, 4000), 40_000
    logs_propensity = True

    def start(self, rng, n):
        return {
            "goods": rng.choice(["textiles", "electronics", "food", "toys"], n),
            "route": rng.choice(["sea", "rail"], n),
            "declared_eur": rng.lognormal(10.3, 0.8, n).round(),
            "weight_kg": rng.integers(4000, 28_000, n),
            "desk": rng.choice(list("ABCDE"), n),
        }

    def step(self, s, action, year, rng):
        hot = (s.goods == "electronics") & (s.route == "rail") if year else s.goods == "textiles"
        evades = rng.random(len(s)) < np.where(hot, 0.6, np.where(s.goods == "toys", 0.2, 0.03))
        found = evades & (rng.random(len(s)) < np.array([0, 0.55, 0.95])[action])
        duty = 0.08 * s.declared_eur * rng.lognormal(0, 0.4, len(s))
        return found * duty - np.array([0, 150, 520])[action], {}, True

    def practice(self, s):
        return self.usually(np.where(s.goods == "textiles", 2, s.declared_eur > 50_000), 0.3)

    def good(self, s, step):
        hot = (s.goods == "electronics") & (s.route == "rail")
        owed = 0.087 * s.declared_eur * np.where(hot, 0.6, np.where(s.goods == "toys", 0.2, 0.03))
        return np.select([owed > 925, owed > 273], [2, 1], 0)


class TimberKiln(Problem):
    """Dry a charge of boards, paid only on unloading and in full only below 12% moisture.
    New fans dry faster, and strong heat now cracks wet oak more."""

    columns = ("species", "moisture_pct", "cracked_pct", "day", "air_pa")
    actions = ("gentle", "strong", "unload")
    horizon, sizes = 7, (800, 100, 520)

    def start(self, rng, n):
        return {
            "species": rng.choice(["oak", "pine"], n),
            "moisture_pct": rng.uniform(22, 48, n),
            "cracked_pct": np.zeros(n),
            "day": np.zeros(n, int),
            "air_pa": rng.normal(101_325, 700, n).round(),
        }

    def step(self, s, action, year, rng):
        oak = s.species == "oak"
        rate = np.array([0.17, 0.36, 0])[action] * (1 + 0.15 * year) * np.where(oak, 0.9, 1.1)
        moisture = 5 + (s.moisture_pct - 5) * np.exp(-rate * rng.lognormal(0, 0.15, len(s)))
        harm = np.where(oak & (s.moisture_pct > 26), 7 + 6 * year, 0.8)
        cracked = s.cracked_pct + (action == 1) * harm * rng.gamma(4, 0.25, len(s))
        day = s.day + (action != 2)
        ended = (action == 2) | (day == self.horizon)
        price = np.where(oak, 14_000, 8000) * np.where(moisture < 12, 1, 0.65)
        paid = price * (1 - cracked / 100) - 260 * day + rng.normal(0, 300, len(s))
        return ended * paid, {"moisture_pct": moisture, "cracked_pct": cracked, "day": day}, ended

    def practice(self, s):
        return self.usually(np.where(s.moisture_pct < 10, 2, s.moisture_pct > 22), 0.2)

    def good(self, s, step, wet=26, rush=1.2):
        late = s.moisture_pct - 5 > 7 * rush ** (self.horizon - s.day) * 1.6
        strong = (s.species == "pine") | (s.moisture_pct <= wet) | late
        return np.where(s.moisture_pct < 12, 2, strong)


class SalmonPen(Problem):
    """Delouse a pen, fined above 0.5 lice a fish; a hot rinse kills fish in warm water.
    Nothing has changed, and practice strays one time in ten."""

    columns = ("lice", "sea_kelvin", "fish", "supplier")
    actions = ("wait", "bath", "rinse")
    horizon, sizes = 8, (600, 60, 350)

    def start(self, rng, n):
        return {
            "lice": rng.lognormal(-1.6, 0.6, n),
            "sea_kelvin": rng.uniform(279, 290, n),
            "fish": rng.integers(120_000, 200_000, n),
            "supplier": rng.choice(["north", "west", "own"], n),
        }

    def step(self, s, action, year, rng):
        growth = np.exp(0.1 + 0.035 * (s.sea_kelvin - 279) + rng.normal(0, 0.15, len(s)))
        lice = (s.lice * np.array([1, 0.45, 0.12])[action] * growth + 0.02).clip(upper=4)
        dead = (action == 2) * np.where(s.sea_kelvin > 285.5, 0.009, 0.001) * s.fish
        cost = np.array([0, 45, 55])[action] + 0.09 * dead + 160 * (lice > 0.5) + 30 * lice
        sea = (s.sea_kelvin + rng.normal(0, 0.3, len(s))).clip(278, 291)
        return rng.normal(200, 25, len(s)) - cost, {"lice": lice, "sea_kelvin": sea}, False

    def practice(self, s):
        return self.usually(2 * (s.lice > 0.45), 0.1)

    def good(self, s, step, limit=0.36):
        ahead = s.lice * np.exp(0.1 + 0.035 * (s.sea_kelvin - 279))
        return (ahead > limit) * np.where((s.sea_kelvin > 285.5) | (step > 5), 1, 2)


class RenderFarm(Problem):
    """Run a film's render in legs on spot or reserved nodes; a rare eviction loses unsaved work.
    Evictions have tripled for jobs above 64 GiB, and saving is cheaper."""

    columns = ("unsaved_s", "leg_s", "memory_bytes", "legs_left", "studio")
    actions = ("spot", "save_then_spot", "reserved")
    horizon, sizes = 6, (1200, 140, 700)

    def start(self, rng, n):
        return {
            "unsaved_s": np.zeros(n),
            "leg_s": rng.lognormal(9.5, 0.6, n).round(),
            "memory_bytes": rng.integers(8, 112, n) * 2**30,
            "legs_left": rng.integers(3, 7, n),
            "studio": rng.choice(["ash", "birch", "cedar", "elm"], n),
        }

    def step(self, s, action, year, rng):
        chance = np.where(s.memory_bytes > 2**36, 0.04 + 0.08 * year, 0.01)
        evicted = (action != 2) & (rng.random(len(s)) < chance)
        exposed = s.leg_s + (action != 1) * s.unsaved_s
        cost = s.leg_s * np.where(action == 2, 0.003, 0.001) + (action == 1) * (14 - 6 * year)
        changes = {"unsaved_s": ~evicted * exposed, "legs_left": s.legs_left - 1}
        return -cost - evicted * (0.004 * exposed + 300), changes, s.legs_left == 1

    def practice(self, s):
        return self.usually(np.where(s.leg_s > 14_000, 2, s.unsaved_s > 10_000), 0.25)

    def good(self, s, step, long=32_000, unsaved=200_000):
        big = s.memory_bytes > 2**36
        return np.where(big, np.where(s.leg_s < long, 2, 1), s.unsaved_s > unsaved)


class Hiring(Problem):
    """Interview again, hire or decline; a hire's worth is known only at the end.
    Take-home scores say far less this year, so a second interview is worth more."""

    columns = ("channel", "take_home", "panel_points", "interviews", "commute_km")
    actions = ("decline", "interview", "hire")
    horizon, sizes = 4, (2600, 300, 1600)

    def start(self, rng, n):
        return {
            "channel": rng.choice(["referral", "agency", "board"], n, p=[0.2, 0.3, 0.5]),
            "take_home": rng.normal(500, 100, n).round(),
            "panel_points": np.zeros(n, int),
            "interviews": np.zeros(n, int),
            "commute_km": rng.exponential(15, n).round(1),
        }

    def worth(self, s, year):
        """Of a hire, in thousands, as expected from all that is known so far."""
        channel = 6 * (s.channel == "referral") - 9 * (s.channel == "agency")
        return channel + (0.04 if year else 0.14) * (s.take_home - 500) + 3 * s.panel_points - 1

    def step(self, s, action, year, rng):
        asked = action == 1
        points = asked * rng.normal(0, 4.5 * 0.6**s.interviews).round().astype(int)
        hired = (action == 2) * (self.worth(s, year) + 6 * rng.standard_t(5, len(s)))
        changes = {"panel_points": s.panel_points + points, "interviews": s.interviews + asked}
        return hired - 0.5 * asked, changes, ~asked | (s.interviews == 3)

    def practice(self, s):
        score = s.take_home + 10 * s.panel_points
        again = (s.interviews < 2) & (score > 460) & (score < 600)
        return self.usually(np.where(again, 1, 2 * (score > 530)), 0.25)

    def good(self, s, step, doubt=18, decay=0.45):
        worth = self.worth(s, 1)
        return np.where((step < 3) & (worth.abs() < doubt * decay**step), 1, 2 * (worth > 0))


class LawBilling(Problem):
    """Bill a matter's open hours now, by half or later; all is settled when it closes.
    Late hours used to be written down. Now they are not, and no policy gains anything."""

    columns = ("field", "open_usd", "monthly_usd", "months_left", "client_since")
    actions = ("defer", "half", "all")
    horizon, sizes = 5, (1200, 150, 800)

    def start(self, rng, n):
        return {
            "field": rng.choice(["property", "family", "patents"], n),
            "open_usd": rng.lognormal(7.5, 0.7, n),
            "monthly_usd": rng.lognormal(7.5, 0.5, n).round(),
            "months_left": rng.integers(2, 6, n),
            "client_since": rng.integers(1995, 2024, n),
        }

    def step(self, s, action, year, rng):
        ended = s.months_left == 1
        owed = s.open_usd + s.monthly_usd * rng.gamma(3, 1 / 3, len(s))
        billed = owed * np.where(ended, 1, action / 2)
        kept = (owed - billed) * (1 if year else 0.85)
        return billed, {"open_usd": kept, "months_left": s.months_left - 1}, ended

    def practice(self, s):
        return self.usually(np.digitize(s.open_usd, [2000, 4000]), 0.3)

    def good(self, s, step):
        return np.full(len(s), 2)


PROBLEMS = {
    family.__name__.lower(): family()
    for family in (Customs, TimberKiln, SalmonPen, RenderFarm, Hiring, LawBilling)
}
