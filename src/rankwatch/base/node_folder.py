"""The folder that a job's processes share on one node: slots, locks and the hub's address.

Only the job's user can read it.
"""

import fcntl
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rankwatch.base.process import ProcessId

SHARED_MEMORY = Path("/dev/shm")


def bases() -> tuple[Path, Path]:
    """The directories that may hold a node folder, in order of preference."""
    return SHARED_MEMORY, Path(tempfile.gettempdir())


def name_prefix() -> str:
    """The start of the name of each of this user's node folders.

    It includes the pid namespace, because containers can share /dev/shm and a pid is valid in only one of them.
    """
    return f"rankwatch-{os.getuid()}-{Path('/proc/self/ns/pid').stat().st_ino}-"


@dataclass(frozen=True)
class NodeFolder:
    path: Path

    def slot(self, pid: int) -> Path:
        """The path of the shared-memory file to which the rank with this pid writes its timings."""
        return self.path / f"{pid}.slot"

    def slots(self) -> list[Path]:
        return self.files(".slot")

    def files(self, suffix: str) -> list[Path]:
        """The files whose names end with this, in order. There are none once the folder has been removed."""
        try:
            names = os.listdir(self.path)  # noqa: PTH208 - `glob` takes several times as long.
        except FileNotFoundError:
            return []
        return [self.path / name for name in sorted(names) if name.endswith(suffix)]

    def has_live_rank(self) -> bool:
        processes = (ProcessId.of(int(slot.stem)) for slot in self.slots())
        return any(process is not None and process.state() for process in processes)

    def write(self, name: str, content: bytes) -> None:
        """Replace a file atomically, so that a reader never sees half of it."""
        draft = self.path / f"{name}.{os.getpid()}.draft"
        draft.touch(0o600)
        draft.write_bytes(content)
        draft.replace(self.path / name)

    def read(self, name: str) -> bytes | None:
        """The file's content, or None if it doesn't exist."""
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None

    def is_first(self, event: str) -> bool:
        """Whether this is the first call for this event on the node. It lets many ranks print a line only once."""
        try:
            (self.path / f"{event}.once").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def lock(self, name: str) -> int | None:
        """Take a lock and return its descriptor, or None if another process holds it. Closing that releases it.

        It uses `lockf`, so a forked child doesn't inherit the lock.
        """
        descriptor = self._open_lock(name)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            return None
        return descriptor

    def is_locked(self, name: str) -> bool:
        """Whether another process holds the lock. Its holder must not ask: closing the file would release it."""
        descriptor = self._open_lock(name)
        try:
            os.lockf(descriptor, os.F_TEST, 0)
        except OSError:
            return True
        finally:
            os.close(descriptor)
        return False

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _open_lock(self, name: str) -> int:
        return os.open(self.path / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
