"""Writes or reads one value in the job's TCPStore. A child process does it, so that a stuck call can be killed."""

import subprocess
import time

import msgspec

from rankwatch.base.helpers import helper_environment, module_command
from rankwatch.schema.slot import Store

ANSWER_WITHIN_SECONDS = 120.0  # A minute to import torch from a cold file system, and a minute to wait for the value.


class StoreCall:
    def __init__(self, store: Store, value: str | None = None, *, wait_seconds: float = 60.0) -> None:
        self._deadline = time.monotonic() + ANSWER_WITHIN_SECONDS
        self._child = subprocess.Popen(
            module_command("rankwatch.probe.background.store_client"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=helper_environment() | {"CUDA_VISIBLE_DEVICES": ""},
            bufsize=0,
        )
        assert self._child.stdin is not None
        self._child.stdin.write(msgspec.json.encode({"store": store, "value": value, "wait_seconds": wait_seconds}))
        self._child.stdin.close()

    def result(self) -> bytes | None:
        """The value, which is empty if the call failed, or None while it runs. The value can be taken only once."""
        if time.monotonic() > self._deadline:
            self.cancel()
        if self._child.poll() is None:
            return None
        assert self._child.stdout is not None
        with self._child.stdout as output:
            return output.read() if self._child.returncode == 0 else b""

    def cancel(self) -> None:
        self._child.kill()
        self._child.wait()
