"""Counts the cores that a node's ranks may use, and finds loader workers that are pinned to too few."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from rankwatch.schema.report import Pinned

STARVED_RATIO = 0.2  # Of two busy processes on one core, each waits for half of the time.
# A container's CPU limit, as a quota and a period: in one file under cgroup v2, and in two under v1.
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def pinned_among(starved_ratios: Mapping[int, float]) -> Pinned | None:
    """The processes that wait for a CPU, if they may use only some of the node's cores. The ratios are by pid."""
    allowed = []
    for pid, ratio in starved_ratios.items():
        if ratio >= STARVED_RATIO:
            with suppress(OSError):
                allowed.append(os.sched_getaffinity(pid))
    cores = sorted(set().union(*allowed))
    return Pinned(len(allowed), tuple(cores)) if cores and len(cores) < (os.cpu_count() or 0) else None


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
