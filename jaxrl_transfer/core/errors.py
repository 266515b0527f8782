"""The one exception that means "fix your input", and helpers that word it."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a setting, file or argument. The command line prints it with no traceback."""


def unknown(kind: str, name: object, known: Iterable[str]) -> UserError:
    """The error for a name that does not exist, with the nearest one that does."""
    known = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(known) or 'none'}.")


def missing_extra(extra: str) -> UserError:
    """The error for an optional package that is not installed."""
    return UserError(
        f'This needs the {extra} extra. In the project\'s folder, run: pip install ".[{extra}]"'
    )
