"""Counts the cores that a node's ranks may use."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

# A container's CPU limit, as a quota and a period: in one file under cgroup v2, and in two under v1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def usable_cores(pids: Iterable[int], cgroups: Path = Path("/sys/fs/cgroup")) -> float | None:
    """The cores that these processes are allowed on, or their container's quota if that is less."""
    allowed: set[int] = set()
    for pid in pids:
        with suppress(OSError):
            allowed |= os.sched_getaffinity(pid)
    cores = float(len(allowed))
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):  # With no limit, the quota is "max" or -1.
            quota, period = map(int, " ".join((cgroups / name).read_text() for name in names).split())
            cores = min(cores, quota / period) if quota > 0 and period > 0 else cores
    return cores or None
