"""The folder that a job's processes share on one node: slots, locks and the hub's address. Owner only."""

import fcntl
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rankwatch.base.process import ProcessId

SHARED_MEMORY = Path("/dev/shm")


def bases() -> tuple[Path, Path]:
    """Where a node's folder may be, the better first."""
    return SHARED_MEMORY, Path(tempfile.gettempdir())


def name_prefix() -> str:
    """Containers can share /dev/shm, so a name includes the namespace in which its pids are valid."""
    return f"rankwatch-{os.getuid()}-{Path('/proc/self/ns/pid').stat().st_ino}-"


@dataclass(frozen=True)
class NodeFolder:
    path: Path

    def slot(self, pid: int) -> Path:
        return self.path / f"{pid}.slot"

    def slots(self) -> list[Path]:
        return sorted(self.path.glob("*.slot"))

    def has_live_rank(self) -> bool:
        processes = (ProcessId.of(int(slot.stem)) for slot in self.slots())
        return any(process is not None and process.state() for process in processes)

    def write(self, name: str, content: bytes) -> None:
        draft = self.path / f"{name}.{os.getpid()}.draft"
        draft.touch(0o600)
        draft.write_bytes(content)
        draft.replace(self.path / name)

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None

    def is_first(self, event: str) -> bool:
        """True for one caller on the node, so that a line is said once."""
        try:
            (self.path / f"{event}.once").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def lock(self, name: str) -> int | None:
        """Take a lock until the descriptor closes. It is `lockf`, which a forked child doesn't inherit."""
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
