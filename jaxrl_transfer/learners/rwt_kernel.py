"""OFU-RWT Q-learning with kernel ridge regression (Chai et al., Algorithm 1 and section 4.2)."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Policy
from jaxrl_transfer.core.pytree import PyTree, setting
from jaxrl_transfer.learners.rwt_base import RWTLearner, RWTState, Sides, epsilon_greedy
from jaxrl_transfer.models.kernel_forms import DualForm, FeatureForm, Form, TableForm
from jaxrl_transfer.models.kernel_prior import Prior, choose_sample, refit_priors
from jaxrl_transfer.models.memory import Memory
from jaxrl_transfer.ops.alignment import aligned_labels, lemma_radii
from jaxrl_transfer.ops.edges import at_stage
from jaxrl_transfer.ops.kernels import Kernel
from jaxrl_transfer.ops.lanes import when
from jaxrl_transfer.ops.sampling import split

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


class Sweep(NamedTuple):
    coefficients: Array  # [H, A, ...] of Q, less a constant at each step
    labels: Array  # [H, n, C] less the same constant


class KernelState(RWTState):
    """Attributes:
    level: The prior mean of a reward.
    coefficients: Of the optimistic sweep.
    """

    form: Form
    level: Array
    coefficients: Array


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

    def validate(self) -> None:
        if () in (self.kernel, self.correction_kernel):
            raise UserError("A kernel needs at least one term.")
        if self.lemma is not None and self.fit == "joint" and self.transfer == "rwt":
            raise UserError('Lemma B.1 is the bonus of fit = "two-stage". Set that too.')

    def init(self, key: Array, spec: Spec, sources: Transitions) -> KernelState:
        shared = self.shared_fields(spec, sources)
        form = self._unbuilt_form(spec, shared["memory"])
        state = KernelState(**shared, form=form, level=jnp.zeros(()), coefficients=jnp.zeros(()))
        sides = self.sides(state)
        level = self._level(state, sides)
        variance = _label_variance(spec, sides.weight, sides.reward - level)
        priors = [prior.replace(variances=prior.guess(variance)) for prior in self._priors(state)]
        form = form.replace(priors=tuple(priors)).rebuild(state.memory, sides.weight)
        return self._planned(state.replace(form=form, level=level), sides)

    def act(self, key: Array, state: KernelState, obs: Array, h: Array) -> Array:
        points = state.form.embed(obs[None])
        q = state.form.predict(state.coefficients[h], points) + self.bonus(state, h, points)
        return epsilon_greedy(key, q[:, 0])

    def update(self, key: Array, state: KernelState, episode: Transitions) -> KernelState:
        ratio_key, fit_key = split(key)
        state, slots = self.observe(ratio_key, state, episode)
        sides = self.sides(state)
        state = state.replace(form=state.form.observe(state.memory, sides.weight, episode, slots))
        if self._fits(state.form) or isinstance(state.form, FeatureForm):
            fitted = state.form, state.level
            form, level = when(state.refit_due, lambda: self._refit(fit_key, state, sides), fitted)
            state = state.replace(form=form, level=level)
        return self._planned(state, sides)

    def add_sources(self, state: KernelState, sources: Transitions) -> KernelState:
        if not state.memory.sources:
            return state
        state = super().add_sources(state, sources)
        return state.replace(form=state.form.rebuild(state.memory, self.sides(state).weight))

    def recommend(self, state: KernelState) -> Policy:
        form, coefficients = state.form, self.sweep(state, self.sides(state)).coefficients
        return lambda obs, h: form.predict(coefficients[h], form.embed(obs[None]))[:, 0].argmax()

    def diagnostics(self, key: Array, state: KernelState) -> dict[str, Array]:
        form, memory = state.form, state.memory
        found = super().diagnostics(key, state) | {
            "effective_dimension": form.effective_dimension(),
            "information_gain": form.information_gain(),
        }
        if isinstance(form, FeatureForm):
            found["unexplained_variance"] = form.unexplained_variance(memory)
        if form.baseline is not None:
            points, ridge = form.ahead(memory), form.priors[1].ridge
            variance = jax.lax.map(
                lambda h: form.variances(h, points)[1], jnp.arange(memory.stages)
            )
            if not isinstance(form, TableForm):
                variance = jnp.where(memory.filled, variance, 0)
            found["coverage_constant"] = _source_samples(memory) * variance.max() / ridge
            found["correction_length"] = form.priors[0].length
        return found

    def bonus(self, state: KernelState, h: Array, points: Any) -> Array:
        """[A, P] eq. 9. A joint fit has one term, which holds the baseline's uncertainty too."""
        form = state.form
        # At a constant scale, a few unlucky samples can hide the best action for ever.
        radii = [(1 + state.episodes / 100) ** self.bonus_growth] * 2
        if (lemma := self.lemma) is not None:
            ridges = form.priors[-1].ridge, form.priors[0].ridge
            source, target = lemma_radii(
                state.spec.horizon,
                state.episodes,
                _source_samples(state.memory),
                *ridges,
                (lemma.alpha_0, lemma.alpha_1, lemma.beta_1),
                lemma.ratio_error,
            )
            radii = [target / ridges[1] ** 0.5, source / ridges[0] ** 0.5]
        variances = form.variances(h, points)
        bonus = self.bonus_scale * radii[0] * jnp.sqrt(variances[0])
        if form.baseline is not None and not form.joint:
            bonus += self.source_bonus_scale * radii[1] * jnp.sqrt(variances[1])
        return bonus

    def sweep(self, state: KernelState, sides: Sides, optimistic: bool = False) -> Sweep:
        """Lines 15 to 25: from the last step to the first, rebuild all labels and fit them."""
        form, memory = state.form, state.memory
        points = form.ahead(memory)
        shape = jax.eval_shape(lambda: form.variances(jnp.int32(0), points)).shape[1:]
        bonus = jnp.zeros((1, *shape))
        if optimistic:
            bonus = jax.lax.map(lambda h: self.bonus(state, h, points), jnp.arange(memory.stages))
        if state.spec.reward_bounds is not None:
            least, greatest = state.spec.reward_bounds
        else:
            # Too loose to bind on a sound fit: it only stops a poor one from diverging.
            greatest = 2 * jnp.abs(sides.reward).max() + bonus.max()
            least = -greatest

        def backup(carry: Any, h: Array) -> tuple[Any, Sweep]:
            values, coefficients, steps_left = carry
            labels, prior_mean = self._labels(state, sides, values, coefficients)
            coefficients = form.solve(memory, h, memory.at_step(sides.weight, h), labels)
            q = prior_mean + form.predict(coefficients, points) + at_stage(bonus, h)
            steps_left = 1 + self.discount * steps_left
            # An episode may end at any step, so the bounds hold for one reward as well as for all.
            lowest = jnp.minimum(least, least * steps_left)
            values = q.max(0).clip(lowest, jnp.maximum(greatest, greatest * steps_left))
            return (values, coefficients, steps_left), Sweep(coefficients, labels)

        like = jax.eval_shape(form.solve, memory, jnp.int32(0), sides.weight, sides.reward)
        last = jnp.zeros(shape[1]), jnp.zeros(like.shape), jnp.zeros(())
        return jax.lax.scan(backup, last, jnp.arange(state.spec.horizon), reverse=True)[1]

    def _labels(
        self, state: KernelState, sides: Sides, values: Array, coefficients: Array
    ) -> tuple[Array, Array]:
        """Eqs. 4 and 5 from the next step's fit: [n, C] less the prior mean of Q, and that mean."""
        next_value, mean = state.form.next_values(state.memory, values)
        centre: Any = 0.0
        if self.centres_ratio(state):
            centre = state.form.staying_values(state.memory, values, coefficients)
        labels = aligned_labels(sides.reward, sides.ratio, next_value, self.discount, centre)
        prior_mean = state.level + self.discount * mean * self.centre
        return labels - prior_mean, prior_mean

    def _planned(self, state: KernelState, sides: Sides) -> KernelState:
        return state.replace(coefficients=self.sweep(state, sides, optimistic=True).coefficients)

    def _refit(self, key: Array, state: KernelState, sides: Sides) -> tuple[Form, Array]:
        """The form with new hyperparameters and landmarks, and the new level."""
        form, memory, priors = state.form, state.memory, self._priors(state)
        state = state.replace(level=self._level(state, sides))
        if self._fits(form):
            horizon = state.spec.horizon
            steps = np.linspace(0, horizon - 1, min(horizon, FIT_STAGES)).round().astype(int)
            labels = self.sweep(state, sides).labels[steps]
            weights = jax.vmap(lambda h: memory.at_step(sides.weight, h))(steps)
            variance = _label_variance(state.spec, weights, labels)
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
            priors = refit_priors(priors, points, samples, variance, form.joint)
        return form.replace(priors=priors).rebuild(memory, sides.weight), state.level

    def _fits(self, form: Form) -> bool:
        return any(any(prior.free + prior.standardised) for prior in form.priors)

    def _level(self, state: KernelState, sides: Sides) -> Array:
        """The mean reward over distinct transitions, if the kernel's size is fitted around it."""
        if not (self.centre and any(state.form.priors[-1].free[:-1])):
            return jnp.zeros(())
        seen = sides.weight > 0
        return jnp.where(seen, sides.reward, 0).sum() / jnp.maximum(seen.sum(), 1)

    def _priors(self, state: KernelState) -> tuple[Prior, ...]:
        """The form's priors, with lengths relative to all the states there are, or those seen."""
        obs, weight = state.memory.obs, state.memory.filled
        if states := state.spec.num_states:
            obs, weight = jnp.arange(states), jnp.ones(states)
        return tuple(prior.standardised_on(obs, weight) for prior in state.form.priors)

    def _unbuilt_form(self, spec: Spec, memory: Memory) -> Form:
        groups, slots, states = (
            memory.stages * spec.num_actions,
            len(memory.action),
            spec.num_states,
        )
        most_exact = int((MOST_EXACT_ENTRIES / groups) ** 0.5)
        name = self.form
        if name == "auto":
            small = states and (states <= most_exact or spec.features is None)
            name = "table" if small else "features"
        settings = [(self.kernel, self.ridge)]
        if self.corrects(memory):
            settings.insert(0, (self.correction_kernel, self.correction_ridge))
        exact = bool(states) and name != "features"
        priors = tuple(Prior.create(kernel, ridge, spec, exact) for kernel, ridge in settings)
        fields = self.fit == "joint", priors, None, None
        if name == "table":
            if not states or states > most_exact:
                raise UserError(
                    f"rwt-kernel's table form holds up to {most_exact:,} states here, and this "
                    f'task has {states or "no end of them"}. Use form = "features", or rwt-tabular.'
                )
            return TableForm(*fields, states)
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
        return FeatureForm(*fields, self.landmarks)


def _source_samples(memory: Memory) -> Array:
    """Source samples behind one stage's fit."""
    return memory.totals[1:].sum() / memory.stages


def _label_variance(spec: Spec, weight: Array, labels: Array) -> Array:
    """The labels' mean square over distinct transitions: the scale of every first guess."""
    seen = weight > 0
    variance = jnp.where(seen, labels**2, 0).sum() / jnp.maximum(seen.sum(), 1)
    if spec.reward_bounds is not None:
        variance = jnp.maximum(variance, (jnp.ptp(spec.reward_bounds) / 4) ** 2)
    return jnp.where(variance > 1e-20, variance, 1)
