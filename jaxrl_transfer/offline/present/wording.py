"""What each command found, as the sentences and tables that its output and its page both show."""

from typing import NamedTuple

import pandas as pd

from jaxrl_transfer.core.numbers import estimate, share
from jaxrl_transfer.offline.decide.fitting import Evaluation, Fit
from jaxrl_transfer.offline.decide.question import ANYWHERE
from jaxrl_transfer.offline.decide.worth import Worth

Interval = tuple[float, float]


class Section(NamedTuple):
    title: str
    explanation: str
    table: pd.DataFrame


class Findings(NamedTuple):
    """The first sentence is the answer, or else why it cannot be trusted."""

    title: str
    sentences: list[str]
    sections: list[Section]


def in_own_terms(found: Worth, value: float, interval: Interval) -> tuple[float, Interval]:
    """A value as it is, or as a cost if the log is one of costs."""
    return (
        (0 - value, (0 - interval[1], 0 - interval[0])) if found.is_of_costs else (value, interval)
    )


def table_in_own_terms(table: pd.DataFrame, is_of_costs: bool) -> pd.DataFrame:
    if not is_of_costs:
        return table
    table = table.drop(columns="cost", errors="ignore")
    names = {"value": "cost", "source_reward": "source_cost", "target_reward": "target_cost"}
    paid = table["quantity"] == "reward" if "quantity" in table else pd.Series(True, table.index)
    before = table.copy()
    for new, old in ({x: x for x in [*names, "shift"]} | {"low": "high", "high": "low"}).items():
        if new in table:
            table.loc[paid, new] = 0 - before.loc[paid, old]
    table = table.replace({"quantity": {"reward": "cost"}})
    return table.rename(columns=names | {"gain": "saving"})


def _by_parts(table: pd.DataFrame) -> pd.DataFrame:
    """Without the states' joined names, where their parts follow in columns of their own."""
    has_parts = "state" in table and table.columns[1] not in ("action", "step", "value")
    return table.drop(columns=["state"] * has_parts)


def of_shift(table: pd.DataFrame) -> Findings:
    shared, unit = table.attrs["shared"], "pairs" if "state" in table else "effects of an action"
    counts = (f"{(table['verdict'] == x).sum():,} {x}" for x in ("changed", "same", "unsure"))
    sentences = [*(shared or ["The logs show no change."])]
    sentences.append(f"Of {len(table):,} {unit}: {', '.join(counts)}.")
    changed = table[table["verdict"] == "changed"].drop(columns=["verdict", "p_changed"])
    changed = changed.sort_values("distance", ascending=False, kind="stable")
    shown = table_in_own_terms(
        changed.drop(columns="p_alone", errors="ignore"), table.attrs["is_of_costs"]
    )
    explanation = (
        "The distance says how far the outcomes moved. What is paid may alone have changed."
    )
    sections = [Section("Changed", explanation, shown)]
    if "p_alone" in table and 0 < (own := changed["p_alone"] > 0.95).sum() < len(own):
        sections.insert(0, Section("Changed beyond what is shared", explanation, shown[own]))
    return Findings("What changed", sentences, sections)


def of_fit(found: Fit, compared_with: str) -> Findings:
    gain = "saving" if found.is_of_costs else "gain"
    sentences = [*_warning(found), *_worth(found, compared_with, "new policy")]
    if found.untried:
        sentences.append(
            f"The target never takes {', '.join(map(repr, found.untried))}, so the policy does not "
            "either. Try it to learn whether it is still worth what the sources say."
        )
    if len(found.dead_ends):
        sentences.append(
            f"States that the logs enter but never leave: {len(found.dead_ends):,}, most often "
            f"{str(found.dead_ends.index[0])!r}. Their actions and values are guesses. If the task "
            "ends there, say so in a column 'terminated'."
        )
    keeps = (
        f", which keeps about {share(max(found.rule_keeps or 0, 0))} of its {gain}"
        * found.shows_gain
    )
    sections = [
        Section(
            f"The policy in short{keeps}",
            "With the share of the target's rows that each line covers.",
            found.rule,
        ),
        Section("What changed", "", pd.DataFrame({"since the source": found.changed})),
        Section(
            "What to do differently",
            f"The action that is often taken now, the new one, the policy's visits there, and that "
            f"change's part of the {gain}. It is 0 in states that the policy avoids.",
            found.changes,
        ),
        Section(
            "More target data would help most at",
            "What the policy may be missing there.",
            _by_parts(found.more_data),
        ),
    ]
    if found.value is None:
        sections.append(Section("From each state", "With a 95% interval.", found.values))
    return Findings(
        "What to do now",
        sentences,
        [x._replace(table=table_in_own_terms(x.table, found.is_of_costs)) for x in sections],
    )


def of_evaluation(found: Evaluation, compared_with: str) -> Findings:
    gain, value, *rest = _worth(found, compared_with, "policy")
    if found.unlisted > 0.0005:
        rest.append(
            f"{share(found.unlisted)} of its steps are in states for which it gives no action. "
            "Current practice is taken to go on there."
        )
    explanation = "How often the policy takes each action, and what the logs have of it."
    sections = [Section("What it rests on", explanation, found.support)]
    return Findings("What the policy is worth", [*_warning(found), value, gain, *rest], sections)


def _warning(found: Worth) -> list[str]:
    return [found.warning] if found.warning else []


def _worth(found: Worth, compared_with: str, policy: str) -> list[str]:
    (low, high), gain = found.gain_interval, "saving" if found.is_of_costs else "gain"
    size = estimate(found.gain, low, high)
    if low == high == 0:
        lead = f"There is no {gain} over {compared_with}: the {policy} does the same."
    elif low > 0:
        lead = f"{gain.capitalize()} over {compared_with}: {size}."
    elif high < 0:
        lead = (
            f"The {policy} is worse than {compared_with}, by {estimate(-found.gain, -high, -low)}."
        )
    else:
        lead = f"The data cannot show a {gain} over {compared_with}: it is estimated at {size}."
    if found.value is None or found.interval is None:
        value = (
            "The logs have no episodes and --start is not given, so results are by state only, and "
            f"the {gain} is averaged over {ANYWHERE}."
        )
    else:
        both = (found.value, found.interval), (found.baseline, found.baseline_interval)
        own, other = (estimate(x, *ends) for x, ends in (in_own_terms(found, *x) for x in both))
        value = (
            f"Estimated {'cost' if found.is_of_costs else 'value'}: {own}, from {found.start}. "
            f"That of {compared_with}: {other}."
        )
    support = (
        f"Of the {policy}'s steps, {share(found.no_data)} rest on no data, and "
        f"{share(found.source_only)} on the sources' alone."
    )
    return [lead, value, support]
