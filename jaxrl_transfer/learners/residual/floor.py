"""A few policies with their real returns, which decide what is recommended and what is played."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import stack
from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.learners.residual.policy import Actor

SLOTS = 4
RULE, NEWEST = 0, SLOTS - 1
MOST_REPLAYS = 4
"""Episodes in which a policy whose returns disagree may show which of them was luck."""


class Candidate(NamedTuple):
    actor: Actor
    exists: Array
    promise: Array  # its return in the model or the simulator
    episodes: Array  # that it has played in the real system
    earned: Array  # their total return
    total: Array  # the same, less the luck of where each began
    worst: Array

    @classmethod
    def of(cls, actor: Actor, exists: bool, promise: Array | float = 0.0) -> Self:
        zero = jnp.zeros(())
        return cls(actor, jnp.bool_(exists), zero + promise, zero, zero, zero, zero)


class Floor(PyTree):
    """Attributes:
    candidates: [SLOTS] the log's rule, then plans from the oldest kept to the newest.
    logged: What the rule earned in its log.
    plans: [2] the real episodes of all plans so far, and their total return.
    """

    candidates: Candidate
    logged: Array
    plans: Array

    @classmethod
    def create(cls, actor: Actor) -> Self:
        return cls(stack([Candidate.of(actor, False)] * SLOTS), jnp.zeros(()), jnp.zeros(2))

    def with_rule(self, actor: Actor, logged: Array) -> Self:
        rule = Candidate.of(actor, True)
        candidates = jax.tree.map(lambda x, y: x.at[RULE].set(y), self.candidates, rule)
        return self.replace(candidates=candidates, logged=logged)

    def __getitem__(self, slot: Array | int) -> Candidate:
        return jax.tree.map(lambda x: x[slot], self.candidates)

    @property
    def means(self) -> Array:
        """[SLOTS] A plan not yet played should do as the others did, and its promise counts as one
        more of them. That is marked down by how far the same world misjudges the rule.
        """
        each, rule = self.candidates, self[RULE]
        misjudged = jnp.abs(rule.total - rule.episodes * rule.promise) / rule.episodes.clip(1)
        forecast = (each.promise - misjudged + self.plans[1]) / (1 + self.plans[0])
        forecast = forecast.at[RULE].set(rule.promise)
        return jnp.where(each.episodes > 0, each.total / each.episodes.clip(1), forecast)

    @property
    def hopes(self) -> Array:
        """[SLOTS] each mean without its worst episode, which may have been bad luck."""
        each, means = self.candidates, self.means
        # The rule was not trained on the model's errors, so the model is a fair second witness.
        once = means.at[RULE].max(each.promise[RULE])
        spared = (each.total - each.worst) / (each.episodes - 1).clip(1)
        return jnp.where(each.exists, jnp.where(each.episodes > 1, spared, once), -jnp.inf)

    @property
    def recommended(self) -> Array:
        """The newest slot that is as hopeful as all before it."""
        bars = jnp.where(jnp.tri(SLOTS, k=-1, dtype=bool), self.hopes, -jnp.inf).max(1)
        return NEWEST - (self.candidates.exists & (self.hopes >= bars))[::-1].argmax()

    @property
    def playing(self) -> Array:
        """The slot for the next real episode: the newest plan, unless another needs a hearing."""
        each, best, means = self.candidates, self.recommended, self.means
        played = each.episodes[best]
        is_outdone = (means > means[best]).any(where=each.episodes > 0)
        is_unsure = (played < 2) | (is_outdone & (played < MOST_REPLAYS))
        # The rule plays again if two plans have fallen short of its logged return.
        is_missed = (each.episodes[RULE] < 2) & (self.plans[0] >= 2) & (self.logged > means[best])
        return jnp.where(each.exists[RULE] & is_missed, RULE, jnp.where(is_unsure, best, NEWEST))

    def credited(self, slot: Array, earned: Array, luck: Array, counts: Array) -> Self:
        """With one more real return for this slot, if it `counts`."""
        each, fair = self.candidates, earned - luck
        here = (jnp.arange(SLOTS) == slot) & counts
        is_worst = here & ((each.episodes == 0) | (fair < each.worst))
        each = each._replace(
            episodes=each.episodes + here,
            earned=each.earned + here * earned,
            total=each.total + here * fair,
            worst=jnp.where(is_worst, fair, each.worst),
        )
        plans = self.plans + (counts & (slot != RULE)) * jnp.array([1, fair])
        return self.replace(candidates=each, plans=plans)

    def with_plan(self, actor: Actor, rule_promise: Array, promise: Array) -> Self:
        """In place of the last if that was never played, or else of the least hopeful plan."""
        each, slots = self.candidates, jnp.arange(SLOTS)
        each = each._replace(promise=each.promise.at[RULE].set(rule_promise))
        worth = jnp.where(slots == self.recommended, jnp.inf, self.hopes)
        dropped = 1 + jnp.where(each.episodes > 0, worth, -jnp.inf)[1:].argmin()
        dropped = jnp.where(each.episodes[NEWEST] > 0, dropped, NEWEST)
        order = jnp.minimum(slots + (slots >= dropped), NEWEST)
        new = Candidate.of(actor, True, promise)
        return self.replace(candidates=jax.tree.map(lambda x, y: x[order].at[-1].set(y), each, new))
