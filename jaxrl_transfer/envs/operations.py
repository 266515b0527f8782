"""Small problems of operations research, in which one parameter moves every pair at once."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import binom, poisson
from jax.typing import ArrayLike

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP


def _size(default: int, doc: str) -> Any:
    return setting(default, doc=doc, static=True, least=4, most=300)


def _horizon(default: int, steps: str) -> Any:
    return setting(default, doc=f"{steps} in an episode.", static=True, least=1, most=10_000)


def _mean(default: float, doc: str) -> Any:
    return setting(default, doc=doc, above=0, most=20)


def _chance(default: float, doc: str) -> Any:
    return setting(default, doc=doc, above=0, below=1)


def _ladder(
    horizon: int, start: int, successor: ArrayLike, weight: Array, reward: ArrayLike
) -> TabularMDP:
    """A task whose state is one quantity, from tables [state, action, outcome].

    Outcomes have chances in proportion to `weight`, so a count with no limit is cut at the last.
    """
    states = np.arange(np.shape(successor)[0])
    chance = weight / weight.sum(-1, keepdims=True)
    return TabularMDP.create(
        horizon, successor, chance, reward, states == start, features=states[:, None]
    )


class Markdown(Task):
    """Sell a stock within a season, at one of four prices. A sale is both reward and move."""

    demand: float = _mean(3.0, "Mean items wanted in a week, at a price of 45.")
    sensitivity: float = setting(3.0, doc="Elasticity of demand at that price.", least=0, most=10)
    source_demand: float = _mean(5.0, "The demand in the source.")
    source_sensitivity: float = setting(1.2, doc="The elasticity in the source.", least=0, most=10)
    stock: int = _size(30, "Items at the start.")
    horizon: int = _horizon(8, "Weeks")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        source = self._season(self.source_demand, self.source_sensitivity)
        return self._season(self.demand, self.sensitivity), stack([source])

    def _season(self, demand: float, sensitivity: float) -> TabularMDP:
        stock, level, wanted = np.ogrid[: self.stock + 1, :4, : self.stock + 1]
        price, sold = np.array([50, 45, 37.5, 30])[level], np.minimum(stock, wanted)
        weight = poisson.pmf(wanted, demand * jnp.exp(sensitivity * (1 - price / 45)))
        return _ladder(self.horizon, self.stock, stock - sold, weight, price * sold)


class Replacement(Task):
    """Run a machine, patch it or replace it. A worn one may break, at a cost, and is renewed."""

    wear: float = _mean(2.0, "Mean wear in a month, which is at most 5.")
    breakdown: float = setting(300.0, doc="What a breakdown costs.", least=0)
    source_wear: float = _mean(1.0, "The wear in the source.")
    source_breakdown: float = setting(100.0, doc="That cost in the source.", least=0)
    states: int = _size(30, "Levels of wear.")
    horizon: int = _horizon(25, "Months")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        source = self._machine(self.source_wear, self.source_breakdown)
        return self._machine(self.wear, self.breakdown), stack([source])

    def _machine(self, wear: float, breakdown: float) -> TabularMDP:
        age, action, added = np.ogrid[: self.states, :3, :7]
        left, broken = np.choose(action, [age, age // 2, 0 * age]), added == 6
        risk, weight = 0.3 * (left / (self.states - 1)) ** 3, poisson.pmf(added, wear) * ~broken
        return _ladder(
            self.horizon,
            0,
            np.where(broken, 0, np.minimum(left + added, self.states - 1)),
            jnp.where(broken, risk, (1 - risk) * weight / weight.sum()),
            20 - 0.3 * left - np.array([0, 15, 40])[action] - breakdown * broken,
        )


class Staffing(Task):
    """Put one to four clerks on a queue. Each serves two jobs an hour, and jobs that wait cost."""

    arrivals: float = _mean(5.0, "Mean jobs that arrive in an hour.")
    source_arrivals: float = _mean(3.0, "The arrivals in the source.")
    room: int = _size(24, "The most jobs that can wait. The rest are lost.")
    horizon: int = _horizon(16, "Hours")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        return self._office(self.arrivals), stack([self._office(self.source_arrivals)])

    def _office(self, arrivals: float) -> TabularMDP:
        waiting, clerks, new = np.ogrid[: self.room + 1, 1:5, : self.room + 1]
        served = np.minimum(waiting + new, 2 * clerks)
        left = np.minimum(waiting + new - served, self.room)
        lost = waiting + new - served - left
        reward = 6 * served - 4 * clerks - clerks**2 - left - 10 * lost
        return _ladder(self.horizon, 0, left, poisson.pmf(new, arrivals), reward)


class Fishery(Task):
    """Take none, a sixth, a third or a half of a stock of fish. The rest grows logistically."""

    growth: float = setting(0.35, doc="A small stock's growth in a year.", least=0, most=2)
    source_growth: float = setting(0.8, doc="The growth in the source.", least=0, most=2)
    capacity: int = _size(29, "The largest stock.")
    horizon: int = _horizon(20, "Years")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        return self._sea(self.growth), stack([self._sea(self.source_growth)])

    def _sea(self, growth: float) -> TabularMDP:
        stock, effort, born = np.ogrid[: self.capacity + 1, :4, : self.capacity + 1]
        caught = stock * effort // 6
        left = stock - caught
        weight = poisson.pmf(born, 0.1 + growth * left * (1 - left / self.capacity))
        grown = np.minimum(left + born, self.capacity)
        return _ladder(self.horizon, self.capacity // 2, grown, weight, 10 * caught - 4 * effort)


class Subscriptions(Task):
    """Win up to three subscribers a month, each at a higher cost. Those who stay pay a fee."""

    churn: float = _chance(0.2, "Chance that a subscriber leaves in a month.")
    source_churn: float = _chance(0.05, "That chance in the source.")
    market: int = _size(24, "The most subscribers.")
    horizon: int = _horizon(18, "Months")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        return self._service(self.churn), stack([self._service(self.source_churn)])

    def _service(self, churn: float) -> TabularMDP:
        held, won, leaving = np.ogrid[: self.market + 1, :4, : self.market + 1]
        signed = np.minimum(held + won, self.market)
        staying, weight = (signed - leaving).clip(0), binom.pmf(leaving, signed, churn)
        return _ladder(self.horizon, self.market // 4, staying, weight, 5 * staying - 6 * won**2)


class Reservoir(Task):
    """Let up to three units of water through a turbine. Each earns more, the fuller the lake."""

    inflow: float = _mean(1.0, "Mean units that flow in during a week.")
    source_inflow: float = _mean(2.5, "The inflow in the source.")
    capacity: int = _size(27, "The most water that the lake holds. The rest spills.")
    horizon: int = _horizon(24, "Weeks")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        return self._lake(self.inflow), stack([self._lake(self.source_inflow)])

    def _lake(self, inflow: float) -> TabularMDP:
        level, opening, rain = np.ogrid[: self.capacity + 1, :4, : self.capacity + 1]
        released = np.minimum(opening, level + rain)
        kept = np.minimum(level + rain - released, self.capacity)
        power = 10 * released**0.8 * (1 + level / self.capacity)
        return _ladder(self.horizon, self.capacity // 3, kept, poisson.pmf(rain, inflow), power)


class Bidding(Task):
    """Spend a budget in second-price auctions, bidding 1, 3, 5 or 7. Each that is won pays 10."""

    rival: float = _mean(4.5, "The mean of the best rival bid.")
    source_rival: float = _mean(2.0, "That mean in the source.")
    budget: int = _size(30, "What there is to spend.")
    horizon: int = _horizon(14, "Auctions")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        return self._market(self.rival), stack([self._market(self.source_rival)])

    def _market(self, rival: float) -> TabularMDP:
        left, bid, price = np.ogrid[: self.budget + 1, 1:8:2, : self.budget + 1]
        won = price <= np.minimum(bid, left)
        weight = poisson.pmf(price, rival)
        return _ladder(self.horizon, self.budget, left - won * price, weight, 10 * won)


class Dosing(Task):
    """Give 0, 2, 4 or 6 units of a drug, to hold its level near half of the most. It is a toy."""

    clearance: float = _chance(0.3, "Chance that a unit is cleared before the next dose.")
    source_clearance: float = _chance(0.12, "That chance in the source.")
    most: int = _size(24, "The highest level.")
    horizon: int = _horizon(12, "Doses")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        return self._patient(self.clearance), stack([self._patient(self.source_clearance)])

    def _patient(self, clearance: float) -> TabularMDP:
        level, dose, cleared = np.ogrid[: self.most + 1, 0:7:2, : self.most + 1]
        peak = np.minimum(level + dose, self.most)
        after, weight = (peak - cleared).clip(0), binom.pmf(cleared, peak, clearance)
        return _ladder(self.horizon, 0, after, weight, -np.abs(after - self.most / 2) - dose / 4)


class Pests(Task):
    """Spray a crop to kill none, 30%, 60% or 90% of its pests. The rest breed, and do damage."""

    breeding: float = setting(0.8, doc="Mean offspring of a pest in a week.", least=0, most=2)
    source_breeding: float = setting(0.2, doc="That mean in the source.", least=0, most=2)
    most: int = _size(29, "The most pests.")
    horizon: int = _horizon(15, "Weeks")

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        return self._field(self.breeding), stack([self._field(self.source_breeding)])

    def _field(self, breeding: float) -> TabularMDP:
        pests, spray, born = np.ogrid[: self.most + 1, :4, : self.most + 1]
        left = pests - 3 * spray * pests // 10
        after, weight = np.minimum(left + born, self.most), poisson.pmf(born, 1 + breeding * left)
        return _ladder(self.horizon, 3, after, weight, 30 - after - 5 * (spray > 0) - 2 * spray**2)
