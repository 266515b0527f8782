"""Which of a file's columns plays which role in a log."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from jaxrl_transfer.core.errors import UserError, unknown

Columns: TypeAlias = Mapping[str, Any]
"""For each role that the user names: a header, several, or none to say that no column has it."""

ROLES = {
    "state": "states observation observations obs",
    "action": "actions",
    "reward": "rewards",
    "cost": "costs",
    "next_state": "next_states next_observation next_observations next_obs",
    "episode": "episode_id trajectory trajectory_id",
    "step": "timestep",
    "date": "timestamp datetime",
    "terminated": "terminal terminals termination terminations is_terminal is_terminated",
    "truncated": "timeout timeouts truncation truncations is_truncated",
    "done": "dones is_done is_last ended finished game_over",
    "not_done": "not_dones",
    "weight": "weights count counts frequency freq sample_weight",
    "probability": "probabilities prob probs transition_probability",
}
"""Each role, with the other headers that are read as it when no column has its own name."""
IN_PARTS = ("state", "next_state", "action", "episode")
"""The roles that several columns may share."""
POLICY_ROLES = ("state", "action", "step", "probability")
FEWEST_COLUMNS, MOST_TITLE_ROWS = 3, 100
_LIKELY = {
    "state": "state status stock level position stage segment obs",
    "action": "action order decision treatment choice offer arm dose move",
    "reward": "reward profit revenue margin gain payoff score return",
    "cost": "cost loss expense penalty",
    "next_state": "next after following prime",
    "date": "date datum fecha time timestamp ts created hour day week month quarter year period",
}
"""Words that suggest a role. They are never acted on, only offered."""


class Expected(NamedTuple):
    """What a file should hold: a log, or a table of a policy, with the headers that were chosen."""

    chosen: Mapping[str, tuple[str, ...]]
    is_policy: bool = False


def letters(header: object) -> str:
    """A header without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(header)).casefold())


_OWN = {letters(role): role for role in ROLES}
_OTHER = {letters(name): role for role, names in ROLES.items() for name in names.split()}


def checked_columns(columns: Columns | None) -> dict[str, tuple[str, ...]]:
    if not isinstance(columns, Mapping | None):
        raise UserError(f"columns must give a header for each role, not {columns!r}.")
    chosen = {}
    for role, given in (columns or {}).items():
        if role not in ROLES:
            raise unknown("role of a column:", role, ROLES)
        names = given if isinstance(given, list | tuple) else [given]
        chosen[role] = tuple(str(name) for name in names if name not in (None, ""))
        if len(chosen[role]) > 1 and role not in IN_PARTS:
            raise UserError(f"The {role} is one column, not {', '.join(chosen[role])}.")
    return chosen


def header_score(cells: Iterable[object], expected: Expected) -> tuple[int, int]:
    """How like a header a row is: by the roles that it names, then by its cells of text."""
    named = {letters(name) for names in expected.chosen.values() for name in names}
    words = {word for word in map(letters, cells) if word and not word.isdigit()}
    known = sum(x in named or x in _OWN or x in _OTHER or bool(_numbered(x)) for x in words)
    return known if known > 1 else 0, len(words) if len(words) >= FEWEST_COLUMNS else 0


def find_columns(origin: str, headers: Sequence[str], expected: Expected) -> dict[str, list[int]]:
    """The positions of each role's columns. Refuses a missing, repeated or doubtful one."""
    words = [letters(header) for header in headers]
    found, absent, chosen = {}, {}, expected.chosen
    if expected.is_policy:
        chosen = {role: chosen[role] for role in ("state", "action", "step") if role in chosen}
    for role, names in chosen.items():
        places = [_place(origin, headers, words, name) for name in names]
        if None in places:
            absent[role] = names[places.index(None)]
        elif places:
            found[role] = [place for place in places if place is not None]
    taken = {place for places in found.values() for place in places}
    free = ["" if place in taken else word for place, word in enumerate(words)]
    for role in POLICY_ROLES if expected.is_policy else ROLES:
        if role in found or chosen.get(role) == () or _superseded(role, {*found, *chosen}):
            continue
        # A step or an episode may be a part of the state, and still be what it is.
        if named := _by_name(origin, role, headers, words if role in ("step", "episode") else free):
            found[role] = named
    if expected.is_policy:
        if missing := [role for role in POLICY_ROLES[:2] if role not in found]:
            raise UserError(f"{origin} has no column {missing[0]!r}. {_listed(headers)}")
        return found
    for role, name in absent.items():
        if role not in found:  # else this is a log with the usual headers, read beside others
            raise UserError(f"{origin} has no column {name!r} for its {role}. {_listed(headers)}")
    if "state" in found and "next_state" not in found and "next_state" not in chosen:
        found |= _next_of(words, found["state"])
    if "date" not in chosen and "next_state" in found and "episode" not in found:
        found.pop("date", None)  # there is nothing to put in order
    _check_complete(origin, headers, found, chosen)
    return found


def _superseded(role: str, present: set[str]) -> bool:
    """Whether a column with this role's name would add nothing to those found already."""
    better = {"cost": "reward", "reward": "cost", "date": "step", "step": "date"}
    better |= {"probability": "weight", "weight": "probability", "not_done": "done"}
    settled = role in ("done", "not_done") and {"terminated", "truncated"} <= present
    return settled or better.get(role) in present


