"""What a learner must be able to refuse in a log, and could no longer see in its merged rows."""

from typing import NamedTuple, Self

from jaxrl_transfer.core.data import Spec
from jaxrl_transfer.core.errors import UserError
from jaxrl_transfer.core.protocols import Learner
from jaxrl_transfer.logs.log import Log


class LogFacts(NamedTuple):
    """Attributes:
    rewards: The least and the greatest.
    flaw: Why the rows may not be a fair sample of visits, and the remedy; None if they are.
    """

    name: str
    rewards: tuple[float, float]
    flaw: str | None

    @classmethod
    def of(cls, log: Log) -> Self:
        rewards = [part.reward for part in (log, log.unfinished) if part is not None]
        extremes = float(min(x.min() for x in rewards)), float(max(x.max() for x in rewards))
        return cls(log.origin.name, extremes, _flaw(log))

    def check(self, learner: Learner, spec: Spec) -> None:
        learner.check_rewards(spec, self.rewards, self.name)
        if self.flaw and learner.needs_fair_samples:
            raise UserError(f"{self.name} cannot support a guarantee: {self.flaw}.")


def _flaw(log: Log) -> str | None:
    if log.weight is not None:
        return "its rows are weighted, and may be averages. Give one row for each visit"
    if log.terminated.any() and not log.marks_endings:
        return "its endings are inferred. Add a column 'terminated'"
    if log.terminated.any() and log.unfinished is not None:
        return (
            "an episode's last row counts only if it terminated, which overstates endings. "
            "Add a column 'next_state'"
        )
    return None
