"""Notices the kernel's out-of-memory kills, which to everything else look like any SIGKILL."""

import re
import time
from pathlib import Path

from rankwatch.agent.collectors.cgroups import memory_cgroups

# How long after a kill a rank's death is put down to it. A large process takes seconds to die, and a DataLoader notices
# a dead worker within five.
RECENT_SECONDS = 15.0


class OomWatch:
    def __init__(self, root: Path = Path("/")) -> None:
        self._counter = next((path for path in _counters(root) if _kills(path) is not None), None)
        self._kills = _kills(self._counter) if self._counter else None
        self._killed_at = -RECENT_SECONDS

    def has_just_killed(self) -> bool:
        """Whether the OOM killer struck recently. Call it regularly, since the counter doesn't say when it rose."""
        if self._counter is not None and (kills := _kills(self._counter)) not in (None, self._kills):
            self._kills, self._killed_at = kills, time.monotonic()
        return time.monotonic() - self._killed_at < RECENT_SECONDS


def _counters(root: Path) -> list[Path]:
    """The files that may count OOM kills, best first.

    The job's own cgroup counts its killed processes whichever limit was hit. The last resort counts the whole node's.
    """
    found = []
    for cgroup in memory_cgroups(root):
        name = "memory.oom_control" if cgroup.is_v1 else "memory.events"
        found += [cgroup.mount / cgroup.own / name, cgroup.mount / name]
    return [*found, root / "proc/vmstat"]


def _kills(path: Path) -> int | None:
    try:
        match = re.search(r"^oom_kill (\d+)", path.read_text(), re.M)
    except OSError:
        return None
    return int(match[1]) if match else None