def _place(origin: str, headers: Sequence[str], words: list[str], name: str) -> int | None:
    places = [place for place, header in enumerate(headers) if header.strip() == name.strip()]
    places = places or [place for place, word in enumerate(words) if word and word == letters(name)]
    return _only(origin, name, headers, places)[0] if places else None


def _by_name(origin: str, role: str, headers: Sequence[str], words: list[str]) -> list[int]:
    if own := [place for place, word in enumerate(words) if _OWN.get(word) == role]:
        return _only(origin, role, headers, own)
    parts: dict[int, list[int]] = {}
    for place, word in enumerate(words):
        if (part := _numbered(word)) and part[0] == role:
            parts.setdefault(part[1], []).append(place)
    if parts:
        indices = range(min(min(parts), 1), max(parts) + 1)
        for index in indices:
            if index not in parts:
                raise UserError(f"{origin} has no column '{role}_{index}'. {_listed(headers)}")
        return [_only(origin, f"{role}_{i}", headers, parts[i])[0] for i in indices]
    other = [place for place, word in enumerate(words) if _OTHER.get(word) == role]
    return _only(origin, role, headers, other)


def _numbered(word: str) -> tuple[str, int] | None:
    """The role and index of a header such as state_2."""
    if (match := re.fullmatch(r"([a-z]+)([0-9]{1,6})", word)) is None:
        return None
    role = _OWN.get(match[1]) or _OTHER.get(match[1])
    return (role, int(match[2])) if role in ("state", "next_state", "action") else None


def _only(origin: str, name: str, headers: Sequence[str], places: list[int]) -> list[int]:
    if len(places) > 1:
        first, second = (f"as {headers[x]!r} in position {x + 1}" for x in places[:2])
        raise UserError(
            f"{origin} has the column {name!r} twice: {first}, and {second}. "
            "Rename one, or choose with --column."
        )
    return places


def _next_of(words: list[str], state: list[int]) -> dict[str, list[int]]:
    """The columns that are named as the state's are, with "next" before or after."""
    for pattern in ("next{}", "{}next"):
        wanted = [pattern.format(words[place]) for place in state]
        if set(wanted) <= set(words):
            return {"next_state": [words.index(word) for word in wanted]}
    return {}


def _check_complete(
    origin: str, headers: Sequence[str], found: dict[str, list[int]], chosen: Columns
) -> None:
    used = {place for places in found.values() for place in places}
    unread = [x for place, x in enumerate(headers) if place not in used and letters(x)]
    missing = [role for role in ("state", "action", "reward") if role not in found]
    if "cost" in found and "reward" in missing:
        missing.remove("reward")
    elif "cost" in found:
        raise UserError("Give either a reward or a cost, which is read as a negative reward.")
    if "next_state" not in found:
        ordered = {"episode", "step", "date", "terminated", "truncated", "done", "not_done"}
        doubtful = "next_state" not in chosen and _likely("next_state", unread)
        if doubtful or not (ordered & set(found) or "episode" in chosen):
            missing.append("next_state")
    if missing:
        raise UserError(
            f"{origin} has no column {', '.join(map(repr, missing))}. {_listed(headers)} "
            f"{_advice(missing, unread)}"
        )
    # Exports often list the newest first, and a log read backwards has its causes reversed.
    unordered = not {"next_state", "step", "date"} & set(found) and "date" not in chosen
    if unordered and (clock := _likely("date", unread)):
        raise UserError(
            f"{origin} has no column 'next_state', and {clock!r} may say which row follows which. "
            f'Pass --column "date={clock}", or --column date= if the rows are oldest first.'
        )
    # Any unread column may be the one that tells episodes apart. D4RL's extras are not.
    others = [x for x in unread if not x.startswith(("infos", "metadata"))]
    if others and "episode" not in chosen and not {"next_state", "episode", "step"} & set(found):
        raise UserError(
            f"{origin} has no column 'next_state', and no 'episode' within which to take it "
            f"from the next row. {_listed(headers)} Pass --column episode=NAME, such as "
            f"{others[0]!r}, or --column episode= if the rows follow one another."
        )


def _advice(missing: list[str], unread: list[str]) -> str:
    following = _likely("next_state", unread)
    present = [header for header in unread if header != following]
    flags = []
    for role in missing:
        guess = following if role == "next_state" else _likely(role, present)
        if role == "reward" and not guess and (guess := _likely("cost", present)):
            role = "cost"
        name = guess or "NAME"
        flags.append(f'--column "{role}={name}"' if " " in name else f"--column {role}={name}")
    advice = f"Say which is which, as in {' '.join(flags)} (or `columns`)."
    if "next_state" in missing:
        advice += (
            " To take the next state from the next row, pass --column episode=NAME with "
            f"--column step=NAME or date=NAME{', and --column next_state=' if following else ''}."
        )
    return advice


def _likely(role: str, headers: list[str]) -> str | None:
    def suggests(header: str) -> bool:
        words = set(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", header))
        return bool({word.lower() for word in words} & set(_LIKELY[role].split()))

    return next(filter(suggests, headers), None)


def _listed(headers: Sequence[str]) -> str:
    named = [repr(header[:40]) for header in headers if header.strip()]
    return f"Its columns are: {', '.join(named[:40])}{', ...' if len(named) > 40 else ''}."
