"""Finds the sinks, and gives each a thread, a bounded queue and a guard, so that none can delay or end the hub."""

import importlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from rankwatch.base import log
from rankwatch.base.guard import Guard
from rankwatch.base.plugins import module_names
from rankwatch.detectors.store import Change
from rankwatch.hub.sinks.sink import Sink, SinkContext, SinkError, Snapshot, Update
from rankwatch.schema.figures import MAX_FIGURES
from rankwatch.schema.finding import Finding
from rankwatch.schema.status import Status
from rankwatch.state.job import Job

MAX_QUEUED_CHANGES = 1000  # An opening and a resolution for each finding that the hub keeps.
SNAPSHOT_SECONDS_PER_RANK = 0.002  # So that building snapshots takes the same share of a core in a job of any size.
CLOSE_SECONDS = 5.0  # How long the hub outlives its job for an update that hasn't gone out.

_log = logging.getLogger(__name__)


class Sinks:
    """All the sinks that the settings ask for. Only `flush`, `drain` and `close` wait for them."""

    def __init__(self, context: SinkContext) -> None:
        log.hide(*context.settings.secrets())  # A sink's error may quote one.
        self.for_ranks = context.for_ranks
        self._workers: dict[str, SinkWorker] = {}
        for module_name in module_names("rankwatch.hub.sinks"):
            name = module_name.rpartition(".")[2]
            guard = Guard(f"the {name} sink", context.say)
            if (sink := guard.run(_create, module_name, context)) is not None:
                _log.info("%s is on", guard.name)
                self._workers[name] = SinkWorker(sink, guard, context.say)

    @property
    def snapshot_seconds(self) -> float:
        """The shortest time between snapshots that any sink wants."""
        wanted = (worker.sink.snapshot_seconds for worker in self._workers.values())
        return min((seconds for seconds in wanted if seconds is not None), default=math.inf)

    def announce(self, change: Change) -> None:
        for worker in self._workers.values():
            worker.add_change(change)

    def undelivered(self) -> dict[str, frozenset[str]]:
        """By sink, the ids of the findings whose changes are queued or being sent."""
        return {name: worker.undelivered() for name, worker in self._workers.items()}

    def resend(self, finding: Finding, undelivered: Mapping[str, frozenset[str]]) -> None:
        """After a restart, give the finding to each sink that the earlier hub hadn't delivered it to."""
        for name, worker in self._workers.items():
            if finding.id in undelivered.get(name, ()):
                worker.add_change(Change(None, finding))

    def tick(self, job: Job, findings: Sequence[Finding], status_now: Callable[[], Status], *, final: bool) -> None:
        """Give a snapshot to each sink that is due one. It is built only then, and once for all of them."""

        @cache
        def snapshot() -> Snapshot:
            return Snapshot(
                status=status_now(),
                findings=tuple(findings),
                memory_bytes=_memory(job),
                figures=_figures(job),
                is_final=final,
            )

        for worker in self._workers.values():
            worker.report_if_stuck()
            if worker.wants_snapshot(job.now, SNAPSHOT_SECONDS_PER_RANK * job.world_size, final=final):
                worker.add_snapshot(snapshot(), job.now)

    def flush(self, timeout_seconds: float) -> None:
        """Wait for the sinks that take snapshots, so that their files are whole when the job's summary is printed."""
        deadline = time.monotonic() + timeout_seconds
        for worker in self._workers.values():
            if worker.sink.snapshot_seconds is not None:
                worker.wait(deadline)

    def drain(self, timeout_seconds: float) -> None:
        """End the pauses between updates for good, and wait until every sink has sent what is queued."""
        deadline = time.monotonic() + timeout_seconds
        for worker in self._workers.values():
            worker.hurry()
        for worker in self._workers.values():
            worker.wait(deadline)

    def close(self, timeout_seconds: float = CLOSE_SECONDS) -> None:
        """Send what is queued, and close the sinks. They all share the timeout."""
        deadline = time.monotonic() + timeout_seconds
        for worker in self._workers.values():
            worker.close(deadline)
        for worker in self._workers.values():
            worker.wait(deadline)


