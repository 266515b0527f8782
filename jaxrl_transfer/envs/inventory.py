"""A shop's weekly orders, where a change of demand or price moves every pair at once."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammainc
from jax.scipy.stats import poisson

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.protocols import Task
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.envs.tabular_mdp import TabularMDP

UNIT_COST, ORDER_COST, HOLDING_COST, GOODWILL_COST = 3.0, 4.0, 0.5, 2.0
"""For each item ordered, each order placed, each item left at a week's end and each sale lost."""


class Inventory(Task):
    """Each week, order some items and meet a Poisson demand. Demand that is not met is lost.

    The state is the stock, which starts at 0. Items beyond the shelf are paid for and lost.
    """

    demand: float = setting(7.0, doc="Mean items wanted in a week.", above=0, most=10_000)
    price: float = setting(9.0, doc="What a sale pays.", least=0)
    source_demand: float = setting(4.0, doc="The demand in the source.", above=0, most=10_000)
    source_price: float = setting(8.0, doc="The price in the source.", least=0)
    shelf: int = setting(20, doc="The most items in stock.", static=True, least=1, most=300)
    most_order: int = setting(10, doc="The most items in an order.", static=True, least=1, most=300)
    horizon: int = setting(12, doc="Weeks in an episode.", static=True, least=1, most=10_000)

    def build(self, key: Array) -> tuple[TabularMDP, TabularMDP]:
        source = self._shop(self.source_demand, self.source_price)
        return self._shop(self.demand, self.price), stack([source])

    def _shop(self, demand: float, price: float) -> TabularMDP:
        stock, order, wanted = np.ogrid[: self.shelf + 1, : self.most_order + 1, : self.shelf + 1]
        offered = np.minimum(stock + order, self.shelf)
        sold = np.minimum(offered, wanted)
        # The last outcome stands for every demand that would empty a full shelf, by their mean.
        tail = gammainc(self.shelf, demand)
        longer_tail = tail + poisson.pmf(self.shelf - 1, demand)
        last = wanted == self.shelf
        probability = jnp.where(last, tail, poisson.pmf(wanted, demand))
        wanted_in_tail = jnp.maximum(demand * longer_tail / jnp.maximum(tail, 1e-30), self.shelf)
        lost = jnp.where(last, wanted_in_tail, wanted) - sold
        costs = UNIT_COST * order + ORDER_COST * (order > 0) + HOLDING_COST * (offered - sold)
        return TabularMDP.create(
            self.horizon,
            offered - sold,
            probability / probability.sum(),
            price * sold - costs - GOODWILL_COST * lost,
            stock.ravel() == 0,
            features=stock.reshape(-1, 1),
        )
