"""Settings that hold an object of the user's own, such as a network."""

from typing import Any

from jaxrl_transfer.core.errors import UserError


def check_own(name: str, value: Any, is_right: bool, wanted: str) -> None:
    """Refuse anything but None or the real thing. A file holds only a description of it."""
    if value is not None and not is_right:
        raise UserError(f"{name} must be {wanted}, given from Python. No file holds code.")
