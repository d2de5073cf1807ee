"""A named pipe in the node's folder, through which the hub asks the agent on its own node for a report."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rankwatch.base.node_folder import NodeFolder


def _make(folder: NodeFolder) -> Path:
    path = folder.path / "wake-agent"
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    return path


def open_waker(folder: NodeFolder) -> Callable[[], None] | None:
    """The hub's end: a function that wakes the agent and never blocks. None if the folder can't hold a pipe."""
    try:
        descriptor = os.open(_make(folder), os.O_RDWR | os.O_NONBLOCK)  # Write-only would fail while no agent reads.
    except OSError:
        return None

    def wake() -> None:
        with suppress(BlockingIOError):  # The pipe is full, so the agent has been asked already.
            os.write(descriptor, b"x")

    return wake


class WakeListener:
    """The agent's end. It calls `on_wake` from a thread when the hub asks, and also when the hub's process ends."""

    def __init__(self, folder: NodeFolder, on_wake: Callable[[], object]) -> None:
        self.is_connected = False
        self._folder, self._on_wake = folder, on_wake
        threading.Thread(target=self._listen, name="wake-listener", daemon=True).start()

    def _listen(self) -> None:
        with suppress(OSError):  # The folder has been removed, or can't hold a pipe.
            path = _make(self._folder)
            while True:
                with path.open("rb", buffering=0) as pipe:  # This waits until a hub has opened it.
                    self.is_connected = True
                    while pipe.read(4096):
                        self._on_wake()
                self.is_connected = False
                self._on_wake()
