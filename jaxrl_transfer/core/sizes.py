"""Sizes past which a task is refused, before an index overflows or memory runs out."""

import math

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError

MOST_STEPS = 10_000
MOST_PAIRS = 50_000_000
MOST_ENTRIES = 1_000_000_000
"""Of a table over steps, states and actions, or of one episode's observations."""
MOST_WIDTH = 250_000
"""Numbers in a vector state, and actions to choose from in one."""


def check_product(most: int, **sizes: int) -> None:
    """Refuse sizes whose product is above `most`, naming each."""
    if (product := math.prod(sizes.values())) > most:
        factors = " x ".join(f"{name} ({size:,})" for name, size in sizes.items())
        total = f" = {product:,}" if len(sizes) > 1 else ""
        raise UserError(f"Too large: {factors}{total}. The limit is {most:,}.")


def check_spec(spec: Spec) -> None:
    horizon, actions = spec.horizon, spec.num_actions
    if spec.num_states:
        check_product(MOST_PAIRS, states=spec.num_states, actions=actions)
        check_product(MOST_ENTRIES, horizon=horizon, states=spec.num_states, actions=actions)
    else:
        check_product(MOST_WIDTH, obs_shape=math.prod(spec.obs_shape))
        check_product(MOST_WIDTH, actions=actions)
        check_product(MOST_ENTRIES, horizon=horizon, obs_shape=math.prod(spec.obs_shape))
