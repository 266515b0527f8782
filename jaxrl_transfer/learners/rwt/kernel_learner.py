"""OFU-RWT Q-learning with kernel ridge regression (Chai et al., Algorithm 1 and section 4.2)."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Preferences
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.learners.rwt.base import RWTLearner, RWTState, best_value
from jaxrl_transfer.learners.rwt.forms import Later
from jaxrl_transfer.learners.rwt.kernel_forms import DualForm, FeatureForm, KernelForm, TableForm
from jaxrl_transfer.learners.rwt.kernel_prior import KernelPrior, choose_sample, refit_priors
from jaxrl_transfer.learners.rwt.memory import Memory, Sides
from jaxrl_transfer.ops.alignment import lemma_radii
from jaxrl_transfer.ops.device.edges import at_stage
from jaxrl_transfer.ops.device.lanes import when
from jaxrl_transfer.ops.device.sampling import split
from jaxrl_transfer.ops.kernels import Kernel
from jaxrl_transfer.ops.scaling import Scaling

MOST_EXACT_ENTRIES = 2**26
"""Stages x actions x points^2 in an exact form: 4,096 points for four actions and shared stages."""
MOST_FEATURE_ENTRIES = 2**29
"""Slots x stages x actions x features in the feature form: a million slots, for four actions."""
FIT_STAGES = 8
"""The most steps whose labels the marginal likelihood reads."""


class Lemma(PyTree):
    """The constants in Lemma B.1's bonus, which no data can give."""

    alpha_0: float = setting(0.5, doc="Growth of the baseline's effective dimension.", least=0)
    alpha_1: float = setting(0.5, doc="Growth of the correction's covering number.", least=0)
    beta_1: float = setting(0.5, doc="Growth of the correction's information gain.", least=0)
    ratio_error: float = setting(0.0, doc="Budget for the ratio's mean squared error.", least=0)


class KernelState(RWTState):
    """Attributes:
    rewards: Their moments at the last fit, if the kernel's size is fitted. The mean is the prior's.
    coefficients: Of the optimistic sweep.
    """

    form: KernelForm
    rewards: Scaling
    coefficients: Any


