"""Identifies a process by its pid and start time, so that a later process with the same pid isn't taken for it."""

import os
import time

from rankwatch.base.records import Record

_STATE, _PARENT, _STARTED, _WAIT_STATUS = 0, 1, 19, 49  # In /proc/PID/stat, counted from after the command's name.


def read_kernel_file(path: str) -> bytes:
    """The content of a file in /proc or /sys. The agent reads dozens each second, so this avoids pathlib's cost."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall()


def _stat(pid: int) -> list[bytes] | None:
    try:
        return read_kernel_file(f"/proc/{pid}/stat").rpartition(b")")[2].split() or None
    except OSError:
        return None


class ProcessId(Record):
    pid: int
    started_ticks: int

    @classmethod
    def of(cls, pid: int) -> "ProcessId | None":
        """The process that has this pid now, or None if there is none."""
        stat = _stat(pid)
        return cls(pid, int(stat[_STARTED])) if stat else None

    def parent(self) -> "ProcessId | None":
        stat = _stat(self.pid)
        return self.of(int(stat[_PARENT])) if stat else None

    def age_seconds(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started_ticks / os.sysconf("SC_CLK_TCK")

    def state(self) -> str | None:
        """The kernel's letter for the process, such as R, S or T, or None once it has ended."""
        stat = _stat(self.pid)
        if not stat or int(stat[_STARTED]) != self.started_ticks or stat[_STATE] in (b"Z", b"X"):
            return None
        return stat[_STATE].decode()

    def wait_status(self) -> int | None:
        """The exit status as `waitpid` gives it. It is None unless the process has exited and is not yet reaped."""
        stat = _stat(self.pid)
        is_zombie = stat and int(stat[_STARTED]) == self.started_ticks and stat[_STATE] == b"Z"
        return int(stat[_WAIT_STATUS]) if stat and is_zombie and len(stat) > _WAIT_STATUS else None

    def catches(self, signal: int) -> bool:
        """Whether the process is alive and has a handler for this signal."""
        try:
            caught = read_kernel_file(f"/proc/{self.pid}/status").partition(b"\nSigCgt:")[2].split()[0]
        except (OSError, IndexError):
            return False
        return self.state() is not None and bool(int(caught, 16) >> (signal - 1) & 1)
