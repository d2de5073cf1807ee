"""Watches a multi-GPU PyTorch job, and says which rank is slow or stuck."""

from rankwatch.api import count, init, log, section, step
from rankwatch.base.errors import SettingError
from rankwatch.planning.api import benchmark, plan_recompute
from rankwatch.planning.errors import PlanError
from rankwatch.schema.version import __version__

__all__ = [
    "PlanError",
    "SettingError",
    "__version__",
    "benchmark",
    "count",
    "init",
    "log",
    "plan_recompute",
    "section",
    "step",
]
