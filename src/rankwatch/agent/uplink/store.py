"""Writes or reads one value in the job's TCPStore. A child process does it, so that a stuck call can be killed."""

import logging
import subprocess
import time

import msgspec

from rankwatch.base.helpers import helper_environment, module_command
from rankwatch.schema.slot import Store

ANSWER_WITHIN_SECONDS = 120.0  # A minute to import torch from a cold file system, and a minute to wait for the value.
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 2.0, 120.0

_log = logging.getLogger(__name__)


class StoreCall:
    def __init__(self, store: Store, value: str | None = None, *, wait_seconds: float = 60.0) -> None:
        self._deadline = time.monotonic() + ANSWER_WITHIN_SECONDS
        self._child: subprocess.Popen[bytes] | None = None
        try:
            self._child = subprocess.Popen(
                module_command("rankwatch.probe.background.store_client"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=helper_environment() | {"CUDA_VISIBLE_DEVICES": ""},
                bufsize=0,
            )
            assert self._child.stdin is not None
            with self._child.stdin as request:
                request.write(msgspec.json.encode({"store": store, "value": value, "wait_seconds": wait_seconds}))
        except OSError as error:  # The node may have no room for one more process, or may have killed it at once.
            _log.warning("can't call the job's store: %s", error)

    def result(self) -> bytes | None:
        """The value, which is empty if the call failed, or None while it runs. The value can be taken only once."""
        if self._child is None:
            return b""
        if time.monotonic() > self._deadline:
            self.cancel()
        if self._child.poll() is None:
            return None
        assert self._child.stdout is not None
        with self._child.stdout as output:
            return output.read() if self._child.returncode == 0 else b""

    def cancel(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.wait()


class Backoff:
    """Spaces calls of the store further and further apart, since each one imports torch."""

    def __init__(self) -> None:
        self._due_at, self._seconds = 0.0, FIRST_RETRY_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def postpone(self) -> None:
        self._due_at = time.monotonic() + self._seconds
        self._seconds = min(2 * self._seconds, LAST_RETRY_SECONDS)
