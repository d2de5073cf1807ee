"""Finds the cgroups that account for this process's memory."""

import os
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from rankwatch.base.process import read_kernel_file


@dataclass(frozen=True)
class Cgroup:
    mount: Path
    own: Path  # Relative to the mount. In a container it may not exist, and the mount itself is the cgroup.
    is_v1: bool

    @cached_property
    def levels(self) -> list[str]:
        """The folders of this cgroup and of those above it."""
        return [str(self.mount / level) for level in (self.own, *self.own.parents)]


def memory_cgroups(root: Path) -> tuple[Cgroup, ...]:
    try:
        return _parse(root, read_kernel_file(f"{root}/proc/self/cgroup"))
    except OSError:
        return ()


@lru_cache(maxsize=1)  # A process is seldom moved to another cgroup.
def _parse(root: Path, membership: bytes) -> tuple[Cgroup, ...]:
    found = []
    for row in os.fsdecode(membership).splitlines():
        _, controllers, path = row.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            found.append(Cgroup(mount, Path(path.lstrip("/")), is_v1=bool(controllers)))
    return tuple(found)
