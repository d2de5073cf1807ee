"""Saves a rank's profiles in the node's folder, from where the agent sends them to the hub."""

import base64
import json
import os
from collections import deque
from contextlib import suppress
from dataclasses import asdict

from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.profile import CAPTURE_SUFFIX, Capture

MAX_WAITING_CAPTURES = 3  # The folder is in memory, so captures must not pile up while the hub is out of reach.


class CaptureFiles:
    def __init__(self) -> None:
        self._names: deque[str] = deque()

    def save(self, folder: NodeFolder, capture: Capture, step: int) -> None:
        """Write a capture, and delete the oldest if too many wait. If it raises OSError, no partial file is left."""
        name = f"{step:012}-{capture.order.id}-{os.getpid()}{CAPTURE_SUFFIX}"
        self._names.append(name)
        try:
            if len(self._names) > MAX_WAITING_CAPTURES:
                (folder.path / self._names.popleft()).unlink(missing_ok=True)
            folder.write(name, json.dumps(asdict(capture), default=_as_text).encode())
        except OSError:
            for draft in folder.path.glob(f"{name}.*"):
                with suppress(OSError):
                    draft.unlink()
            raise


def _as_text(content: bytes) -> str:
    return base64.b64encode(content).decode()
