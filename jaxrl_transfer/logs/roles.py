"""Which of a file's columns plays which role in a log."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

from jaxrl_transfer.core.errors import UserError, unknown

Columns: TypeAlias = Mapping[str, Any]
"""For each role that the user names: a header, several, or none to say that no column has it.

The keys of `CONVENTIONS` name no column, and take one of their values.
"""

ROLES = {
    "state": "states observation observations obs",
    "action": "actions",
    "reward": "rewards",
    "cost": "costs",
    "arrival_reward": "",
    "next_state": "next_states next_observation next_observations next_obs",
    "episode": "episode_id trajectory trajectory_id",
    "step": "timestep",
    "date": "timestamp datetime",
    "terminated": "terminal terminals termination terminations is_terminal is_terminated",
    "not_terminated": "not_terminal non_terminal not_terminals",
    "truncated": "timeout timeouts truncation truncations is_truncated",
    "done": "dones is_done is_last ended finished game_over",
    "not_done": "not_dones",
    "weight": "weights count counts frequency freq sample_weight",
    "probability": "probabilities prob probs transition_probability",
    "propensity": "propensities propensity_score pscore action_prob action_probability",
}
"""Each role, with the other headers that are read as it when no column has its own name."""
CONVENTIONS = {
    "last_row": ("step", "final-state", "reset"),
    "ending": ("terminated", "truncated", "early"),
}
IN_PARTS = ("state", "next_state", "action", "episode")
"""The roles that several columns may share."""
POLICY_ROLES = ("state", "action", "step", "probability")
FEWEST_COLUMNS, MOST_TITLE_ROWS = 3, 100
_MARKS = "terminated", "not_terminated", "truncated", "done", "not_done"
_LIKELY = {
    "state": "state status stock level position stage segment obs",
    "action": "action order decision treatment choice offer arm dose move",
    "reward": "reward profit revenue margin gain payoff score return",
    "cost": "cost loss expense penalty",
    "next_state": "next after following prime",
    "terminated": "terminal terminated done dead died death churn churned gameover end ends over",
    "date": "date datum fecha time timestamp ts created hour day week month quarter year period",
}
"""Words that suggest a role. They are never acted on, only offered."""


@dataclasses.dataclass(frozen=True)
class Expected:
    """What a file should hold, a log or a table of a policy, and what its user said of it.

    Attributes:
        steps: How many an episode will have, if that is known.
    """

    chosen: Mapping[str, tuple[str, ...]]
    last_row: str | None = None
    ending: str | None = None
    steps: int | None = None
    is_policy: bool = False

    @classmethod
    def of(cls, columns: Columns | None, steps: int | None = None, is_policy: bool = False) -> Self:
        if not isinstance(columns, Mapping | None):
            raise UserError(f"columns must give a header for each role, not {columns!r}.")
        chosen, stated = {}, {}
        for role, given in (columns or {}).items():
            if role not in ROLES and role not in CONVENTIONS:
                raise unknown("role of a column:", role, [*ROLES, *CONVENTIONS])
            listed = given if isinstance(given, list | tuple) else [given]
            names = tuple(str(name) for name in listed if name not in (None, ""))
            if len(names) > 1 and role not in IN_PARTS:
                raise UserError(f"The {role} is one column, not {', '.join(names)}.")
            if role in ROLES:
                chosen[role] = names
            elif names and (value := names[0].strip().lower().replace("_", "-")):
                if value not in CONVENTIONS[role]:
                    raise unknown(f"value of {role}:", value, CONVENTIONS[role])
                stated[role] = value
        return cls(chosen, stated.get("last_row"), stated.get("ending"), steps, is_policy)


def letters(header: object) -> str:
    """A header without its case, spacing and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", str(header)).casefold())


_OWN = {letters(role): role for role in ROLES}
_OTHER = {letters(name): role for role, names in ROLES.items() for name in names.split()}


def is_usual(header: str) -> bool:
    """Whether it is a role's name, such as obs or state_2, and not one of the user's own."""
    word = letters(header)
    return word in _OWN or word in _OTHER or bool(_numbered(word))


def header_score(cells: Iterable[object], expected: Expected) -> tuple[int, int]:
    """How like a header a row is: by the roles that it names, then by its cells of text."""
    named = {letters(name) for names in expected.chosen.values() for name in names}
    words = {word for word in map(letters, cells) if word and not word.isdigit()}
    known = sum(x in named or is_usual(x) for x in words)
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
    if "state" in found and chosen.get("next_state") != ():
        by_name = _next_of(words, found["state"])
        if by_name and set(found.get("next_state", by_name)) == set(by_name):
            found["next_state"] = by_name
    if "date" not in chosen and "next_state" in found and "episode" not in found:
        found.pop("date", None)  # there is nothing to put in order
    _check_complete(origin, headers, found, expected)
    return found


