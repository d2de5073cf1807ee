"""Writes the run folder from a thread, since the disk may be slow, full or gone."""

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from rankwatch.runs import run_folder
from rankwatch.runs.step_log import Entry, StepLog

MAX_QUEUED_BYTES = 16 * 1024 * 1024


class Recorder:
    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self.path = path
        self._say = say
        self._log = StepLog(path / run_folder.STEPS)
        self._changed = threading.Condition()
        self._files: dict[str, bytes | None] = {}  # Only the newest content of each is kept.
        self._entries: deque[Entry] = deque()
        self._busy = False
        self._complained = self._has_dropped = False
        threading.Thread(target=self._work, daemon=True).start()

    def save(self, name: str, content: bytes | None) -> None:
        """Replace a file, or remove it."""
        with self._changed:
            self._files[name] = content
            self._changed.notify_all()

    def extend(self, entries: list[Entry]) -> None:
        with self._changed:
            for entry in entries:
                if len(self._entries) * len(entry.values) < MAX_QUEUED_BYTES:
                    self._entries.append(entry)
                elif not self._has_dropped:
                    self._has_dropped = True
                    self._say(f"{self.path} is too slow to write to, so it lacks some steps from {entry.step} on.")
            self._changed.notify_all()

    def flush(self, timeout_seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(self.is_idle, timeout_seconds)

    def is_idle(self) -> bool:
        return not (self._busy or self._files or self._entries)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._busy = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._files or self._entries)
                files, entries = self._files, list(self._entries)
                self._files, self._busy = {}, True
                self._entries.clear()
            try:
                self._write(files, entries)
            except OSError as error:
                if not self._complained:
                    self._complained = True
                    self._say(f"can't write to {self.path} ({error.strerror}). Metrics and training go on.")

    def _write(self, files: dict[str, bytes | None], entries: list[Entry]) -> None:
        if entries:  # First, so that the log is never behind what a restarted hub goes on from.
            self._log.append(entries)
        for name, content in files.items():
            if content is None:
                (self.path / name).unlink(missing_ok=True)
            else:
                run_folder.replace_file(self.path / name, content)
