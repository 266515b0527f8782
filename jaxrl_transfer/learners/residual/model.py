"""The real system's one-step model: the baseline in a fitted context, plus a correction."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.pytree import PyTree
from jaxrl_transfer.learners.residual import correction, tuning
from jaxrl_transfer.learners.residual.baseline import Baseline, Motion, by_ending, standard
from jaxrl_transfer.learners.residual.correction import Features
from jaxrl_transfer.learners.residual.reservoir import Rows, spread_evenly
from jaxrl_transfer.ops.device import sampling

SEARCH_ROWS, CANDIDATES, ELITES, GENERATIONS = 256, 64, 12, 6


class Member(NamedTuple):
    """What the real rows say to one of the baseline's networks."""

    context: Array  # [C]
    doubt: Array  # [C] the deviation of the contexts that fit about as well
    motion: Array  # [F, d] the correction's weights
    reward: Array  # [G, 1]


class Model(PyTree):
    """Attributes:
    members: Stacked [E], as the baseline's are.
    landmarks: [L, d] standard states of the real system, around which a correction may be local.
    extent: [2, d] their least and greatest. Beyond it, the correction to rewards is held level.
    """

    baseline: Baseline
    members: Member
    landmarks: Array
    extent: Array

    @classmethod
    def create(cls, baseline: Baseline, row: Rows, contexts: Array, landmarks: int) -> Self:
        """With no correction, in these `contexts` [E, C]."""
        places = (jnp.zeros((count, row.obs.shape[1])) for count in (landmarks, 2))
        self = cls(baseline, None, *places)  # type: ignore[arg-type]
        motion = Motion(row.obs, row.action[:, :, None] * row.obs[:, None], row.obs)
        features = self._motion_features(motion, row), self._reward_features(row, row.obs)
        sizes = (sum(x.shape[1] for x in (*each.hints, *each.plain)) for each in features)
        weights = (
            jnp.zeros((len(contexts), size, outputs))
            for size, outputs in zip(sizes, (row.obs.shape[1], 1), strict=True)
        )
        return self.replace(members=Member(contexts, jnp.zeros_like(contexts), *weights))

    def each(self, function: Callable[..., Any], *own: Any) -> Any:
        """`function(member, network, *own)` for each member, stacked."""
        stacked = self.members, self.baseline.members, *own
        return jax.lax.map(lambda x: function(*x), stacked)

    def change(self, member: Member, network: Any, rows: Rows) -> tuple[Array, Array]:
        """[N, d] the baseline's and the correction's parts, in standard units."""
        motion = self.baseline.motion(network, rows.obs, member.context)
        return motion.change(rows.action), self._motion_features(motion, rows).times(member.motion)

    def reached(self, rows: Rows) -> Array:
        """[E, N, d] each member's next states."""
        changes = self.each(lambda member, network: jnp.add(*self.change(member, network, rows)))
        return self.baseline.moved(rows.obs, changes)

    def judged(self, member: Member, rows: Rows, reached: Array) -> tuple[Array, Array]:
        context = jnp.broadcast_to(member.context, (len(reached), len(member.context)))
        return self.baseline.judged(rows._replace(context=context), reached)

    def added_reward(self, member: Member, rows: Rows, reached: Array) -> Array:
        """[N] the correction to the reward that `rows` hold."""
        added = self._reward_features(rows, reached).times(member.reward)[:, 0]
        return self.baseline.units.reward.unit[0] * added

    def error(self, rows: Rows) -> Array:
        """The root mean square miss of the next state, in deviations of a step's change."""
        misses = (self.reached(rows).mean(0) - rows.next_obs) / self.baseline.units.change.unit
        return _rms(misses, rows.weight * ~rows.terminated)

    def identified(self, key: Array, real: Rows, choices: Array | None) -> Self:
        """With the contexts that explain `real` best: among `choices`, or between -1 and 1."""
        weight = self._thinned(real) * ~real.terminated
        rows = real.take(spread_evenly(weight, SEARCH_ROWS))
        size = self.members.context.shape[1]

        def search(member: Member, network: Any, key: Array) -> Member:
            def surprise(context: Array, noise: Array) -> Array:
                change = self.baseline.motion(network, rows.obs, context).change(rows.action)
                misses = (self.baseline.change(rows) - change) / noise
                return jnp.log1p(misses**2 / tuning.TAILS).sum()

            def best(candidates: Array) -> Array:
                return candidates[
                    jnp.argsort(jax.lax.map(lambda x: surprise(x, noise), candidates))
                ]

            def generation(number: Array, moments: tuple[Array, Array]) -> tuple[Array, Array]:
                normal = sampling.normal(sampling.uniforms(key, (CANDIDATES, size))(number))
                elite = best(jnp.clip(moments[0] + moments[1] * normal, -1, 1))[:ELITES]
                return elite.mean(0), elite.std(0)

            # One noise for all candidates, or the vaguest would win.
            log_noise = self.baseline.motion(network, rows.obs, member.context).log_noise
            noise = jnp.exp(log_noise) + tuning.NOISE_FLOOR
            if choices is not None:
                return member._replace(context=best(choices)[0])
            whole = jnp.zeros(size), jnp.full(size, 0.7)
            context, doubt = jax.lax.fori_loop(0, GENERATIONS, generation, whole)
            return member._replace(context=context, doubt=doubt)

        found = self.each(search, jnp.stack(sampling.split(key, len(self.members.context))))
        kept = jax.tree.map(lambda *x: jnp.where(weight.any(), *x), found, self.members)
        return self.replace(members=kept)

    def corrected(self, real: Rows, simulated: Array | None) -> Self:
        """Args:
        simulated: [E, N, d] where a simulator takes each row, which is then the baseline.
        """
        baseline, weight = self.baseline, self._thinned(real)
        units = baseline.units
        states = standard(units.obs, real.next_obs)
        seen = states[spread_evenly(weight, len(weight))]
        self = self.replace(
            landmarks=states[spread_evenly(weight, len(self.landmarks))],
            extent=jnp.stack([seen.min(0), seen.max(0)]),
        )

        def fit(member: Member, network: Any, simulated: Array | None) -> Member:
            motion = baseline.motion(network, real.obs, member.context)
            change = motion.change(real.action)
            base = change if simulated is None else units.change(simulated - real.obs)
            errors, counted = baseline.change(real) - base, (weight * ~real.terminated)[:, None]
            counted *= jnp.isfinite(errors)
            precision = (jnp.exp(motion.log_noise) + tuning.NOISE_FLOOR) ** -2
            precision *= counted.sum(0) / jnp.maximum((counted * precision).sum(0), 1e-9)
            features = self._motion_features(motion, real)
            weights = correction.fit(
                features, jnp.where(counted > 0, errors, 0), counted * precision
            )

            # A state that jumped would lend its row the leverage to bend the rewards.
            change += features.times(weights)
            jumped = (jnp.abs(baseline.change(real) - change) > tuning.CLEAR).any(1)
            predicted = baseline.moved(real.obs, change)
            reached = jnp.where((real.terminated | jumped)[:, None], predicted, real.next_obs)
            own = by_ending(real.terminated, self.judged(member, real, reached)[1])
            features = self._reward_features(real._replace(reward=own), reached)
            errors = (real.reward - own) / units.reward.unit[0]
            reward = correction.fit(features, errors[:, None], weight[:, None])
            return member._replace(motion=weights, reward=reward)

        return self.replace(members=self.each(fit, simulated))

    def clear_changes(self, real: Rows, simulated: Rows) -> tuple[Array, Array]:
        """Whether the corrections to motion and to reward are more than the networks' errors.

        Those errors are measured on `simulated` rows. A simulator does not share them.
        """
        baseline, weight = self.baseline, self._thinned(real) * ~real.terminated
        real = real.take(spread_evenly(weight, SEARCH_ROWS))

        def sizes(member: Member, network: Any) -> tuple[Array, Array]:
            own = real._replace(reward=self.judged(member, real, real.next_obs)[1][:, 0])
            moved = jnp.sqrt((self.change(member, network, real)[1] ** 2).mean(1))
            # Medians, since the networks err most on the few real rows that are new to them.
            found = map(jnp.median, (moved, jnp.abs(self.added_reward(member, own, real.next_obs))))

            rows, goes_on = simulated, simulated.weight * ~simulated.terminated
            change = baseline.motion(network, rows.obs, rows.context).change(rows.action)
            reward = baseline.judged(rows, baseline.moved(rows.obs, change))[1][:, 0]
            usual = (
                _rms(baseline.change(rows) - change, goes_on),
                _rms(rows.reward - reward, goes_on),
            )
            return jnp.stack([*found]), jnp.stack(usual)

        found, usual = (x.mean(0) for x in self.each(sizes))
        floor = tuning.NOISE_FLOOR * jnp.array([1, jnp.sqrt(baseline.units.reward.variance[0])])
        is_clear = found > jnp.maximum(tuning.CLEAR * usual, floor)
        return is_clear[0], is_clear[1]

    def _thinned(self, rows: Rows) -> Array:
        points = jnp.c_[standard(self.baseline.units.obs, rows.obs), rows.action]
        return correction.thinned(points, 1.0 * (rows.weight > 0))

    def _bumps(self, state: Array) -> Array:
        return correction.nearness(correction.squared_distances(state, self.landmarks))

    def _motion_features(self, motion: Motion, rows: Rows) -> Features:
        state = standard(self.baseline.units.obs, rows.obs)
        return correction.motion_features(motion, state, rows.action, self._bumps(state))

    def _reward_features(self, rows: Rows, reached: Array) -> Features:
        state, reward = standard(self.baseline.units.obs, reached), self.baseline.units.reward
        own = (rows.reward - reward.mean[0]) / reward.unit[0]
        ending = rows.terminated * jnp.maximum(reward.unit[1] / reward.unit[0], 1)
        held = jnp.clip(state, *self.extent)
        return correction.reward_features(own, ending, held, rows.action, self._bumps(state))


def _rms(values: Array, weight: Array) -> Array:
    squares = (values**2).reshape(len(weight), -1).mean(1)
    return jnp.sqrt((weight * squares).sum() / jnp.maximum(weight.sum(), 1e-9))
