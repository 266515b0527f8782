"""From logs alone: what changed between them, and a policy for the target."""

from jaxrl_transfer.interop.log_source import collect_logs, save_log
from jaxrl_transfer.interop.logs import read_log
from jaxrl_transfer.offline.comparison import shift
from jaxrl_transfer.offline.fitting import Fit, fit

__all__ = ["Fit", "collect_logs", "fit", "read_log", "save_log", "shift"]
