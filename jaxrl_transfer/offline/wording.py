"""What each command found, as the sentences and tables that its output and its page both show."""

from typing import NamedTuple

import pandas as pd

from jaxrl_transfer.offline.fitting import Evaluation, Fit
from jaxrl_transfer.offline.question import ANYWHERE, Worth
from jaxrl_transfer.report.numbers import estimate, share

_OF_STATES = (
    "The action that is often taken now, the new one, the policy's visits there, and that change's "
    "part of the gain. It is 0 in states that the policy avoids.",
    "Each pair's part of the value that the policy may still be missing.",
)
_OF_VECTORS = (
    "The share of the target's rows in which one action would replace another, and their mean.",
    "The policy's steps that lie farthest from any row of the target, in deviations.",
)


class Section(NamedTuple):
    title: str
    explanation: str
    table: pd.DataFrame


class Findings(NamedTuple):
    """The first sentence is the answer."""

    title: str
    sentences: list[str]
    sections: list[Section]


def of_shift(table: pd.DataFrame) -> Findings:
    shared = table.attrs["shared"]
    unit = "pairs" if "state" in table else "effects of an action"
    counts = (f"{(table['verdict'] == x).sum():,} {x}" for x in ("changed", "same", "unsure"))
    sentences = [*(shared or ["The logs show no shift that is shared."])]
    sentences.append(f"Of {len(table):,} {unit}: {', '.join(counts)}.")
    changed = table[table["verdict"] == "changed"].drop(columns="verdict")
    changed = changed.sort_values("distance", ascending=False, kind="stable")
    explanation = "The distance says how far the outcomes moved. The reward alone may have changed."
    sections = [Section("Changed", explanation, changed.drop(columns="p_alone", errors="ignore"))]
    if shared and "p_alone" in table and 0 < (own := changed["p_alone"] > 0.5).sum() < len(own):
        beyond = Section("Changed beyond what is shared", explanation, sections[0].table[own])
        sections.insert(0, beyond)
    return Findings("What changed", sentences, sections)


def of_fit(found: Fit, compared_with: str) -> Findings:
    sentences = _worth(found, compared_with, "new policy")
    if "state" in found.changes:
        states = found.changes["state"].nunique()
        sentences.append(f"The action changes in {states:,} state{'s' * (states != 1)}.")
    if len(found.dead_ends):
        sentences.append(
            f"States that the logs enter but never leave: {len(found.dead_ends):,}, most often "
            f"{str(found.dead_ends.index[0])!r}. Their actions and values are guesses. If the task "
            "ends there, say so in a column 'terminated'."
        )
    changes, more_data = _OF_STATES if "state" in found.changes else _OF_VECTORS
    sections = [
        Section("What to do differently", changes, found.changes),
        Section("More target data would help most at", more_data, found.more_data),
    ]
    if found.value is None:
        sections.append(Section("Values", "From each state, with a 95% interval.", found.values))
    return Findings("What to do now", sentences, sections)


def of_evaluation(found: Evaluation, compared_with: str) -> Findings:
    gain, *rest = _worth(found, compared_with, "policy")
    rest.insert(1, gain)
    if found.unlisted > 0.0005:
        rest.append(
            f"{share(found.unlisted)} of its steps are in states that its table lacks. "
            "Current practice is taken to go on there."
        )
    explanation = "How often the policy takes each action, and what the logs have of it."
    return Findings(
        "What the policy is worth", rest, [Section("What it rests on", explanation, found.support)]
    )


def _worth(found: Worth, compared_with: str, policy: str) -> list[str]:
    low, high = found.gain_interval
    gain = estimate(found.gain, *found.gain_interval)
    if low == high == 0:
        lead = f"There is no gain over {compared_with}: the {policy} does the same."
    elif low > 0:
        lead = f"Gain over {compared_with}: {gain}."
    elif high < 0:
        lead = f"The {policy} is worse than {compared_with}: its gain is {gain}."
    else:
        lead = f"The data cannot show a gain over {compared_with}: it is estimated at {gain}."
    if found.value is None or found.interval is None:
        value = (
            "The logs have no episodes and --start is not given, so values are by state only, and "
            f"the gain is averaged over {ANYWHERE}."
        )
    else:
        value = (
            f"Estimated value: {estimate(found.value, *found.interval)}, from {found.start}. "
            f"That of {compared_with}: {estimate(found.baseline, *found.baseline_interval)}."
        )
    support = (
        f"Of the {policy}'s steps, {share(found.no_data)} rest on no data, and "
        f"{share(found.source_only)} on the sources' alone."
    )
    return [lead, value, support]
