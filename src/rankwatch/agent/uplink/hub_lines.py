"""Prints the hub's console lines, each once, however often it is sent."""

from contextlib import suppress
from functools import partial

from rankwatch.agent.console import Console
from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.report import MAX_CONSOLE_LINES, Reply

PRINTED_FILE = "printed-lines"  # The ids of the latest lines, for a restarted agent.
REMEMBERED = 2 * MAX_CONSOLE_LINES


class HubLines:
    def __init__(self, folder: NodeFolder, console: Console) -> None:
        self._folder, self._console = folder, console
        self._printed = (folder.read(PRINTED_FILE) or b"").decode().split()
        self._queued: set[str] = set()
        self._offered: tuple[str, ...] = ()

    def take(self, reply: Reply) -> None:
        self._offered = reply.console_ids
        for line_id, text in zip(reply.console_ids, reply.console, strict=False):
            if line_id not in self._queued and line_id not in self._printed:
                self._queued.add(line_id)
                if not self._console.write(text, partial(self._note_printed, line_id)):
                    self._queued.discard(line_id)
        for text in reply.console[len(reply.console_ids) :]:  # A hub of an earlier release sends a line once.
            self._console.write(text)

    def acknowledgements(self) -> tuple[str, ...]:
        """The ids of the last reply's lines that have been written out."""
        return tuple(line_id for line_id in self._offered if line_id in self._printed)

    def _note_printed(self, line_id: str) -> None:
        """Runs on the console's thread."""
        self._printed = [*self._printed, line_id][-REMEMBERED:]
        self._queued.discard(line_id)
        with suppress(OSError):
            self._folder.write(PRINTED_FILE, " ".join(self._printed).encode())