class SinkWorker:
    """One sink's thread and queue. The queue holds the latest changes, and only the newest snapshot."""

    def __init__(self, sink: Sink, guard: Guard, say: Callable[[str], None]) -> None:
        self.sink, self._guard, self._say = sink, guard, say
        self._changed = threading.Condition()
        self._changes: deque[Change] = deque(maxlen=MAX_QUEUED_CHANGES)
        self._dropped = 0
        self._snapshot: Snapshot | None = None
        self._snapshot_at = -math.inf  # On the job's clock. All other times are on `time.monotonic`.
        self._sending: tuple[Update, float] | None = None  # With when the call began.
        self._close_by: float | None = None
        self._is_hurried = self._is_off = self._was_stuck = self._has_news = False
        threading.Thread(target=self._work, name=guard.name, daemon=True).start()

    def add_change(self, change: Change) -> None:
        with self._changed:
            if not self._is_off:
                self._dropped += len(self._changes) == self._changes.maxlen
                self._changes.append(change)
                self._has_news = True
                self._changed.notify_all()

    def wants_snapshot(self, now: float, least_seconds: float, *, final: bool) -> bool:
        """Whether a snapshot is due. A sink that hasn't taken the last one gets no other until the job ends."""
        if self._is_off or (seconds := self.sink.snapshot_seconds) is None:
            return False
        is_due = self._has_news or now >= self._snapshot_at + max(seconds, least_seconds)
        return final or (is_due and self._snapshot is None)

    def add_snapshot(self, snapshot: Snapshot, now: float) -> None:
        with self._changed:
            self._snapshot, self._snapshot_at, self._has_news = snapshot, now, False
            self._changed.notify_all()

    def undelivered(self) -> frozenset[str]:
        with self._changed:
            sending = self._sending[0].changes if self._sending else ()
            return frozenset(change.after.id for change in (*sending, *self._changes))

    def report_if_stuck(self) -> None:
        """Say, once, that a call of `send` has outlasted the sink's timeout."""
        sending = self._sending
        if sending and not self._was_stuck and time.monotonic() - sending[1] > self.sink.timeout_seconds:
            self._was_stuck = True
            _log.warning("%s has been sending for over %g s", self._guard.name, self.sink.timeout_seconds)
            self._say(f"{self._guard.name} is stuck, and is skipped until it recovers. Training goes on.")

    def hurry(self) -> None:
        with self._changed:
            self._is_hurried = True
            self._changed.notify_all()

    def close(self, deadline: float) -> None:
        self._close_by = deadline
        self.hurry()

    def wait(self, deadline: float) -> None:
        """Wait until the queue has been sent, or after `close` until the sink has closed."""

        def is_done() -> bool:
            return self._is_off or not (self._has_queued() or self._sending or self._close_by is not None)

        with self._changed:
            self._changed.wait_for(is_done, deadline - time.monotonic())

    def _has_queued(self) -> bool:
        return bool(self._changes or self._snapshot)

    def _work(self) -> None:
        try:
            self._guard.run(self._serve)
        finally:
            with self._changed:
                self._is_off, self._sending, self._snapshot = True, None, None
                self._changes.clear()
                self._changed.notify_all()

    def _serve(self) -> None:
        try:
            while (update := self._next_update()) is not None:
                pause_seconds = self.sink.send(update)
                with self._changed:
                    self._sending = None
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._is_hurried, pause_seconds or 0)
            self.sink.close(max((self._close_by or 0) - time.monotonic(), 0))
        except SinkError as error:
            _log.warning("%s is turned off", self._guard.name, exc_info=True)
            self._say(log.redact(str(error)))

    def _next_update(self) -> Update | None:
        """Wait for something to send, and empty the queue into an update. None means that the sink should close."""
        with self._changed:
            self._changed.wait_for(lambda: self._has_queued() or self._close_by is not None)
            if not self._has_queued():
                return None
            update = Update(changes=tuple(self._changes), dropped_changes=self._dropped, snapshot=self._snapshot)
            self._changes.clear()
            self._dropped, self._snapshot, self._sending = 0, None, (update, time.monotonic())
            return update


def _create(module_name: str, context: SinkContext) -> Sink | None:
    """Import a module and call its `create`, if it has one. The import is in here so that the guard covers it."""
    create = getattr(importlib.import_module(module_name), "create", None)
    return create(context) if create is not None else None


def _figures(job: Job) -> dict[str, float]:
    by_name: dict[str, list[float]] = {}
    for record in job.rank_records:
        for name, value in (record.report.figures or {}).items():
            if value is not None and (name in by_name or len(by_name) < MAX_FIGURES):
                by_name.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in by_name.items()}


def _memory(job: Job) -> dict[str, int]:
    reports = [record.report for record in job.rank_records]
    by_use = {
        "trainer": [report.trainer.memory_bytes for report in reports if report.trainer],
        "workers": [report.workers.memory_bytes for report in reports if report.workers],
        "cuda_allocated": [report.allocator.allocated_bytes for report in reports if report.allocator],
        "cuda_peak": [report.allocator.peak_bytes for report in reports if report.allocator],
    }
    return {use: max(values) for use, values in by_use.items() if values}
