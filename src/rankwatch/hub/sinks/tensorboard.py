"""Writes TensorBoard's event files from a thread, since its library is slow to import and the disk may be stuck."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from rankwatch.schema.finding import Finding
from rankwatch.schema.status import Status
from rankwatch.state.job import Job
from rankwatch.views import tensorboard

# Between points. It grows with the run, so that a short one has a curve and a month's file stays near 50 MB.
MIN_SECONDS, MAX_SECONDS, SHARE_OF_RUN = 1.0, 60.0, 0.002
SECONDS_PER_RANK = 0.002  # Making the status takes the same share of a core in a job of any size.
MAX_QUEUED = 1000

Point = tuple[float, int, dict[str, float], dict[str, str]]  # A time, a step, and scalars and texts by tag.


class TensorBoard:
    def __init__(self, folder: str, say: Callable[[str], None]) -> None:
        self._folder, self._say = folder, say
        self._queue: queue.Queue[Point | threading.Event] = queue.Queue(MAX_QUEUED)
        self._write_at = 0.0
        self._step = 0
        self._told: dict[str, tuple[object, ...]] = {}  # What was last written of each finding.
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def tick(self, job: Job, findings: Sequence[Finding], status_now: Callable[[], Status], *, final: bool) -> None:
        told, self._told = self._told, {f.id: (f.state, f.severity, f.ranks, f.where) for f in findings}
        texts = {f"findings/{f.id}": tensorboard.text(f) for f in findings if told.get(f.id) != self._told[f.id]}
        if not (texts or final or job.now >= self._write_at):
            return
        status = status_now()
        wait = min(max(SHARE_OF_RUN * (status.updated_at - status.started_at), MIN_SECONDS), MAX_SECONDS)
        self._write_at = job.now + max(wait, SECONDS_PER_RANK * job.world_size)
        if texts or status.steps > self._step or (final and status.steps):
            self._step = status.steps
            with suppress(queue.Full):
                self._queue.put_nowait((time.time(), status.steps, tensorboard.scalars(job, status, findings), texts))

    def flush(self, timeout_seconds: float) -> None:
        deadline, written = time.monotonic() + timeout_seconds, threading.Event()
        with suppress(queue.Full):
            self._queue.put_nowait(written)
            while self._thread.is_alive() and not written.wait(0.05) and time.monotonic() < deadline:
                pass

    def _work(self) -> None:
        try:
            from tensorboard.summary.writer.event_file_writer import EventFileWriter

            writer = EventFileWriter(self._folder, filename_suffix=".rankwatch")
            while True:
                if isinstance(point := self._queue.get(), threading.Event):
                    point.set()
                else:
                    writer.add_event(_event(*point))
                    writer.flush()
        except ImportError as error:
            self._say(
                f"RANKWATCH_TENSORBOARD needs `pip install 'rankwatch[tensorboard]'` ({error}). Training goes on."
            )
        except Exception as error:  # The library has errors of its own for a file system's.
            self._say(f"can't write TensorBoard's events to {self._folder} ({error}). Training goes on.")


def _event(wall_time: float, step: int, scalars: dict[str, float], texts: dict[str, str]) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.text.summary_v2 import text_pb

    event = Event(wall_time=wall_time, step=step)
    for tag, value in scalars.items():
        event.summary.value.add(tag=tag, simple_value=value)
    for tag, text in texts.items():
        event.summary.value.extend(text_pb(tag, text).value)
    return event
