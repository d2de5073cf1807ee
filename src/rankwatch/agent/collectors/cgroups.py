"""Finds the cgroups that account for this process's memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cgroup:
    mount: Path
    own: Path  # Relative to the mount. In a container it may not exist, and the mount itself is the cgroup.
    is_v1: bool


def memory_cgroups(root: Path) -> Iterator[Cgroup]:
    try:
        rows = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for row in rows:
        _, controllers, path = row.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            yield Cgroup(mount, Path(path.lstrip("/")), is_v1=bool(controllers))
