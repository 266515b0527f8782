"""Long work that is written once, and runs as one program or as stages that Python drives.

Python must drive where a simulator is not JAX's. Each stage then compiles once however often it is
used, and progress can be told between them.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax

from jaxrl_transfer.core.progress import Tell
from jaxrl_transfer.core.runtime import jitted

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_tell: contextvars.ContextVar[Tell | None] = contextvars.ContextVar("tell", default=None)


@contextlib.contextmanager
def driven(listener: Tell | None) -> Iterator[None]:
    """Within this, Python runs the loops and branches below, and `listener` hears of each turn."""
    token = _tell.set(listener)
    try:
        yield
    finally:
        _tell.reset(token)


def is_driven() -> bool:
    return _tell.get() is not None


def tell(news: str) -> None:
    if listener := _tell.get():
        listener(news)


def stage(*static: str) -> Callable[[F], F]:
    """A function that is one compiled program when Python drives, with these static arguments."""

    def decorate(function: F) -> F:
        nested = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def whole(*arguments: Any) -> Any:
            with driven(None):
                return function(*arguments)

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return (jitted(whole, *static) if is_driven() else nested)(*arguments)

        return cast(F, call)

    return decorate


def repeat(label: str, count: Any, turn: Callable[[Any, T], T], carry: T) -> T:
    """`lax.fori_loop` from 0."""
    if not is_driven():
        return jax.lax.fori_loop(0, count, turn, carry)
    for number in range(count := int(count)):
        tell(f"{label}: {number + 1} of {count}")
        carry = jax.block_until_ready(turn(number, carry))
    return carry


def branch(flag: Any, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`."""
    if is_driven() or isinstance(flag, bool):
        return if_true() if flag else if_false()
    return jax.lax.cond(flag, if_true, if_false)
