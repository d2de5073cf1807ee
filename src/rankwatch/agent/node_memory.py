"""The node's memory, against the tightest cgroup limit that the job is under."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rankwatch.schema.report import NodeMemory

# The limit's file, the usage's file, and the line of memory.stat for page cache that is dropped on demand.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2 = ("memory.max", "memory.current", "inactive_file")


def read_node_memory(root: Path = Path("/")) -> NodeMemory:
    memory = psutil.virtual_memory()
    available, limit = memory.available, memory.total
    for folder, (limit_file, usage_file, reclaimable) in _cgroups(root):
        with suppress(OSError, ValueError):  # No such level, or a limit of "max".
            cap = int((folder / limit_file).read_text())
            if cap < memory.total:
                limit = min(limit, cap)
                stat = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage_file).read_text()) - int(stat.get(reclaimable, 0))
                available = min(available, max(cap - used, 0))
    return NodeMemory(min(available, limit), limit)


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    """This process's cgroup and those above it. In a container, only the mount's top may exist."""
    try:
        rows = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for row in rows:
        _, controllers, path = row.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        own = Path(path.lstrip("/"))
        for level in (own, *own.parents):
            yield mount / level, _V1 if controllers else _V2
