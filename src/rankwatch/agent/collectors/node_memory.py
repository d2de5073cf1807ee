"""Reads how much memory the job can still use, under its tightest cgroup limit, and the free space in /dev/shm."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from rankwatch.agent.collectors.cgroups import memory_cgroups
from rankwatch.base.process import read_kernel_file
from rankwatch.schema.report import NodeMemory

# For each version of cgroups: the limit's file, the usage's file, and the lines of memory.stat for caches that the
# kernel drops on demand. Active file pages are among them, since a data set that is read twice becomes active and
# harmlessly fills any limit. Shared memory is not.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file", "slab_reclaimable"))


def read_node_memory(root: Path = Path("/")) -> NodeMemory:
    memory = psutil.virtual_memory()
    available, limit, kills_all = memory.available, memory.total, False
    levels = [(folder, _V1 if each.is_v1 else _V2) for each in memory_cgroups(root) for folder in each.levels]
    for folder, (limit_file, usage_file, reclaimable) in levels:
        with suppress(OSError, ValueError):  # No such level, or a limit of "max".
            cap = int(_read(folder, limit_file))
            if cap < memory.total:
                limit = min(limit, cap)
                stat = dict(row.split() for row in _read(folder, "memory.stat").splitlines())
                used = int(_read(folder, usage_file)) - sum(int(stat.get(name, 0)) for name in reclaimable)
                available = min(available, max(cap - used, 0))
        with suppress(OSError):
            kills_all |= _read(folder, "memory.oom.group").strip() == "1"
    return NodeMemory(min(available, limit), limit, *_shm(root), kills_all=kills_all)


def _shm(root: Path) -> tuple[int | None, int | None]:
    with suppress(OSError):
        if (space := shutil.disk_usage(root / "dev/shm")).total:  # A tmpfs with no limit has a size of 0.
            return space.free, space.total
    return None, None


def _read(folder: str, name: str) -> str:
    return read_kernel_file(f"{folder}/{name}").decode()
