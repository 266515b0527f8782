"""Functions of arrays that mirror the papers' equations, for use under your own jit and vmap."""

from jaxrl_transfer.ops.edges import Dynamics
from jaxrl_transfer.ops.empirical import EmpiricalModel
from jaxrl_transfer.ops.mixture import Mixture
from jaxrl_transfer.ops.optimism import (
    abandons_source,
    confidence_rates,
    identification_error,
    shift_test,
    total_variation,
    uncertainty,
    value_bounds,
)
from jaxrl_transfer.ops.planning import backward_induction, evaluate_policy

__all__ = [
    "Dynamics",
    "EmpiricalModel",
    "Mixture",
    "abandons_source",
    "backward_induction",
    "confidence_rates",
    "evaluate_policy",
    "identification_error",
    "shift_test",
    "total_variation",
    "uncertainty",
    "value_bounds",
]