def _superseded(role: str, present: set[str]) -> bool:
    """Whether a column with this role's name would add nothing to those found already."""
    better = {"cost": "reward", "reward": "cost", "date": "step", "step": "date"}
    better |= {"probability": "weight", "weight": "probability", "not_done": "done"}
    better |= {"not_terminated": "terminated"}
    if role in ("reward", "cost") and "arrival_reward" in present:
        return True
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


def _next_of(words: list[str], state: list[int]) -> list[int]:
    """The columns that are named as the state's are, with "next" before or after."""
    for pattern in ("next{}", "{}next"):
        wanted = [pattern.format(words[place]) for place in state]
        if set(wanted) <= set(words):
            return [words.index(word) for word in wanted]
    return []


def is_single_decisions(roles: Iterable[str], unread: Iterable[str], expected: Expected) -> bool:
    """Whether each row stands alone: nothing says which follows which, or that cannot matter."""
    roles = set(roles)
    if roles & {"next_state", "episode", "step", *_MARKS}:
        return False
    if expected.steps == 1:
        return True
    in_order = "episode" in expected.chosen or ("date" in roles and not _may_be_ids(unread))
    return not in_order and (expected.steps is None or expected.ending == "terminated")


def _check_complete(
    origin: str, headers: Sequence[str], found: dict[str, list[int]], expected: Expected
) -> None:
    used, chosen = {place for places in found.values() for place in places}, expected.chosen
    unread = [x for place, x in enumerate(headers) if place not in used and letters(x)]
    missing = [role for role in ("state", "action") if role not in found]
    if len(paid := {"reward", "cost", "arrival_reward"} & set(found)) > 1:
        raise UserError(f"Give only one of the roles {' and '.join(sorted(paid))}.")
    if "arrival_reward" in found and "next_state" in found:
        raise UserError("With next states, each row holds a step's own reward: name it `reward`.")
    missing += [] if paid else ["reward"]
    alone, following = is_single_decisions(found, unread, expected), _likely("next_state", unread)
    if "next_state" not in found:
        ordered = alone or {"episode", "step", "date", *_MARKS} & set(found) or "episode" in chosen
        if not ordered or (following and "next_state" not in chosen and expected.steps != 1):
            missing.append("next_state")
    if missing:
        raise UserError(
            f"{origin} has no column {', '.join(map(repr, missing))}. {_listed(headers)} "
            f"{_advice(missing, unread)}"
        )
    if alone:
        return
    stated = expected.ending or {"terminated", "not_terminated", "done", "not_done"} & {
        *found,
        *chosen,
    }
    if not stated and (mark := _likely("terminated", unread)) and not _likely("date", [mark]):
        raise UserError(
            f"{origin} has no column 'terminated', and {mark!r} may say where the task ended. Pass "
            f"{_flag('terminated', mark)} if it is true there, {_flag('not_terminated', mark)} if "
            "it is false there, or --column terminated= if it means something else."
        )
    if "next_state" in found:
        return
    # Exports often list the newest first, and a log read backwards has its causes reversed.
    if not {"step", "date"} & {*found, *chosen} and (clock := _likely("date", unread)):
        raise UserError(
            f"{origin} has no column 'next_state', and {clock!r} may say which row follows which. "
            f'Pass --column "date={clock}", or --column date= if the rows are oldest first.'
        )
    if "episode" not in chosen and not {"episode", "step"} & set(found) and _may_be_ids(unread):
        raise UserError(
            f"{origin} has no column 'next_state', and no 'episode' within which to take it "
            f"from the next row. {_listed(headers)} Pass --column episode=NAME if one tells "
            "episodes apart, or --column episode= if the rows follow one another. For single "
            "decisions, use horizon 1."
        )


def _may_be_ids(unread: Iterable[str]) -> bool:
    """Any column that is not read may be the one that tells episodes apart. D4RL's are not."""
    return any(letters(x) and not x.startswith(("infos", "metadata")) for x in unread)


def _flag(role: str, header: str) -> str:
    return f'--column "{role}={header}"' if " " in header else f"--column {role}={header}"


def _advice(missing: list[str], unread: list[str]) -> str:
    following = _likely("next_state", unread)
    present, flags = [header for header in unread if header != following], []
    for role in missing:
        guess = following if role == "next_state" else _likely(role, present)
        if role == "reward" and not guess and (guess := _likely("cost", present)):
            role = "cost"
        flags.append(_flag(role, guess or "NAME"))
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
