"""Which of many uneven source logs to treat as one, so that memory follows their total rows."""

import numpy as np

FREE_SOURCES, FREE_ROOM = 8, 1_000_000
"""Sources may take this many times the room of their rows, and so many entries more."""


def source_groups(sizes: np.ndarray, room: int, further_rows: int = 0) -> list[np.ndarray]:
    """The logs that make up each source, given each one's rows and the `room` that a source takes.

    Every source has room for the longest log, so one long log would multiply many short ones. Where
    that happens, the longest logs stay apart and the rest are joined.
    """
    allowed = FREE_SOURCES * (sizes.sum() + further_rows) + FREE_ROOM
    most = max(allowed // max(room, 1), FREE_SOURCES)
    if len(sizes) <= most:
        return list(np.arange(len(sizes))[:, None])
    order = np.argsort(-sizes, kind="stable")
    return [*order[: most // 2, None], *np.array_split(np.sort(order[most // 2 :]), most // 2)]
