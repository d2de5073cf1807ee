"""Passes the hub's order for a profile to the ranks, and their captures to the hub, through the node's folder."""

from contextlib import suppress
from pathlib import Path

import msgspec

from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.profile import CAPTURE_SUFFIX, ORDER_FILE, Capture, ProfileOrder

REPORT_BYTES = 4 * 1024 * 1024  # Once a report has this much, further captures wait for the next.

_decode = msgspec.json.Decoder(Capture).decode


class Captures:
    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self._order: ProfileOrder | None = None
        self._sent: list[Path] = []

    def waiting(self) -> tuple[Capture, ...]:
        captures, size = [], 0
        self._sent = []
        for path in sorted(self._folder.path.glob(f"*{CAPTURE_SUFFIX}")):
            if size >= REPORT_BYTES:
                break
            self._sent.append(path)
            with suppress(FileNotFoundError):  # Its rank has dropped it for a newer one.
                size += len(content := path.read_bytes())
                captures.append(_decode(content))
        return tuple(captures)

    def delivered(self, order: ProfileOrder | None) -> None:
        for path in self._sent:
            path.unlink(missing_ok=True)
        if order is None:
            (self._folder.path / ORDER_FILE).unlink(missing_ok=True)
        elif order != self._order:
            with suppress(OSError):  # With a full folder, the next reply tries again.
                self._folder.write(ORDER_FILE, msgspec.json.encode(order))
                self._order = order
