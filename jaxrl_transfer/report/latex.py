"""Tables as LaTeX that needs only booktabs, in ASCII, whatever characters a label holds."""

import re
import unicodedata

import pandas as pd

ROWS_PER_TABULAR = 40
"""A tabular cannot break across pages."""
LONGEST_TEXT = 200

_COMMANDS = r"""
    \ \textbackslash{}   ~ \textasciitilde{}   ^ \textasciicircum{}   | \textbar{}
    < \textless{}   > \textgreater{}   " \texttt{\char34}   ` {}`{}
    – {--}   — {---}   ‘ {`}   ’ {'}   “ {``}   ” {''}   ⁄ /
    − $-$   ± $\pm$   × $\times$   ≤ $\leq$   ≥ $\geq$   → $\rightarrow$   ∞ $\infty$   ° $^\circ$
    ß \ss{}   æ \ae{}   Æ \AE{}   ø \o{}   Ø \O{}   ł \l{}   Ł \L{}   λ $\lambda$   Λ $\Lambda$
""".split()  # noqa: RUF001, SIM905
_SYMBOLS = dict(zip(_COMMANDS[::2], _COMMANDS[1::2], strict=True))
_SYMBOLS |= {character: "\\" + character for character in "#$%&_{}"}
# After a row's end, TeX would read these as that command's options.
_SYMBOLS |= {character: "{" + character + "}" for character in "[]*"}
_GREEK_CAPITALS = "Gamma Delta Theta Xi Pi Sigma Upsilon Phi Psi Omega"
_GREEK = f"{_GREEK_CAPITALS.lower()} alpha beta epsilon zeta eta iota kappa mu nu rho tau chi"
_SYMBOLS |= {
    unicodedata.lookup(f"GREEK {case} LETTER {name.upper()}"): f"$\\{name}$"
    for case, names in (("SMALL", _GREEK), ("CAPITAL", _GREEK_CAPITALS))
    for name in names.split()
}
_MARKS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_MARKS, "`'^~=u.\"rHvc", strict=True))


def tabular(table: pd.DataFrame, labels: int, note: str) -> str:
    """A table of text whose first `labels` columns are names, and the rest numbers.

    `note` goes above it as a comment, for the caption.
    """
    columns = "l" * labels + "r" * (table.shape[1] - labels)
    top = [
        rf"\begin{{tabular}}{{{columns}}}",
        r"\toprule",
        _row([*map(escaped, table)]),
        r"\midrule",
    ]
    rows = [
        _row([*map(escaped, row[:labels]), *map(_numbers, row[labels:])])
        for row in table.itertuples(index=False, name=None)
    ]
    bottom = [r"\bottomrule", r"\end{tabular}"]
    parts = [
        "\n".join([*top, *rows[start : start + ROWS_PER_TABULAR], *bottom])
        for start in range(0, len(rows), ROWS_PER_TABULAR)
    ]
    comment = " ".join(note.split()).encode("ascii", "backslashreplace").decode()
    return f"% Needs \\usepackage{{booktabs}}.\n% {comment}\n" + "\n\n".join(parts) + "\n"


def escaped(text: str) -> str:
    """A character that LaTeX's own fonts lack becomes its code point, such as [U+4E2D]."""
    text = " ".join(unicodedata.normalize("NFKC", text).split())
    text = text if len(text) <= LONGEST_TEXT else text[:LONGEST_TEXT] + "..."
    return "".join(
        _character(character) + "{}" * (character == following and character in "-',")
        for character, following in zip(text, text[1:] + " ", strict=False)
    )


def _character(character: str) -> str:
    if character in _SYMBOLS:
        return _SYMBOLS[character]
    if character.isascii() and character.isprintable():
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def _numbers(text: str) -> str:
    if not text:
        return ""
    text = re.sub(r",(?=[0-9])", "{,}", text).replace(" [", r"\ \scriptstyle[")
    return "$" + text.replace("±", r"\pm").replace("∞", r"\infty") + "$"


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
