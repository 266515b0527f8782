"""A small copy of Matplotlib's font. Each PDF parses all of a font that it embeds, which for the
full one is more work than drawing the figure."""

import atexit
import functools
import os
import tempfile
import threading
from pathlib import Path

from fontTools import subset
from matplotlib import font_manager

_FULL, _SMALL = "DejaVu Sans", "jaxrl-transfer ASCII"
_LOCK = threading.Lock()


def families() -> list[str]:
    """For `font.family`: the small font, then the full one for any other character."""
    with _LOCK:
        _register()
    return [_SMALL, _FULL]


@functools.cache
def _register() -> None:
    options = subset.Options(layout_features=[], legacy_kern=True, notdef_outline=True)
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(unicodes=[*range(32, 127), *map(ord, "\N{MINUS SIGN}…")])
    handle, path = tempfile.mkstemp(".ttf")
    os.close(handle)
    atexit.register(Path(path).unlink, missing_ok=True)
    with subset.load_font(str(font_manager.findfont(_FULL)), options) as font:
        subsetter.subset(font)
        font.save(path)
    entry = font_manager.FontEntry(fname=path, name=_SMALL, size="scalable")
    font_manager.fontManager.ttflist.append(entry)
