"""Saves a rank's profiles in the node's folder, from where the agent sends them to the hub."""

from __future__ import annotations

import base64
import json
import os
import pickle
import subprocess
import tempfile
from collections import deque
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from rankwatch.base.helpers import helper_environment, module_command
from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.profile import CAPTURE_SUFFIX, Capture

if TYPE_CHECKING:
    from rankwatch.profiling.recording import Recording

MAX_WAITING_CAPTURES = 3  # The folder is in memory, so captures must not pile up while the hub is out of reach.
MAX_EVENTS_IN_THE_RANK = 5000  # Their table takes about as long to build as a process takes to start.
EVENT_BYTES = 300  # About what an event takes in a saved trace.
BUILD_SECONDS = 60.0  # The longest wait for a builder. The largest window takes about 15 s.


class CaptureFiles:
    def __init__(self) -> None:
        self._names: deque[str] = deque()
        self._builder: subprocess.Popen[bytes] | None = None

    def save(self, folder: NodeFolder, profile: Capture | Recording, step: int) -> None:
        """Write a capture, and delete the oldest if too many wait. Raises OSError.

        A large recording is handed to another process, so that training goes on while its capture is built. A thread
        would not do, since it would hold the GIL.
        """
        from rankwatch.profiling.saved_trace import SavedTrace  # Loaded with the first window, and not by `init()`.

        self.wait()
        name = f"{step:012}-{profile.order.id}-{os.getpid()}{CAPTURE_SUFFIX}"
        self._names.append(name)
        if len(self._names) > MAX_WAITING_CAPTURES:
            (folder.path / self._names.popleft()).unlink(missing_ok=True)
        if isinstance(profile, Capture):
            write_capture(folder, name, profile)
        elif isinstance(source := profile.source, SavedTrace):
            with closing(source):
                self._build(folder, name, profile, source.size_bytes() // EVENT_BYTES, (source.descriptor,))
        else:
            self._build(folder, name, profile, len(source.names), ())

    def _build(
        self, folder: NodeFolder, name: str, recording: Recording, events: int, descriptors: tuple[int, ...]
    ) -> None:
        if events <= MAX_EVENTS_IN_THE_RANK:
            write_capture(folder, name, recording.capture())
            return
        with tempfile.TemporaryFile() as file:
            pickle.dump(recording, file)
            file.seek(0)
            command = module_command("rankwatch.profiling.builder", str(folder.path), name)
            environment = helper_environment()
            self._builder = subprocess.Popen(command, stdin=file, pass_fds=descriptors, cwd="/", env=environment)

    def reap(self) -> None:
        """Collect the builder if it has exited. Any thread may call this."""
        if (builder := self._builder) is not None:
            builder.poll()

    def wait(self) -> None:
        """Wait until the last capture has been written."""
        builder, self._builder = self._builder, None
        if builder is not None:
            with suppress(subprocess.TimeoutExpired):
                builder.wait(BUILD_SECONDS)
            builder.kill()


def write_capture(folder: NodeFolder, name: str, capture: Capture) -> None:
    """Write a capture as JSON. If that raises OSError, no partial file is left."""
    try:
        folder.write(name, json.dumps(asdict(capture), default=_as_text).encode())
    except OSError:
        for draft in folder.path.glob(f"{name}.*"):
            with suppress(OSError):
                draft.unlink()
        raise


def _as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()