class RWTKernel(RWTLearner):
    """Re-weighted targeting with kernel ridge regression and an optimistic bonus."""

    kernel: Kernel | tuple[Kernel, ...] | None = setting(
        None, doc="The baseline's kernel, or the only one: terms {kind, length, variance} to sum."
    )
    correction_kernel: Kernel | tuple[Kernel, ...] | None = setting(
        None, doc="The correction's kernel. Whatever a kernel or ridge leaves out is fitted."
    )
    ridge: float | None = setting(None, doc="The paper's lambda.", above=0)
    correction_ridge: float | None = setting(None, doc="The paper's lambda tilde.", above=0)
    fit: Literal["joint", "two-stage"] = setting(
        "joint", doc="joint lets target data repair the baseline's error too.", static=True
    )
    bonus_scale: float = setting(1.0, doc="Posterior deviations in the bonus.", least=0)
    source_bonus_scale: float = setting(
        1.0, doc="The same for the baseline, in a two-stage fit.", least=0
    )
    bonus_growth: float = setting(
        0.25, doc="The bonus grows as (1 + episodes / 100) to this power.", least=0, most=0.5
    )
    lemma: Lemma | None = setting(None, doc="A table here puts Lemma B.1 in place of that.")
    form: Literal["auto", "table", "dual", "features"] = setting(
        "auto",
        doc="auto: table if the task is finite and small enough, else features.",
        static=True,
    )
    landmarks: int = setting(
        64, doc="Nyström features of each kernel.", static=True, least=1, most=2048
    )

    cache = ".form", ".coefficients", ".rewards.variance"

    def validate(self) -> None:
        if () in (self.kernel, self.correction_kernel):
            raise UserError("A kernel needs at least one term.")
        if self.lemma is not None and self.fit == "joint" and self.transfer == "rwt":
            raise UserError('Lemma B.1 is the bonus of fit = "two-stage". Set that too.')

    @property
    def is_unit_free(self) -> bool:
        """A given variance or ridge is in the rewards' units, and Lemma B.1 takes them as 1."""
        given = jax.tree.leaves((self.kernel, self.correction_kernel), lambda x: type(x) is Kernel)
        fixed = self.ridge, self.correction_ridge, self.lemma, *(term.variance for term in given)
        return self.centre and all(x is None for x in fixed)

    def init(self, key: Array, spec: Spec, sources: Transitions) -> KernelState:
        shared = self.shared_fields(spec, sources)
        form, sides = self._unbuilt_form(spec, shared["memory"]), self._sides(shared["memory"])
        state = KernelState(
            **shared, form=form, rewards=self._rewards(form, sides), coefficients=None
        )
        variance = _label_variance(state, sides.weight, sides.reward - state.rewards.mean)
        priors = [prior.replace(variances=prior.guess(variance)) for prior in _standardised(state)]
        return self._refactored(state.replace(form=form.replace(priors=tuple(priors))))

    def update(self, key: Array, state: KernelState, episode: Transitions) -> KernelState:
        ratio_key, fit_key = split(key)
        state, slots = self.observe(ratio_key, state, episode)
        sides = self._sides(state.memory)
        state = state.replace(form=state.form.observe(state.memory, sides.weight, episode, slots))
        if _has_free_parts(state.form) or isinstance(state.form, FeatureForm):
            due = state.refit_due
            if self._fits_level(state.form) and state.spec.reward_bounds is None:
                # While all rewards are equal their unit is unknown, so the first other one is news.
                differs = ~jnp.isclose(episode.reward, state.rewards.mean, 1e-6, 0)
                due |= state.rewards.is_flat & (differs & (episode.weight > 0)).any()
            fitted = state.form, state.rewards
            form, rewards = when(due, lambda: self._refit(fit_key, state, sides), fitted)
            state = state.replace(form=form, rewards=rewards)
        return state.replace(coefficients=self.plan(state, sides, optimistic=True)[0])

    def add_sources(self, state: KernelState, sources: Transitions) -> KernelState:
        if not state.memory.sources:
            return state
        state = super().add_sources(state, sources)
        return state.replace(
            form=state.form.rebuild(state.memory, self._sides(state.memory).weight)
        )

    def rebuild(self, key: Array, state: KernelState, rows: Transitions | None) -> KernelState:
        if rows is not None:
            variance = jnp.nan_to_num(jnp.var(rows.reward, where=rows.weight > 0))
            state = self.refilled(state, rows)
            state = state.replace(rewards=state.rewards.replace(variance=variance))
        return self._refactored(state)

    def _refactored(self, state: KernelState) -> KernelState:
        """The state with its regressions and its plan made afresh, from its memory and priors."""
        sides = self._sides(state.memory)
        state = state.replace(form=state.form.rebuild(state.memory, sides.weight))
        return state.replace(coefficients=self.plan(state, sides, optimistic=True)[0])

    def action_values(self, state: KernelState, exploring: bool) -> Preferences:
        plan = state.coefficients if exploring else self.plan(state, self._sides(state.memory))[0]

        def q(obs: Array, h: Array) -> Array:
            points = state.form.embed(obs[None])
            bonus = self.bonus(state, h, points) if exploring else 0
            return (state.form.predict(plan[h], points) + bonus)[:, 0]

        return q

    def diagnostics(self, key: Array, state: KernelState) -> dict[str, Array]:
        form, memory = state.form, state.memory
        found = super().diagnostics(key, state) | {
            "effective_dimension": form.effective_dimension(),
            "information_gain": form.information_gain(),
        }
        if isinstance(form, FeatureForm):
            found["unexplained_variance"] = form.unexplained_variance(memory)
        if self.corrects(memory):
            widths = _by_stage(state, lambda h, points: form.width(0, h, points))
            widest = best_value(state.spec, widths.max(0), form.ahead(memory)[0]).max()
            found["coverage_constant"] = _source_samples(memory) * widest**2
            found["correction_length"] = form.priors[1].length
        return found

    def bonus(self, state: KernelState, h: Array, points: Any) -> Array:
        """[A, P] eq. 9. A joint fit has one term, which holds the baseline's uncertainty too."""
        form, last = state.form, len(state.form.fits) - 1
        # At a constant scale, a few unlucky samples can hide the best action for ever.
        growth = (1 + state.episodes / 100) ** self.bonus_growth
        radii: Any = [growth * at_stage(fit.noise, h)[:, None] ** 0.5 for fit in form.fits]
        if (lemma := self.lemma) is not None:
            radii = lemma_radii(
                state.spec.horizon,
                state.episodes,
                _source_samples(state.memory),
                form.priors[0].ridge,
                form.priors[-1].ridge,
                (lemma.alpha_0, lemma.alpha_1, lemma.beta_1),
                lemma.ratio_error,
            )
        bonus = self.bonus_scale * radii[-1] * form.width(last, h, points)
        if last and not form.joint:
            bonus += self.source_bonus_scale * radii[0] * form.width(0, h, points)
        return bonus

    def plan(
        self, state: KernelState, sides: Sides, optimistic: bool = False
    ) -> tuple[Array, Later]:
        """The `sweep`, with values clipped to what the rewards allow."""
        spec, bonus = state.spec, jnp.zeros(1)
        if optimistic:
            bonus = _by_stage(state, lambda h, points: self.bonus(state, h, points))
        if spec.reward_bounds is not None:
            least, greatest = spec.reward_bounds
        else:
            # Too loose to bind on a sound fit: it only stops a poor one from diverging.
            greatest = 2 * jnp.abs(sides.reward).max() + bonus.max()
            least = -greatest
        obs = state.form.ahead(state.memory)[0]
        steps_left = jnp.cumsum(self.discount ** jnp.arange(spec.horizon))[::-1]

        def value(q: Array, h: Array) -> Array:
            # An episode may end at any step, so the bounds hold for one reward as well as for all.
            return best_value(spec, q + at_stage(bonus, h), obs).clip(
                jnp.minimum(least, least * steps_left[h]),
                jnp.maximum(greatest, greatest * steps_left[h]),
            )

        return self.sweep(state, state.form, sides, state.rewards.mean, value)

    def _sides(self, memory: Memory) -> Sides:
        return memory.sides(apart=self.corrects(memory))

    def _refit(self, key: Array, state: KernelState, sides: Sides) -> tuple[KernelForm, Scaling]:
        """The form with new hyperparameters and landmarks, and the rewards' new moments."""
        form, memory, priors = state.form, state.memory, _standardised(state)
        state = state.replace(rewards=self._rewards(form, sides))
        if _has_free_parts(form):

            def labelled(h: Any, later: Later) -> tuple[Array, Array]:
                rows = form.by_slot(memory, sides, h, later)
                labels, _ = self.labels(memory, rows, state.rewards.mean)
                return memory.at_step(sides.weight, h), labels

            horizon = state.spec.horizon
            steps = np.linspace(0, horizon - 1, min(horizon, FIT_STAGES)).round().astype(int)
            later = jax.tree.map(lambda x: x[steps], self.plan(state, sides)[1])
            weights, labels = jax.vmap(labelled)(steps, later)
            # Shared stages give each point several labels; stages apart are groups of their own.
            grouped = (
                (weights[:1], labels[None]) if memory.stages == 1 else (weights, labels[:, None])
            )
            chosen = jax.vmap(
                lambda weight, labels: choose_sample(
                    key, memory, weight, labels, sides.reward_variance
                ),
                out_axes=1,
            )(*grouped)
            points, samples = jax.tree.map(lambda x: jax.lax.collapse(x, 1, 3), chosen)
            variance = _label_variance(state, weights, labels)
            priors = refit_priors(priors, points, samples, variance, form.joint)
        return form.replace(priors=priors).rebuild(memory, sides.weight), state.rewards

    def _fits_level(self, form: KernelForm) -> bool:
        return self.centre and any(form.priors[0].free[:-1])

    def _rewards(self, form: KernelForm, sides: Sides) -> Scaling:
        """Their moments over distinct transitions, or zeros."""
        seen = (sides.weight > 0) & self._fits_level(form)
        return Scaling.of(sides.reward.ravel(), seen.ravel(), sides.reward_variance.ravel())

    def _unbuilt_form(self, spec: Spec, memory: Memory) -> KernelForm:
        groups, slots = memory.stages * spec.num_actions, len(memory.filled)
        states = spec.num_states
        most_exact = int((MOST_EXACT_ENTRIES / groups) ** 0.5)
        name = self.form
        if name == "auto":
            small = states and (states <= most_exact or spec.features is None)
            name = "table" if small else "features"
        settings = [(self.kernel, self.ridge)]
        if self.corrects(memory):
            settings.append((self.correction_kernel, self.correction_ridge))
        exact = bool(states) and name != "features"
        priors = tuple(KernelPrior.create(*given, spec, exact) for given in settings)
        fields = self.fit == "joint", priors, ()
        if name == "table":
            if not states or states > most_exact:
                raise UserError(
                    f"rwt-kernel's table form holds up to {most_exact:,} states here, and this "
                    f'task has {states or "no end of them"}. Use form = "features", or rwt-tabular.'
                )
            return TableForm(*fields)
        if name == "dual":
            if slots > most_exact:
                raise UserError(
                    f"rwt-kernel's dual form holds up to {most_exact:,} rows here, and this run "
                    f'needs room for {slots:,}. Use form = "features".'
                )
            return DualForm(*fields)
        if states and spec.features is None:
            raise UserError('form = "features" needs states with features. Use "table".')
        if any(term.kind == "one-hot" for prior in priors for term in prior.terms):
            raise UserError("Landmarks cannot stand for a one-hot kernel. Use an exact form.")
        most = MOST_FEATURE_ENTRIES // len(priors) // max(groups * self.landmarks, spec.horizon)
        if slots > most:
            raise UserError(
                f"rwt-kernel's feature form holds up to {most:,} rows here, and this run needs "
                f"room for {slots:,}. Use fewer landmarks, or rwt-dqn."
            )
        return FeatureForm(*fields, landmarks=self.landmarks)


