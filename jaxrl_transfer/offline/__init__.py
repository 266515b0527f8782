"""From logs alone: what changed between them, and a policy for the target."""

from jaxrl_transfer.logs.log import read_log
from jaxrl_transfer.logs.source import collect_logs, save_log
from jaxrl_transfer.offline.comparison import shift
from jaxrl_transfer.offline.fitting import Fit, fit

__all__ = ["Fit", "collect_logs", "fit", "read_log", "save_log", "shift"]
