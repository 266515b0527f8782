"""The icu-sepsis package's model, with a constructed shift. A benchmark, not clinical advice."""

import contextlib
import io
from typing import Any

import numpy as np

from jaxrl_transfer.core import settings
from jaxrl_transfer.core.errors import UserError, missing_extra, unknown
from jaxrl_transfer.interop.edge_table import EdgeTable

ID_PREFIX = "Sepsis/"
ARGUMENTS = ("inadmissible_action_strategy", "tolerant_from_sofa", "max_episode_steps")
DEATH = 713
"""Death, survival and the sink are this state and the two after it."""
DOSES = 5
"""Levels of each of the two drugs. Action `5 * first + second` gives one of each."""


def edge_table(
    name: str, masked: bool, /, tolerant_from_sofa: float | None = None, **arguments: Any
) -> EdgeTable:
    """The published model.

    Args:
        masked: Whether only the admissible actions are allowed.
        tolerant_from_sofa: In states whose SOFA score is at least this, each dose acts like the
            level below it. The package ships one task; this makes a second.
    """
    for argument in arguments.keys() - ARGUMENTS:  # the package ignores those it does not know
        raise unknown("argument", argument, ARGUMENTS)
    strategy = arguments.get("inadmissible_action_strategy", "mean")
    if strategy not in (("mean",) if name.endswith("-v1") else ("mean", "terminate")):
        raise UserError('inadmissible_action_strategy must be "mean" or, from v2, "terminate"')
    try:
        # It imports the retired gym package, which prints a notice about itself.
        with contextlib.redirect_stderr(io.StringIO()):
            import icu_sepsis  # noqa: F401
        import gymnasium
    except ImportError:
        raise missing_extra("icu-sepsis") from None
    inner: Any = gymnasium.make(name, **arguments).unwrapped
    transitions, rewards = inner.dynamics["tx_mat"], inner.dynamics["r_mat"]
    admissible = np.ones(transitions.shape[:2], bool)
    for state, listed in enumerate(inner.dynamics["admissible_actions"][:DEATH]):
        admissible[state] = np.isin(np.arange(DOSES**2), listed)
    if strategy == "terminate":
        transitions[~admissible] = np.arange(len(transitions)) == DEATH
    if tolerant_from_sofa is not None:
        least = settings.checked(tolerant_from_sofa, float, "tolerant_from_sofa")
        lower = np.maximum(np.arange(DOSES) - 1, 0)
        weaker = (DOSES * lower[:, None] + lower).ravel()
        tolerant = np.flatnonzero(inner.sofa_scores[:DEATH] >= least)
        transitions[tolerant] = transitions[tolerant][:, weaker]

    width = (transitions > 0).sum(-1).max()
    successor = np.argsort(transitions <= 0, axis=-1, kind="stable")[..., :width].astype(np.int32)
    return EdgeTable(
        successor,
        np.take_along_axis(transitions, successor, -1),
        np.take_along_axis(rewards, successor, -1),
        successor >= DEATH,
        inner.dynamics["d_0"],
        inner.state_cluster_centers,
        admissible if masked else None,
    )
