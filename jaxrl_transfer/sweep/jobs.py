"""The units of work that a thread or a cluster's worker runs on one device."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_transfer.loop.growth import grown, grown_capacity, start_with_room
from jaxrl_transfer.sweep.program import program_for
from jaxrl_transfer.sweep.tracing import CHECKPOINTS_A_CALL, Facts, Variant

Arrays = dict[str, Any]

MOST_COUNT = 2**31 - 1


@dataclasses.dataclass
class Outcome:
    """Attributes:
    state: Still on the device.
    capacity: What the next job needs, which may be more than `state` has.
    scores: [lanes, checkpoints passed] for each score.
    seconds: The time that the episodes took, without compiling.
    """

    state: Arrays
    capacity: int
    episode: int
    scores: Arrays
    changed: Any
    played: int
    seconds: float


def collect(device: Any, leaves: list[Any], variant: Variant) -> Arrays:
    """Each lane's source rows, on the host."""
    return jax.device_get(program_for(variant).executable("collect", device)(leaves))


def start(
    device: Any, leaves: list[Any], variant: Variant, rows: Arrays, facts: Facts
) -> tuple[Arrays, int]:
    """The first state, and its capacity."""

    def run(capacity: int, only_room: bool = False) -> Any:
        program = program_for(dataclasses.replace(variant, capacity=capacity))
        return program.executable("start", device, only_room)(leaves, rows)

    capacity = variant.capacity
    if facts.margin and np.prod(facts.sources["shape"]) + facts.margin > capacity:
        capacity = grown_capacity(capacity, int(np.max(run(capacity, True))), facts.likely_slots)
    return start_with_room(run, capacity)


def compile_loop(device: Any, leaves: list[Any], variant: Variant) -> None:
    program_for(variant).executable("advance", device)


def advance(
    device: Any,
    leaves: list[Any],
    variant: Variant,
    state: Arrays,
    span: tuple[int, int],
    checkpoints: Sequence[int],
    facts: Facts,
) -> Outcome:
    """Episodes from the first of `span` towards the second, scored at the next `checkpoints`."""
    program = program_for(variant)
    shapes = program.state_shapes
    if any(state[name].shape != like.shape for name, like in shapes.items()):
        state = grown({name: state[name] for name in shapes}, shapes)
    stops = np.full(CHECKPOINTS_A_CALL, MOST_COUNT, np.int32)
    ahead = checkpoints[:CHECKPOINTS_A_CALL]
    stops[: len(ahead)] = ahead
    counters = np.array([span[0], min(span[1], ahead[-1])], np.int32), stops
    run, began = program.executable("advance", device), time.perf_counter()
    state, news = run(leaves, state, *counters)
    episode = int(np.asarray(news["episode"])[0])
    seconds, passed = time.perf_counter() - began, (stops <= episode).sum()
    return Outcome(
        state,
        grown_capacity(variant.capacity, int(np.asarray(news["needed"]).max()), facts.likely_slots),
        episode,
        {name: np.asarray(column)[:, :passed] for name, column in news["scores"].items()},
        news.get("changed"),
        int(np.asarray(news["played"]).max()),
        seconds,
    )
