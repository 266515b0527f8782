"""How every figure looks, and its files."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, RED, GREEN, PINK = "#0072B2", "#D55E00", "#009E73", "#CC79A7"
ORANGE, SKY, YELLOW, GREY, PALE = "#E69F00", "#56B4E9", "#F0E442", "#888888", "#E5E5E5"
PALETTE = BLUE, RED, GREEN, PINK, ORANGE, SKY, "#000000", GREY
"""For lines, in the order of their use."""
_SETTINGS: Any = {
    "text.parse_math": False,  # a label with dollar signs stays text
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.titley": 1.0,  # placing a title by itself measures every tick label again
    "axes.titlepad": 3,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "figure.dpi": 220,
    # Both come with Matplotlib. Each PDF parses all of its font, and the first is thrice as quick.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "font.size": 9,
    **dict.fromkeys(("axes.titlesize", "figure.labelsize", "legend.fontsize"), "medium"),
    **dict.fromkeys(("xtick.labelsize", "ytick.labelsize"), "medium"),
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 2),
    **dict.fromkeys(("xtick.major.pad", "ytick.major.pad"), 2),
    **{"legend.frameon": False, "legend.handlelength": 1.8, "legend.handletextpad": 0.4},
    **{"legend.columnspacing": 0.9, "legend.labelspacing": 0.2},
    "pdf.fonttype": 42,  # TrueType, which publishers ask for
    "savefig.bbox": None,
    "savefig.dpi": "figure",
}


@contextlib.contextmanager
def applied() -> Iterator[None]:
    """Make and draw on figures inside this. The user's own settings are left as they were."""
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a table has the name in full
        yield


def png_bytes(figure: Figure) -> bytes:
    return _saved(figure, format="png", pil_kwargs={"compress_level": 2})


def pdf_bytes(figure: Figure) -> bytes:
    """With no date in it, so that the same figure is the same file."""
    return _saved(figure, format="pdf", metadata={"CreationDate": None})


def _saved(figure: Figure, **options: Any) -> bytes:
    with applied(), io.BytesIO() as file:
        # Laid out once for all its files. `savefig` would do so for each, and draw each twice.
        if engine := figure.get_layout_engine():
            FigureCanvasAgg(figure)
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(file, **options)
        return file.getvalue()
