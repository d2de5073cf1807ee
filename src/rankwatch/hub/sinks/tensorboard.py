"""Writes the job's figures and findings to TensorBoard's event files."""

import re
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from rankwatch.hub.sinks.sink import Sink, SinkContext, SinkError, Snapshot, Update
from rankwatch.schema.finding import Finding, Severity, State
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.views.console import finding_block

# The time between points grows with the run, so that a short one has a curve and a month's file stays near 50 MB.
MIN_SECONDS, MAX_SECONDS, SHARE_OF_RUN = 1.0, 60.0, 0.002
MAX_RATES = 16  # Each parameter group's learning rate is a chart, and some optimizers have hundreds of groups.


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
        run_seconds = status.updated_at - status.started_at
        self.snapshot_seconds = min(max(SHARE_OF_RUN * run_seconds, MIN_SECONDS), MAX_SECONDS)
        scalars, texts = _scalars(snapshot), self._changed_texts(snapshot.findings)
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


def _scalars(snapshot: Snapshot) -> dict[str, float]:
    """The known figures, by tag."""
    status = snapshot.status
    ranks, whole = status.ranks, status.throughput
    found = {
        "throughput/samples_per_second": status.samples_per_second,
        "throughput/tokens_per_second": status.tokens_per_second,
        "throughput/step_seconds": _mean(rank.step_seconds for rank in ranks),
    }
    if whole is not None:
        found["throughput/mfu_ratio"] = whole.mfu_ratio
        for unit, rate in (("samples", whole.samples_per_second), ("tokens", whole.tokens_per_second)):
            found[f"throughput/total_{unit}_per_second"] = rate.total if rate else None
            found[f"throughput/training_{unit}_per_second"] = rate.training if rate else None
    for phase in STEP_PHASES:
        found[f"phase_seconds/{phase.value}"] = _mean(rank.phase_seconds.get(phase.value) for rank in ranks)
    for group in ranks[0].learning_rates[:MAX_RATES] if ranks else ():
        found[f"learning_rate/{group.optimizer}/{group.group}"] = group.value
    found |= {f"memory/{use}_bytes": most for use, most in snapshot.memory_bytes.items()}
    opened = [finding.severity for finding in snapshot.findings if finding.state is State.OPEN]
    found |= {f"findings/open_{severity.value}": opened.count(severity) for severity in Severity}
    return {tag: value for tag, value in found.items() if value is not None}


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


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
