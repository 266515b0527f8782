"""RWT by gradient steps on replayed batches, acting epsilon-greedily (Chai et al., section 5)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.own import check_own
from jaxrl_transfer.core.protocols import Preferences
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.rwt.base import RWTLearner, RWTState, best_value
from jaxrl_transfer.models.approximator import Examples, TwoStages
from jaxrl_transfer.ops.alignment import aligned_labels
from jaxrl_transfer.ops.device import sampling
from jaxrl_transfer.ops.scaling import Scaling

MOST_DRAWS = 2**20
LABELS_AT_ONCE = 512
"""Enough rows to make large products, which still fit in a CPU's cache."""


class ReplayState(RWTState):
    """Attributes:
    params: "baseline", and "correction" where there are two stages. Q is their sum.
    lagged: The copy of `params` that labels come from.
    scalings: Running moments of what `measured` gives, over all the data.
    """

    params: Any
    lagged: Any
    optimiser: Any
    scalings: dict[str, Scaling]


class ReplayLearner(RWTLearner):
    """A subclass says what its `inputs` and `networks` are."""

    learning_rate: float = setting(1e-3, doc="Adam's step size.", above=0)
    optimiser: Any = setting(
        None, doc="From Python: an optax optimiser in place of Adam.", static=True
    )
    correction_speed: float = setting(1.0, doc="Multiplies the correction's steps.", above=0)
    batch_size: int = setting(
        128, doc="Samples in an update; half are the sources'.", static=True, least=2, most=65_536
    )
    updates: int = setting(32, doc="Adam steps after each episode.", static=True, least=1)
    source_rounds: int | None = setting(
        None,
        doc="Rounds of those on the sources at first. Default: 200 if trained on them alone, or 0.",
        static=True,
        least=0,
    )
    target_rate: float = setting(
        1.0, doc="How far labels' parameters catch up after each round.", above=0, most=1
    )
    standardise_rewards: bool = setting(
        True, doc="Learn in standard units, so that the rewards' own do not matter.", static=True
    )
    epsilon: float = setting(1.0, doc="Chance of a random action at first.", least=0, most=1)
    final_epsilon: float = setting(0.02, doc="That chance in the end.", least=0, most=1)
    decay_episodes: int = setting(300, doc="Episodes over which it falls, linearly.", least=1)

    cache = (".scalings",)

    def validate(self) -> None:
        if self.updates * self.batch_size > MOST_DRAWS:
            raise UserError(f"updates times batch_size must be at most {MOST_DRAWS:,}.")
        is_optimiser = isinstance(self.optimiser, optax.GradientTransformation)
        check_own("optimiser", self.optimiser, is_optimiser, "an optax optimiser")

    def inputs(self, state: Any, obs: Array, h: Array) -> Any:
        """What the networks take, for observations [N, ...] at steps [N]."""
        raise NotImplementedError

    def networks(self, state: Any, params: Any) -> TwoStages:
        raise NotImplementedError

    def measured(self, state: Any, rows: Transitions) -> dict[str, Scaling]:
        """The moments of rows [N] that the learner standardises by."""
        return {
            "reward": Scaling.of(rows.reward, rows.weight, rows.reward_variance),
            "ended": Scaling.of(rows.terminated.astype(float), rows.weight),
        }

    def source_share(self, pretraining: bool) -> float:
        """The sources' share of a batch, if there are any."""
        return 0.5

    @property
    def sees_step(self) -> bool:
        return True

    @property
    def is_unit_free(self) -> bool:
        return self.standardise_rewards

    def action_values(self, state: Any, exploring: bool) -> Preferences:
        q = self.networks(state, state.params).predict
        return lambda obs, h: q(self.inputs(state, obs[None], jnp.reshape(h, 1)))[:, 0]

    def random_chance(self, state: Any) -> Array:
        progress = jnp.minimum(state.episodes / self.decay_episodes, 1)
        return self.epsilon + progress * (self.final_epsilon - self.epsilon)

    def update(self, key: Array, state: Any, episode: Transitions) -> Any:
        ratio_key, train_key = sampling.split(key)
        if self.source_share(False) < 1 or not state.memory.sources:
            state = self.rescaled(state, episode)
        return self.train(train_key, self.observe(ratio_key, state, episode)[0])

    def add_sources(self, state: Any, sources: Transitions) -> Any:
        if not state.memory.sources:
            return state
        return super().add_sources(self.rescaled(state, sources.flatten()), sources)

    def rebuild(self, key: Array, state: Any, rows: Transitions | None) -> Any:
        assert rows is not None  # the moments are of the rows as they came
        state = self.refilled(state, rows)
        return state.replace(scalings=self.measured(state, rows.flatten()))

    def rescaled(self, state: Any, rows: Transitions) -> Any:
        """The state with the moments of rows [N] that are about to be stored."""
        added = rows.weight.sum()
        share = added / jnp.maximum(added + state.memory.totals.sum(), 1)
        new = self.measured(state, rows).items()
        return state.replace(scalings={x: state.scalings[x].merged(y, share) for x, y in new})

    def unstarted(self, spec: Any, sources: Transitions) -> ReplayState:
        """A state that holds the sources, and no parameters yet."""
        state = ReplayState(
            **self.shared_fields(spec, sources),
            params=None,
            lagged=None,
            optimiser=None,
            scalings={},
        )
        if not (state.memory.sources and sources.weight.size):
            sources = Transitions.empty(spec, (1, 1))
        return state.replace(scalings=self.measured(state, sources.flatten()))

    def pretrained(self, key: Array, state: Any, params: Any) -> Any:
        """The state with these parameters and an optimiser, after `source_rounds`."""
        state = state.replace(params=params, lagged=params, optimiser=self._optimiser.init(params))
        rounds = self.source_rounds
        rounds = 200 * (self.source_share(True) == 1) if rounds is None else rounds
        if not (rounds and state.memory.sources):
            return state
        return jax.lax.fori_loop(
            0, rounds, lambda i, now: self.train(jax.random.fold_in(key, i), now, True), state
        )

    def train(self, key: Array, state: Any, pretraining: bool = False) -> Any:
        """One round of updates, all of whose labels come from the lagged parameters."""

        def step(carry: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], None]:
            params, optimiser = carry
            gradient = jax.grad(self.loss)(params, state, *batch)
            change, optimiser = self._optimiser.update(gradient, optimiser, params)
            if "correction" in change:
                change["correction"] = optax.tree.scale(self.correction_speed, change["correction"])
            return (optax.apply_updates(params, change), optimiser), None

        batches = self.batches(key, state, pretraining)
        params, optimiser = jax.lax.scan(step, (state.params, state.optimiser), batches)[0]
        lagged = optax.incremental_update(params, state.lagged, self.target_rate)
        return state.replace(params=params, lagged=lagged, optimiser=optimiser)

    def batches(
        self, key: Array, state: Any, pretraining: bool = False
    ) -> tuple[Transitions, Array, Array]:
        """Rows [updates, B] in standard units, the sources' first, with next values and labels."""
        memory, horizon, size = state.memory, state.spec.horizon, self.batch_size
        bits, step_bits = sampling.bits(key, (2, self.updates, size))
        first = int(size * self.source_share(pretraining)) if memory.sources else 0
        parts = (bits[:, :first], True), (bits[:, first:], False)
        drawn = [memory.draw(*part) for part in parts if part[0].size]
        entry, slot = map(jnp.hstack, zip(*drawn, strict=True))
        rows = memory.read(entry, slot)
        any_step = memory.stages == 1 and self.sees_step
        if any_step:
            rows = rows.replace(step=(step_bits % horizon).astype(jnp.int32))

        def value(field: str, columns: int) -> Array:
            stored = getattr(memory.rows, field)
            if not any_step and len(stored) < self.updates * columns:  # fewer rows than draws
                return self._lagged_values(state, stored, memory.rows.step)[slot[:, :columns]]
            obs = jax.lax.collapse(getattr(rows, field)[:, :columns], 0, 2)
            values = self._lagged_values(state, obs, rows.step[:, :columns].ravel())
            return values.reshape(-1, columns)

        reward, ending = self.in_standard_units(state, rows)
        next_value = jnp.where(rows.terminated, ending, value("next_obs", size))
        ratio = rows.ratio if self.corrects(memory) else 1.0
        centre: Any = 0.0
        if self.centres_ratio(memory):
            centre = jnp.pad(value("obs", first), [(0, 0), (0, size - first)])
        labels = aligned_labels(reward, ratio, next_value, self.discount, centre)
        return rows.replace(reward=reward), next_value, labels

    def in_standard_units(self, state: Any, rows: Transitions) -> tuple[Array, Array]:
        """Each row's reward, and the value of an ending there: a reward of 0 at each step left."""
        if not self.standardise_rewards:
            return rows.reward, jnp.zeros(())
        horizon, rewards = state.spec.horizon, state.scalings["reward"]
        steps_left = jnp.cumsum(self.discount ** jnp.arange(horizon))[::-1]
        steps_left = jnp.append(steps_left[1:], 0)
        if state.memory.stages < horizon and not self.sees_step:
            steps_left = jnp.full(horizon, 1 / (1 - self.discount))
        # Endings count towards the spread of outcomes: they may be all that there is to learn.
        lost = state.scalings["ended"].mean * (rewards.mean * steps_left[0]) ** 2
        rewards = rewards.replace(variance=rewards.variance + lost)
        return rewards(rows.reward), rewards(jnp.zeros(())) * steps_left[rows.step]

    def loss(
        self, params: Any, state: Any, rows: Transitions, next_value: Array, labels: Array
    ) -> Array:
        """Mean squared error of stage I on the sources' half, and of stage II on the target's."""
        assert rows.step is not None
        taken = rows.action == jnp.arange(state.spec.num_actions)[:, None]
        weight = taken * (rows.weight / len(labels))
        inputs, networks = self.inputs(state, rows.obs, rows.step), self.networks(state, params)
        networks = networks.replace(baseline=networks.baseline.run_on(inputs))
        first = second = slice(None)
        if (correction := networks.correction) is not None:
            first, second = slice(len(labels) // 2), slice(-len(labels) // 2, None)
            inputs = jax.tree.map(lambda x: x[second], inputs)
            networks = networks.replace(correction=correction.run_on(inputs))
        source = Examples(first, labels[first], weight[:, first])
        target = Examples(second, rows.reward[second], weight[:, second])
        fitted = networks.fit(source, target, next_value[second], self.discount)
        return jnp.asarray(sum(part.error for part in fitted.parts))

    def _lagged_values(self, state: Any, obs: Array, step: Array) -> Array:
        """[N] the value of each observation at the step after."""
        last, q = state.spec.horizon - 1, self.networks(state, state.lagged).predict

        def block(rows: tuple[Array, Array]) -> Array:
            inputs = self.inputs(state, rows[0], jnp.minimum(rows[1] + 1, last))
            return best_value(state.spec, q(inputs), rows[0])

        blocks = -(-len(step) // LABELS_AT_ONCE)
        width = -(-len(step) // blocks)
        split = [jnp.resize(x, (blocks, width, *x.shape[1:])) for x in (obs, step)]
        return jnp.where(step == last, 0, jax.lax.map(block, split).ravel()[: len(step)])

    @property
    def _optimiser(self) -> optax.GradientTransformation:
        return self.optimiser or optax.adam(self.learning_rate)
