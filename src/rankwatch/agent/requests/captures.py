"""Passes the hub's order for a profile to the ranks, and their captures to the hub, through the node's folder."""

from contextlib import suppress
from pathlib import Path

import msgspec

from rankwatch.agent.requests.handler import Handler, RequestContext
from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.profile import CAPTURE_SUFFIX, ORDER_FILE, Capture
from rankwatch.schema.requests import Done, OfferProfile

RETRY_SECONDS = 1.0
REPORT_BYTES = 4 * 1024 * 1024  # Once a report has this much, further captures wait for the next.

_decode = msgspec.json.Decoder(Capture).decode


class Captures:
    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        (folder.path / ORDER_FILE).unlink(missing_ok=True)  # An agent that was killed may have left one.
        self._sent: list[Path] = []

    def waiting(self) -> tuple[Capture, ...]:
        """The captures to send with the next report. Their files stay until `delivered` is called."""
        captures, size = [], 0
        self._sent = []
        for path in self._folder.files(CAPTURE_SUFFIX):
            if size >= REPORT_BYTES:
                break
            self._sent.append(path)
            with suppress(FileNotFoundError):  # Its rank has dropped it for a newer one.
                size += len(content := path.read_bytes())
                captures.append(_decode(content))
        return tuple(captures)

    def delivered(self) -> None:
        """Delete the files that `waiting` last returned, since the hub has them."""
        for path in self._sent:
            path.unlink(missing_ok=True)


def handle(request: OfferProfile, context: RequestContext) -> Done:
    """Keep the order in the node's folder, where the ranks look for it, for as long as the hub wants it."""
    path = context.folder.path / ORDER_FILE
    while not context.cancelled.is_set():
        with suppress(OSError):  # The folder may be full for now.
            if not path.exists():
                context.folder.write(ORDER_FILE, msgspec.json.encode(request.order))
        context.cancelled.wait(RETRY_SECONDS)
    path.unlink(missing_ok=True)
    return Done()


HANDLER = Handler(OfferProfile, handle, in_order=True)
