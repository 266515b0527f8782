"""What differs between a target log and each of its sources."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from jaxrl_transfer import ops
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.runtime import program
from jaxrl_transfer.logs.columns import Columns
from jaxrl_transfer.logs.log import Log
from jaxrl_transfer.offline import shared, valuation
from jaxrl_transfer.offline.effects import vector_shifts
from jaxrl_transfer.offline.named import NamedLogs
from jaxrl_transfer.offline.outcomes import Outcomes, rare_payments_may_differ
from jaxrl_transfer.offline.question import verdicts
from jaxrl_transfer.offline.reading import read_logs
from jaxrl_transfer.offline.tally import Tally

DRAWS = 48
HORIZON = 10
"""The posterior compares next states by what they are worth over this many steps."""


def shift(
    source: Any, target: Any, *, columns: Columns | None = None, exact_names: bool = False
) -> pd.DataFrame:
    """A row for each state and action: how far its outcomes moved, and how sure that is.

    `attrs["shared"]` lists, in words, what moved in common. With vector states, there is a row for
    each action and each quantity that it changes.

    Args:
        source: Anything that `read_log` takes. With a list of several, a column names the source.
        columns: The header, or headers, of each role that the logs do not name as usual.
        exact_names: Accept names that differ only in case, leading zeros or decimal mark.
    """
    logs = read_logs(target, source, columns)
    if len(logs) < 2:
        raise UserError("shift needs a source log.")
    shifts = vector_shifts if logs[0].has_vectors else _finite_shifts
    tables, findings = zip(*shifts(logs, exact_names), strict=True)
    if len(tables) == 1:
        table, words = tables[0], findings[0]
    else:
        names = [log.origin.name for log in logs[1:]]
        if len(set(names)) < len(names):
            names = [f"source {number}" for number in range(1, len(logs))]
        table = pd.concat(tables, keys=names, names=["source"]).reset_index("source")
        words = [
            f"Since {x}: {line}" for x, lines in zip(names, findings, strict=True) for line in lines
        ]
    table = table.reset_index(drop=True)
    table.attrs["shared"] = words
    return table


def _finite_shifts(logs: list[Log], exact_names: bool) -> list[tuple[pd.DataFrame, list[str]]]:
    named = NamedLogs.of(logs, exact_names)
    spec = named.spec(HORIZON).replace(features=named.features)
    target, *sources = named.rows(spec)
    found = []
    for log, source in zip(named.logs[1:], sources, strict=True):
        # Counts keep one kind of ending, but to end in another state is a change too.
        moves = [
            x.replace(terminated=x.terminated & named.can_act[x.next_obs]) for x in (target, source)
        ]
        posterior = valuation.believe(Tally(moves, spec.table_shape).model(), spec)
        changed, alone, shift, draws = jax.device_get(_changes(posterior))
        outcomes = Outcomes(target, source, *spec.table_shape[1:])
        payments = [(named.pair_numbers(x), x.reward, x.weight) for x in (named.logs[0], log)]
        same = outcomes.rule_out_change() & ~rare_payments_may_differ(outcomes, payments)
        changed, alone = (
            np.where(outcomes.compared, x.ravel(), 0.5).round(4) for x in (changed, alone)
        )
        rewards = np.where(outcomes.visits > 0, outcomes.reward, np.nan).astype(np.float32)
        new, old = np.ceil(outcomes.visits - 1e-6).astype(int)
        table = named.pairs().assign(
            source_count=old,
            target_count=new,
            distance=outcomes.distance(),
            p_changed=changed,
            verdict=verdicts(changed, same),
            source_reward=rewards[1],
            target_reward=rewards[0],
            p_alone=alone,
        )
        words = [*shared.reward_findings(named, outcomes, shift, draws)]
        words += shared.outcome_findings(named, outcomes)
        found.append((table[named.can_act.repeat(len(named.actions))], words))
    return found


@program
def _changes(posterior: ops.Mixture) -> tuple[Array, Array, Array, Array]:
    """[S, A] chances of any change and of a pair's own, the shared shift, and [D, S, A] draws."""
    draws = jax.lax.map(posterior.sample_reward_shift, jax.random.split(jax.random.key(0), DRAWS))
    tables = posterior.changed, posterior.changed_alone, posterior.reward_shift
    return tables[0][0, 0], tables[1][0, 0], tables[2][0, 0], draws[:, 0, 0]
