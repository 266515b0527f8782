"""Functions of arrays that mirror the papers' equations, for use under your own jit and vmap."""

from jaxrl_transfer.ops.alignment import aligned_labels, lemma_radii, residuals
from jaxrl_transfer.ops.confidence import confidence_radius, robust_backup
from jaxrl_transfer.ops.counts import EmpiricalModel
from jaxrl_transfer.ops.density_ratio import (
    classifier,
    effective_sample_size,
    kliep,
    matching_weights,
    shrunk_ratio,
    ulsif,
)
from jaxrl_transfer.ops.device.edges import Dynamics
from jaxrl_transfer.ops.kernels import Kernel, gram, gram_diagonal
from jaxrl_transfer.ops.mixture.posterior import Mixture
from jaxrl_transfer.ops.optimism import (
    abandons_source,
    confidence_rates,
    identification_error,
    shift_test,
    total_variation,
    uncertainty,
    value_bounds,
)
from jaxrl_transfer.ops.planning import backward_induction, evaluate_policy, masked_argmax
from jaxrl_transfer.ops.ridge import DualRidge, FeatureRidge, TableRidge, nystrom_map

__all__ = [
    "DualRidge",
    "Dynamics",
    "EmpiricalModel",
    "FeatureRidge",
    "Kernel",
    "Mixture",
    "TableRidge",
    "abandons_source",
    "aligned_labels",
    "backward_induction",
    "classifier",
    "confidence_radius",
    "confidence_rates",
    "effective_sample_size",
    "evaluate_policy",
    "gram",
    "gram_diagonal",
    "identification_error",
    "kliep",
    "lemma_radii",
    "masked_argmax",
    "matching_weights",
    "nystrom_map",
    "residuals",
    "robust_backup",
    "shift_test",
    "shrunk_ratio",
    "total_variation",
    "ulsif",
    "uncertainty",
    "value_bounds",
]