def _has_free_parts(form: KernelForm) -> bool:
    return any(any(prior.free + prior.standardised) for prior in form.priors)


def _standardised(state: KernelState) -> tuple[KernelPrior, ...]:
    """The form's priors, with lengths relative to all the states there are, or those seen."""
    obs, weight = state.memory.rows.obs, state.memory.filled
    if states := state.spec.num_states:
        obs, weight = jnp.arange(states), jnp.ones(states)
    return tuple(prior.standardised_on(obs, weight) for prior in state.form.priors)


def _by_stage(state: KernelState, compute: Callable[[Array, Any], Array]) -> Array:
    """[T, A, P] `compute(h, points)` at the points ahead."""
    steps = jnp.arange(state.memory.stages)
    return state.form.over_ahead(
        state.memory, lambda points: jax.lax.map(lambda h: compute(h, points), steps)
    )


def _source_samples(memory: Memory) -> Array:
    """Source samples behind one stage's fit."""
    return memory.totals[1:].sum() / memory.stages


def _label_variance(state: KernelState, weight: Array, labels: Array) -> Array:
    """The labels' mean square over distinct transitions: the scale of every first guess."""
    seen, bounds, level = weight > 0, state.spec.reward_bounds, state.rewards.mean
    variance = jnp.where(seen, labels**2, 0).sum() / jnp.maximum(seen.sum(), 1)
    if bounds is not None:
        variance = jnp.maximum(variance, (jnp.ptp(bounds) / 4) ** 2)
    else:  # equal rewards leave only rounding in the labels, which must not set the bonus's size
        variance = jnp.where(
            state.rewards.is_flat & (variance < 1e-6 * level**2), level**2, variance
        )
    return jnp.where(variance > 1e-20, variance, 1)
