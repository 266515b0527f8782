"""RWT Q-learning with neural networks (Chai et al., section 5 and Appendix D), and its rivals."""

from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxrl_transfer.core.data import Spec, Transitions
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.own import check_own
from jaxrl_transfer.core.pytree import setting
from jaxrl_transfer.learners.rwt.ratios import LARGEST_RATIO
from jaxrl_transfer.learners.rwt.replay import ReplayLearner, ReplayState
from jaxrl_transfer.models.approximator import TwoStages
from jaxrl_transfer.models.network import MLP, Network
from jaxrl_transfer.ops.scaling import Scaling, coordinates


class RWTDQN(ReplayLearner):
    """Re-weighted targeting with a network for each stage, replay, and epsilon-greedy actions."""

    trains_networks = True

    transfer: Literal["rwt", "pooled", "none", "source", "fine-tune", "darc"] = setting(  # type: ignore[assignment]
        "rwt",
        doc="Or learn from the sources: alone, before the target, or with DARC's rewards.",
        static=True,
    )
    hidden: tuple[int, ...] = setting(
        (128,), doc="The baseline's hidden layers.", static=True, least=1, most=8192
    )
    correction_hidden: tuple[int, ...] = setting(
        (32,), doc="The correction's; [] makes it linear.", static=True, least=1, most=8192
    )
    network: Any = setting(
        None, doc="From Python: the baseline as a flax module, [N, d] to [N, A].", static=True
    )
    correction_network: Any = setting(None, doc="The same for the correction.", static=True)
    fit: Literal["joint", "two-stage"] = setting(
        "joint", doc="joint lets target data repair the baseline's error too.", static=True
    )
    correction_ridge: float = setting(
        10.0, doc="Eq. 8's lambda tilde, on the built-in correction's last weights.", least=0
    )
    offset_speed: float = setting(
        10.0, doc="How much faster the correction learns each action's constant.", above=0
    )
    darc_weight: float = setting(1.0, doc="Multiplies DARC's log ratio.", least=0)
    step_input: bool = setting(True, doc="Give the networks the step too.", static=True)
    standardise: bool = setting(True, doc="Scale inputs by their running moments.", static=True)
    input_scale: float = setting(
        1.0, doc="Multiplies the state's inputs. Larger learns fine detail sooner.", above=0
    )
    discount: float = setting(0.99, doc="The paper's gamma.", above=0, most=1)

    def validate(self) -> None:
        super().validate()
        if not self.step_input and self.stages != "apart" and self.discount == 1:
            raise UserError("With step_input = false no horizon ends the sum: lower the discount.")
        for name in ("network", "correction_network"):
            module = getattr(self, name)
            check_own(name, module, isinstance(module, nn.Module), "a flax.linen module")

    @property
    def sees_step(self) -> bool:
        return self.step_input

    @property
    def reads_ratio(self) -> bool:
        return self.transfer in ("rwt", "darc")

    def source_share(self, pretraining: bool) -> float:
        return {"source": 1, "darc": 1, "fine-tune": pretraining}.get(self.transfer, 0.5)

    def ratio_method(self, spec: Spec) -> str:
        method = super().ratio_method(spec)
        if self.transfer == "darc" and method == "one":
            raise UserError('transfer = "darc" needs a density ratio, and here it would be "one".')
        by_default = self.transfer == "darc" and (self.ratio, method) == ("auto", "kliep")
        return "classifier" if by_default else method

    def init(self, key: Array, spec: Spec, sources: Transitions) -> ReplayState:
        if spec.by_stage and not self.step_input:
            raise UserError("This task differs by stage, so it needs step_input = true.")
        if self.source_share(False) == 1 and not len(sources.weight):
            raise UserError(f'transfer = "{self.transfer}" needs source data. This run has none.')
        state = self.unstarted(spec, sources)
        rows = Transitions.empty(spec, (1,))
        example, params = self.inputs(state, rows.obs, rows.action), {}
        *keys, train_key = jax.random.split(key, 3)
        for (part, module), part_key in zip(self._modules(state).items(), keys, strict=False):
            q, params[part] = module.init_with_output(part_key, example)
            if jnp.shape(q) != (1, spec.num_actions) or set(params[part]) != {"params"}:
                raise UserError(
                    f"The {part}'s network must have parameters and no other variables, and turn "
                    f"inputs [N, {example.shape[1]}] into values [N, {spec.num_actions}]."
                )
        return self.pretrained(train_key, state, params)

    def measured(self, state: ReplayState, rows: Transitions) -> dict[str, Scaling]:
        points = coordinates(state.spec.features, rows.obs)
        return super().measured(state, rows) | {"obs": Scaling.of(points, rows.weight)}

    def inputs(self, state: ReplayState, obs: Array, h: Array) -> Array:
        spec = state.spec
        if spec.num_states and spec.features is None:
            x = spec.states.features(obs)
        else:
            x = coordinates(spec.features, obs)
            x = state.scalings["obs"](x) if self.standardise else x
        x = self.input_scale * x.T
        return (jnp.vstack([x, (2 * h + 1) / spec.horizon - 1]) if self.step_input else x).T

    def networks(self, state: ReplayState, params: Any) -> TwoStages:
        networks = (Network(module, params[part]) for part, module in self._modules(state).items())
        return TwoStages.of(networks, detached=self.fit == "two-stage")

    def in_standard_units(self, state: ReplayState, rows: Transitions) -> tuple[Array, Array]:
        reward, ending = super().in_standard_units(state, rows)
        if self.transfer == "darc":  # Eysenbach et al., 2021
            assert rows.ratio is not None
            reward += self.darc_weight * jnp.log(rows.ratio.clip(1 / LARGEST_RATIO, LARGEST_RATIO))
        return reward, ending

    def loss(self, params: Any, state: ReplayState, *batch: Any) -> Array:
        loss = super().loss(params, state, *batch)
        if "correction" not in params or self.correction_network is not None:
            return loss
        # Without it, the correction fits the noise of the first episodes and spoils the baseline.
        size = (params["correction"]["params"]["kernel_out"] ** 2).sum()
        return loss + self.correction_ridge * size / (2 * jnp.maximum(state.memory.totals[0], 1))

    def _modules(self, state: ReplayState) -> dict[str, nn.Module]:
        actions = state.spec.num_actions
        modules = {"baseline": self.network or MLP(self.hidden, actions)}
        if self.corrects(state.memory):
            default = MLP(self.correction_hidden, actions, self.offset_speed)
            modules["correction"] = self.correction_network or default
        return modules
