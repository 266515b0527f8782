"""What `residual` keeps, and each stage of its learning that needs no simulator."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.pytree import PyTree, static
from jaxrl_transfer.core.stages import stage
from jaxrl_transfer.learners.residual import tuning
from jaxrl_transfer.learners.residual.baseline import Baseline, Units
from jaxrl_transfer.learners.residual.floor import NEWEST, RULE, Floor
from jaxrl_transfer.learners.residual.model import Model
from jaxrl_transfer.learners.residual.policy import Actor
from jaxrl_transfer.learners.residual.reservoir import Reservoir, Rows, joined, spread_evenly
from jaxrl_transfer.learners.residual.worlds import Imagined
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.scaling import Scaling

REAL_ROWS = 1024
"""The most real rows that parameters and corrections are fitted to."""
CHECKED_ROWS = 2048
"""The simulator's rows on which the networks' own error is measured."""


class Memory(NamedTuple):
    """The rows of the real system, and of any logs and simulator that are used."""

    real: Reservoir
    logs: Reservoir | None
    simulated: Reservoir | None


class ResidualState(PyTree):
    """Attributes:
    pools: Whether the baseline learns from real rows too, and so is not corrected.
    samples: Real steps seen.
    has_new_logs: Whether rows have come since the baseline's dynamics were fitted.
    error: The model's on the last real rows, before it saw them; 0 before any.
    value_unit: The return for which an output of 1 from the critic stands.
    """

    pools: bool = static()
    spec: Spec
    memory: Memory
    episodes: Array
    samples: Array
    has_new_logs: Array
    error: Array
    model: Model
    untrained: Actor
    critic: Actor
    value_unit: Array
    floor: Floor

    @staticmethod
    @stage("sources", "parameters")
    def create(
        key: Array, settings: Any, spec: Spec, sources: int, parameters: int | None
    ) -> "ResidualState":
        """With nothing learned. `sources` counts the logs, and `parameters` any simulator's."""
        baseline_key, actor_key, critic_key = sampling.split(key, 3)
        count = sources * (settings.transfer != "none")
        pools = parameters is None and (settings.transfer == "pooled" or not count)
        tells_apart = count > 1 and parameters is None and settings.transfer == "residual"
        contexts = parameters or count * tells_apart

        def empty(parts: int) -> Reservoir:
            return Reservoir.create(spec, parts * settings.memory, contexts)

        row, members = empty(1).rows.take(slice(1)), jnp.arange(settings.draws)
        wide = tuple(2 * width for width in settings.hidden)
        baseline = Baseline.create(baseline_key, row, wide, len(members), bool(spec.num_actions))
        first = tells_apart * jax.nn.one_hot(members % max(count, 1), contexts)
        actor = Actor.create(actor_key, settings.hidden, baseline.units.obs, baseline.actions)
        return ResidualState(
            pools,
            spec,
            Memory(
                empty(1), empty(count) if count else None, None if parameters is None else empty(1)
            ),
            jnp.int32(0),
            jnp.int32(0),
            jnp.bool_(True),
            jnp.zeros(()),
            Model.create(baseline, row, first, settings.landmarks),
            actor,
            Actor.create(critic_key, settings.hidden, actor.scaling, 1),
            jnp.zeros(()),
            Floor.create(actor),
        )

    @stage()
    def with_logs(self, key: Array, sources: Transitions) -> Self:
        source = jnp.arange(len(sources.weight)).repeat(sources.weight.shape[1])
        context = jax.nn.one_hot(source, self.model.members.context.shape[1])
        rows = Rows.of(self.spec, sources.flatten(), context)
        return self._storing(key, "logs", rows).replace(has_new_logs=rows.weight.any())

    @stage()
    def with_simulated(self, key: Array, steps: Rows, unit: Array) -> Self:
        """From `steps` [T, N] of copies with the parameters `unit` [N, P]."""
        action = steps.action.clip(-1, 1)
        steps = steps._replace(action=action, context=jnp.stack([unit] * len(action)))
        rows = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), steps)
        return self._storing(key, "simulated", rows)

    @stage()
    def with_real(self, key: Array, new: Transitions, playing: Any) -> tuple[Self, Array]:
        """With these rows stored and their return credited, and their share of all episodes."""
        rows, spec = Rows.of(self.spec, new, self.model.members.context[0]), self.spec
        added = new.weight.sum(dtype=jnp.int32)

        def agreement(actor: Actor) -> Array:
            own = actor.draw(spec, rows.obs, jnp.full_like(rows.action, 0.5), 0.0).clip(-1, 1)
            return (rows.weight * (jnp.abs(own - rows.action) < 0.01).all(1)).sum() / added.clip(1)

        # A return speaks for a policy only if that chose most actions of one whole episode.
        shares = jax.vmap(agreement)(self.floor.candidates.actor) * self.floor.candidates.exists
        slot = jnp.where(shares[playing] >= tuning.OWN_SHARE, playing, self.floor.recommended)
        is_whole = (rows.first.sum() == 1) & (rows.terminated.any() | (added == spec.horizon))
        counts = is_whole & (shares[slot] >= tuning.OWN_SHARE)
        # Some starts are easier than others, by as much as the critic says.
        known, episodes = self._baseline_rows, rows.first.sum(dtype=jnp.int32).clip(1)
        starts = known.obs[spread_evenly(known.weight * known.first, 256)]
        values = self.value_unit * self.critic(jnp.vstack([rows.obs[:1], starts]))[:, 0]
        luck = (values[0] - values[1:].mean()) * known.first.any()
        state = self._storing(key, "real", rows).replace(
            episodes=self.episodes + episodes,
            samples=self.samples + added,
            error=self.model.error(rows),
            floor=self.floor.credited(slot, rows.reward.sum(), luck, counts),
        )
        return state, episodes / state.episodes

    @stage()
    def in_units_of_its_rows(self) -> Self:
        units, is_trained = Units.of(self._baseline_rows), self.floor[NEWEST].exists
        critics = self.critic.rescaled(units.obs), self.critic.replace(scaling=units.obs)
        return self._with_baseline(self.model.baseline.replace(units=units)).replace(
            untrained=self.untrained.replace(scaling=units.obs),
            critic=jax.tree.map(lambda *x: jnp.where(is_trained, *x), *critics),
        )

    @stage()
    def with_rule(self, key: Array, steps: Any) -> Self:
        assert self.memory.logs is not None
        rule = self.untrained.cloned(key, self.spec, self.memory.logs.sample(), steps)
        return self.replace(floor=self.floor.with_rule(*rule))

    @stage()
    def with_baseline(self, key: Array, steps: Any) -> Self:
        """Trained for so many more steps: the judge always, and the dynamics if rows are new."""
        dynamics_key, judge_key = sampling.split(key)
        rows, baseline = self._baseline_rows, self.model.baseline
        is_new = self.has_new_logs | self.pools | (self.memory.simulated is not None)
        baseline = baseline.with_dynamics(dynamics_key, rows, steps * is_new)
        baseline = baseline.replace(units=baseline.units._replace(reward=Units.of(rows).reward))
        first = jax.tree.map(lambda x: x[0], baseline.members)
        change = baseline.motion(first, rows.obs, rows.context).change(rows.action)
        rows = rows._replace(next_obs=baseline.moved(rows.obs, change))
        pays, trust = jnp.ones_like(rows.weight), jnp.ones(())
        if not self.pools:  # real rows teach it their endings, and the correction their rewards
            real = self.real_rows()
            real = real._replace(context=0 * real.context + self.model.members.context[0])
            count = (real.weight > 0).sum()
            rows = _blend(real, rows, jnp.clip(count / (2 * REAL_ROWS), 0.2))
            pays = jnp.append(0 * real.weight, pays)
            trust = tuning.SOURCE_ENDINGS / (tuning.SOURCE_ENDINGS + count)
        baseline = baseline.with_judge(judge_key, rows, pays, trust, steps)
        return self._with_baseline(baseline).replace(has_new_logs=jnp.bool_(False))

    @stage()
    def identified(self, key: Array) -> Self:
        if not (size := self.model.members.context.shape[1]):
            return self
        choices = jnp.eye(size) if self.memory.simulated is None else None
        return self.replace(model=self.model.identified(key, self.real_rows(), choices))

    @stage()
    def corrected(self, exact: Array | None) -> tuple[Self, Array]:
        """With the model corrected, and whether motion is clearly not a simulator's.

        Args:
            exact: As in `Model.corrected`.
        """
        model, moves = self.model.corrected(self.real_rows(), exact), jnp.bool_(True)
        if self.memory.simulated is not None:
            rows = self.memory.simulated.sample().take(slice(CHECKED_ROWS))
            moves, pays = model.clear_changes(self.real_rows(), rows)
            model = model.replace(
                members=model.members._replace(reward=pays * model.members.reward)
            )
        return self.replace(model=model), moves

    @stage()
    def imagined(self, discount: Any, caution: Any) -> Imagined:
        real = self.memory.real.sample()
        others = self.memory.simulated or self.memory.logs
        return Imagined.of(
            self.spec, self.model, real, others.sample() if others else None, discount, caution
        )

    @stage()
    def typical_reward(self) -> tuple[Array, Array]:
        """Its mean and size. An ending gives up the mean for ever, which then counts as size."""
        rows = _blend(self.real_rows(), self._baseline_rows, 0.5)
        rewards = Scaling.of(rows.reward, rows.weight)
        size = jnp.sqrt(rewards.variance) + jnp.abs(rewards.mean)
        return rewards.mean, jnp.where(rows.terminated.any() & (size > 0), size, rewards.unit)

    @stage()
    def working_parameters(self) -> Array:
        """[M, P] with which the simulator has run."""
        rows = self._baseline_rows
        return rows.context[spread_evenly(rows.weight * ~rows.first, 256)]

    @stage()
    def real_rows(self) -> Rows:
        return self.memory.real.sample().take(slice(REAL_ROWS))

    @stage()
    def newest_actor(self) -> Actor:
        return self.floor[NEWEST].actor

    def playing(self) -> Array:
        """The floor's slot that plays next. The log's rule opens, since it has worked somewhere."""
        return jnp.where(self.floor[RULE].exists & (self.samples == 0), RULE, self.floor.playing)

    @property
    def _baseline_rows(self) -> Rows:
        stores = self.memory.simulated or self.memory.logs, self.memory.real if self.pools else None
        return joined(*(store.sample() for store in stores if store))

    def _storing(self, key: Array, kind: str, rows: Rows) -> Self:
        store = getattr(self.memory, kind).add(key, rows)
        return self.replace(memory=self.memory._replace(**{kind: store}))

    def _with_baseline(self, baseline: Baseline) -> Self:
        return self.replace(model=self.model.replace(baseline=baseline))


def _blend(real: Rows, others: Rows, share: Any) -> Rows:
    """Both, with this `share` of the weight on the `real` rows, however few."""
    parts = (real, share), (others, 1 - share)
    return joined(*(x._replace(weight=y * x.weight / x.weight.sum().clip(1)) for x, y in parts))
