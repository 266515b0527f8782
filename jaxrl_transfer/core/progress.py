"""Word of how far long work has got."""

import sys
import time
from collections.abc import Callable

QUIET_SECONDS = 3.0

Tell = Callable[[str], None]


def progress() -> Tell:
    """What prints news to standard error, if nothing has been said for a while."""
    began = last = time.monotonic()

    def tell(news: str) -> None:
        nonlocal last
        if (now := time.monotonic()) - last > QUIET_SECONDS:
            print(f"{news} ({now - began:.0f} s)", file=sys.stderr, flush=True)
            last = now

    return tell
