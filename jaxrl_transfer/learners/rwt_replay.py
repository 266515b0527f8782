"""RWT by gradient steps on replayed batches, acting epsilon-greedily (Chai et al., section 5)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxrl_transfer.core.data import Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Policy
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.learners.rwt_base import RWTLearner, RWTState, epsilon_greedy
from jaxrl_transfer.ops import sampling
from jaxrl_transfer.ops.alignment import aligned_labels

MOST_DRAWS = 2**20


class ReplayState(RWTState):
    """Attributes:
    params: "baseline", and "correction" where there are two stages. Q is their sum.
    lagged: The copy of `params` that labels come from.
    """

    params: Any
    lagged: Any
    optimiser: Any


class Batch(PyTree):
    """[..., B] samples. Where there are sources, the first half is theirs."""

    inputs: Any
    action: Array
    label: Array
    weight: Array


class ReplayLearner(RWTLearner):
    """A subclass says what `inputs` are and what each part of Q `outputs` for them."""

    learning_rate: float = setting(1e-3, doc="Adam's step size.", above=0)
    correction_speed: float = setting(1.0, doc="Multiplies it for the correction.", above=0)
    batch_size: int = setting(
        128, doc="Samples in an update; half are the sources'.", static=True, least=2, most=65_536
    )
    updates: int = setting(32, doc="Adam steps after each episode.", static=True, least=1)
    source_rounds: int = setting(
        0,
        doc="Rounds of those steps on the sources before the first episode.",
        static=True,
        least=0,
    )
    target_rate: float = setting(
        1.0, doc="How far labels' parameters catch up after each round.", above=0, most=1
    )
    epsilon: float = setting(1.0, doc="Chance of a random action at first.", least=0, most=1)
    final_epsilon: float = setting(0.02, doc="That chance in the end.", least=0, most=1)
    decay_episodes: int = setting(300, doc="Episodes over which it falls, linearly.", least=1)

    def validate(self) -> None:
        if self.updates * self.batch_size > MOST_DRAWS:
            raise UserError(f"updates times batch_size must be at most {MOST_DRAWS:,}.")

    def inputs(self, state: Any, obs: Array, h: Array) -> Any:
        """What `outputs` takes, for observations [N, ...] at steps [N]."""
        raise NotImplementedError

    def outputs(self, state: Any, part: str, params: Any, inputs: Any) -> Array:
        """[A, N] the values of the baseline or of the correction."""
        raise NotImplementedError

    @property
    def sees_step(self) -> bool:
        return True

    @property
    def is_joint(self) -> bool:
        """Whether stage II's error trains the baseline too."""
        return False

    def q(self, state: Any, params: Any, obs: Array, h: Array) -> Array:
        """[A, N] baseline plus correction (eq. 6)."""
        inputs = self.inputs(state, obs, h)
        first, *rest = (self.outputs(state, part, params[part], inputs) for part in params)
        return sum(rest, first)

    def act(self, key: Array, state: Any, obs: Array, h: Array) -> Array:
        progress = jnp.minimum(state.episodes / self.decay_episodes, 1)
        epsilon = self.epsilon + progress * (self.final_epsilon - self.epsilon)
        q = self.q(state, state.params, obs[None], jnp.reshape(h, 1))[:, 0]
        return epsilon_greedy(key, q, epsilon)

    def recommend(self, state: Any) -> Policy:
        return lambda obs, h: self.q(state, state.params, obs[None], jnp.reshape(h, 1)).argmax()

    def update(self, key: Array, state: Any, episode: Transitions) -> Any:
        ratio_key, train_key = sampling.split(key)
        return self.train(train_key, self.observe(ratio_key, state, episode)[0])

    def pretrained(self, key: Array, state: Any) -> Any:
        """The state with its optimiser made, after `source_rounds`."""
        state = state.replace(lagged=state.params, optimiser=self._adam.init(state.params))
        if not (self.source_rounds and state.memory.sources):
            return state
        return jax.lax.fori_loop(
            0, self.source_rounds, lambda i, now: self.train(jax.random.fold_in(key, i), now), state
        )

    def train(self, key: Array, state: Any) -> Any:
        """One round of updates, all of whose labels come from the lagged parameters."""

        def step(carry: tuple[Any, Any], drawn: Any) -> tuple[tuple[Any, Any], None]:
            params, optimiser = carry
            gradient = jax.grad(self.loss)(params, state, self.batch(state, *drawn))
            change, optimiser = self._adam.update(gradient, optimiser)
            if "correction" in change:
                change["correction"] = optax.tree.scale(self.correction_speed, change["correction"])
            return (optax.apply_updates(params, change), optimiser), None

        carry = state.params, state.optimiser
        rows, last = self.draw(key, state)
        # A few updates' labels at once make larger products, which still fit in a CPU's cache.
        labels = jax.lax.map(lambda drawn: self.labels(state, *drawn), (rows, last), batch_size=4)
        params, optimiser = jax.lax.scan(step, carry, (rows, labels))[0]
        lagged = optax.incremental_update(params, state.lagged, self.target_rate)
        return state.replace(params=params, lagged=lagged, optimiser=optimiser)

    def draw(self, key: Array, state: Any) -> tuple[Transitions, Array]:
        """Rows [updates, B] with their ratios, and whether each is at the last step."""
        memory, horizon = state.memory, state.spec.horizon
        bits, step_bits = sampling.bits(key, (2, self.updates, self.batch_size))
        half = self.batch_size // 2 if memory.sources else 0
        data_set, slot = memory.draw(bits[:, half:], 0, 0)
        ratio = jnp.ones(slot.shape)
        if half:
            sets, slots = memory.draw(bits[:, :half], 1, memory.sources)
            source_ratio = self.drawn_ratio(state, sets.ravel(), slots.ravel()).reshape(sets.shape)
            pairs = (sets, data_set), (slots, slot), (source_ratio, ratio)
            data_set, slot, ratio = (jnp.hstack(pair) for pair in pairs)
        step = memory.step[slot]
        if memory.stages == 1 and self.sees_step:  # any row serves any step
            step = (step_bits % horizon).astype(jnp.int32)
        weight = memory.weight[data_set, slot] * (memory.totals[data_set] > 0)
        rows = Transitions(
            memory.obs[slot],
            memory.action[slot],
            memory.reward[data_set, slot],
            memory.next_obs[slot],
            memory.terminated[slot],
            step,
            # A finite task's draws are of visits; another's are of rows.
            weight if memory.edges is None else jnp.minimum(weight, 1),
            jnp.zeros(slot.shape),
            ratio,
        )
        return rows, step == horizon - 1

    def labels(self, state: Any, rows: Transitions, last: Array) -> Array:
        """Eq. 4 for the sources' rows, and eq. 5 for the target's."""
        assert rows.step is not None and rows.ratio is not None
        later = jnp.minimum(rows.step + 1, state.spec.horizon - 1)

        def value(obs: Array, size: int) -> Array:
            best = self.q(state, state.lagged, obs[:size], later[:size]).max(0)
            return jnp.pad(jnp.where(last[:size], 0, best), (0, len(last) - size))

        next_value = jnp.where(rows.terminated, 0, value(rows.next_obs, len(last)))
        centre: Any = 0.0
        if self.centres_ratio(state):
            centre = value(rows.obs, len(last) // 2)
        return aligned_labels(rows.reward, rows.ratio, next_value, self.discount, centre)

    def batch(self, state: Any, rows: Transitions, labels: Array) -> Batch:
        assert rows.step is not None
        return Batch(self.inputs(state, rows.obs, rows.step), rows.action, labels, rows.weight)

    def loss(self, params: Any, state: Any, batch: Batch) -> Array:
        """Mean squared error of stage I on the sources' half, and of stage II on the target's."""

        def taken(part: str, rows: Batch) -> Array:
            q = self.outputs(state, part, params[part], rows.inputs)
            return jnp.where(rows.action == jnp.arange(len(q))[:, None], q, 0).sum(0)

        error = batch.label - taken("baseline", batch)
        if "correction" in params:
            half = len(error) // 2
            residual = error[half:] if self.is_joint else jax.lax.stop_gradient(error[half:])
            correction = taken("correction", jax.tree.map(lambda x: x[..., half:], batch))
            error = jnp.concatenate([error[:half], residual - correction])
        return (batch.weight * error**2).mean()

    @property
    def _adam(self) -> optax.GradientTransformation:
        return optax.adam(self.learning_rate)
