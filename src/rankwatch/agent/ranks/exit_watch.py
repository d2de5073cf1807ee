"""Learns how and when a rank or a launcher ended, though the agent isn't its parent."""

import fcntl
import os
import select
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from rankwatch.base.process import ProcessId
from rankwatch.schema.ending import Ending

# From linux/pidfd.h. Since Linux 6.15 a pidfd keeps the status of a process that has been reaped.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 1 << 3
_PIDFD_INFO = struct.Struct("=Q52xi")


class ExitWatch:
    """Records one process's exit time and status.

    Before Linux 6.15 the status can be read only while the process is a zombie, so a thread waits for the exit and
    reads it at once.
    """

    def __init__(self, process: ProcessId, on_exit: Callable[[], object]) -> None:
        self._process, self._on_exit = process, on_exit
        self._thread: threading.Thread | None = None
        self.ended_at: float | None = None
        self.wait_status: int | None = None
        with suppress(OSError, AttributeError):  # There are no pidfds before Linux 5.3.
            self._thread = threading.Thread(target=self._wait, args=(os.pidfd_open(process.pid),), daemon=True)
            self._thread.start()

    @property
    def will_notify(self) -> bool:
        """Whether `on_exit` will be called when the process exits, so that the caller need not poll."""
        return self._thread is not None and self.ended_at is None

    def settle(self) -> None:
        """Make the exit time and status final. Call it once the process is seen to be gone."""
        if self.ended_at is None:
            status = self._process.wait_status()
            if self._thread is not None:
                self._thread.join(0.2)
            self.wait_status = status if self.wait_status is None else self.wait_status
            self.ended_at = self.ended_at or time.monotonic()

    def ending(self, now: float) -> Ending:
        """How the process ended, as far as the kernel knows: its exit status or its signal."""
        status = self.wait_status
        return Ending(
            age_seconds=max(now - (self.ended_at or now), 0.0),
            status=os.WEXITSTATUS(status) if status is not None and os.WIFEXITED(status) else None,
            signal=os.WTERMSIG(status) if status is not None and os.WIFSIGNALED(status) else None,
        )

    def _wait(self, pidfd: int) -> None:
        poller = select.poll()
        poller.register(pidfd, select.POLLIN)
        poller.poll()
        status, at = self._process.wait_status(), time.monotonic()
        status = _status_after_reaping(pidfd) if status is None else status
        os.close(pidfd)
        if status is not None:
            self.wait_status = status
        self.ended_at = self.ended_at or at
        self._on_exit()


def _status_after_reaping(pidfd: int) -> int | None:
    try:
        mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)))
    except OSError:
        return None
    return int(status) if mask & _PIDFD_INFO_EXIT else None
