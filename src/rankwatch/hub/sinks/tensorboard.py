"""Writes the job's figures and findings to TensorBoard's event files."""

import re
from typing import Any

from rankwatch.hub.sinks.scalars import MIN_SECONDS, scalars_of, seconds_between_points
from rankwatch.hub.sinks.sink import Sink, SinkContext, SinkError, Update
from rankwatch.schema.finding import Finding
from rankwatch.views.console import finding_block


def create(context: SinkContext) -> Sink | None:
    return TensorBoard(folder) if (folder := context.settings.tensorboard) else None


class TensorBoard(Sink):
    def __init__(self, folder: str) -> None:
        self.snapshot_seconds = MIN_SECONDS
        self._folder = folder
        self._writer: Any = None
        self._step = 0
        self._written: dict[str, tuple[object, ...]] = {}  # By id, what each finding's last text said.

    def send(self, update: Update) -> None:
        if (snapshot := update.snapshot) is None:
            return
        status = snapshot.status
        self.snapshot_seconds = seconds_between_points(status)
        scalars, texts = scalars_of(snapshot), self._changed_texts(snapshot.findings)
        try:
            self._writer = self._writer or _open(self._folder)
            if texts or status.steps > self._step or (snapshot.is_final and status.steps):
                self._step = status.steps
                self._writer.add_event(_event(status.updated_at, status.steps, scalars, texts))
                self._writer.flush()
        except ImportError as error:
            raise SinkError(
                f"RANKWATCH_TENSORBOARD needs `pip install 'rankwatch[tensorboard]'` ({error}). Training goes on."
            ) from error
        except Exception as error:  # The library raises errors of its own in place of OSError.
            raise SinkError(
                f"can't write TensorBoard's events to {self._folder} ({error}). Training goes on."
            ) from error

    def close(self, timeout_seconds: float) -> None:
        if self._writer is not None:
            self._writer.close()

    def _changed_texts(self, findings: tuple[Finding, ...]) -> dict[str, str]:
        """By tag, the text of each finding that has opened, changed or resolved since the last call."""
        before, self._written = self._written, {f.id: (f.state, f.severity, f.ranks, f.where) for f in findings}
        return {f"findings/{f.id}": _markdown(f) for f in findings if before.get(f.id) != self._written[f.id]}


def _markdown(finding: Finding) -> str:
    """The finding as an indented block, which TensorBoard's Markdown shows as plain text."""
    return re.sub(r"(?m)^", "    ", finding_block(finding, None))


def _open(folder: str) -> Any:
    """The library is optional and slow to import, so it is imported on the sink's thread."""
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    return EventFileWriter(folder, filename_suffix=".rankwatch")


def _event(wall_time: float, step: int, scalars: dict[str, float], texts: dict[str, str]) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.text.summary_v2 import text_pb

    event = Event(wall_time=wall_time, step=step)
    for tag, value in scalars.items():
        event.summary.value.add(tag=tag, simple_value=value)
    for tag, text in texts.items():
        event.summary.value.extend(text_pb(tag, text).value)
    return event
