"""Announces findings on the console, in the log and to the sinks, and writes their evidence files."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.base.frames import Frame
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.detectors.store import MAX_FINDINGS, Change, FindingStore
from rankwatch.hub.requests.console_queue import ConsoleQueue
from rankwatch.hub.sinks.runner import Sinks
from rankwatch.runs import run_folder
from rankwatch.runs.recorder import Recorder
from rankwatch.schema.finding import Finding, Kind, Severity, State
from rankwatch.schema.stack_request import Stacks
from rankwatch.views import console

LINE_SECONDS = 6.0  # A new finding waits this long for its source line, so that it is printed once and whole.
MAX_REPRINTS = 3  # A finding is printed again as it gains detail, but not so often that it floods the console.
ANNOUNCED_FILE = "announced.json"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Told:
    """A finding as it was last announced: the fields in which a change is announced again."""

    state: State
    severity: Severity
    ranks: tuple[int, ...]
    where: Frame | None
    cause: str | None
    times: int  # How often it has been announced.

    @classmethod
    def of(cls, finding: Finding, times: int) -> "_Told":
        return cls(finding.state, finding.severity, finding.ranks, finding.where, finding.cause, times)

    def applied_to(self, finding: Finding) -> Finding:
        """The finding as it was when it was announced."""
        return replace(
            finding, state=self.state, severity=self.severity, ranks=self.ranks, where=self.where, cause=self.cause
        )


@dataclass(frozen=True)
class _Announced:
    """What has been announced, so that a restarted hub neither repeats nor loses anything.

    It is not part of the run folder's format.
    """

    told: dict[str, _Told] = field(default_factory=dict)
    lines: dict[str, str] = field(default_factory=dict)  # Console lines that no agent has printed, by id.
    undelivered: dict[str, frozenset[str]] = field(default_factory=dict)  # By sink, the findings that it hasn't sent.


class Announcer:
    def __init__(self, lines: ConsoleQueue, sinks: Sinks) -> None:
        self._lines, self._sinks = lines, sinks
        self._recorder: Recorder | None = None
        self._told: dict[str, _Told] = {}
        self._saved: _Announced | None = None
        self._run_id = 0.0
        self._stacks_saved: dict[str, object] = {}  # By hang, the stacks that its evidence file has.

    def record_in(self, recorder: Recorder, detectors: DetectorRunner, started_at: float) -> None:
        """Start writing to the run folder, and announce whatever an earlier hub saved there but didn't announce."""
        self._recorder, self._run_id = recorder, started_at
        filed = {finding.id for finding in detectors.findings.all if _exists(recorder, finding)}
        saved = None
        with suppress(InputError):
            saved = run_folder.read_json(recorder.path / ANNOUNCED_FILE, _Announced)
        if saved is None:  # Without notes, go by the evidence files, which are written on announcing.
            saved = _Announced(
                {finding.id: _Told.of(finding, 1) for finding in detectors.findings.all if finding.id in filed}
            )
        self._told = {
            finding.id: saved.told[finding.id] for finding in detectors.findings.all if finding.id in saved.told
        }
        self._lines.restore(saved.lines)
        for finding in detectors.findings.all:
            told = self._told.get(finding.id)
            if told is not None and finding.id not in filed:
                self._save(finding)
            if told is not None and told.state is finding.state:
                self._sinks.resend(finding, saved.undelivered)
            self.announce(detectors, finding, finding.opened_at, summed_up=False)

    def announce(self, detectors: DetectorRunner, finding: Finding, wall_time: float, *, summed_up: bool) -> bool:
        """Announce the finding if it is new, resolved, or changed in a way that matters. Returns whether it was."""
        told = self._told.get(finding.id)
        young = wall_time - finding.opened_at < LINE_SECONDS
        if told is None and young and detectors.sampling.is_awaited(finding) and not summed_up:
            return False
        is_back = told is not None and told.state is State.RESOLVED  # A fault that returns is told as a new one is.
        if is_back and finding.state is State.RESOLVED:
            return False
        change = Change(told.applied_to(finding) if told and not is_back else None, finding)
        text = console.news(change, str(self._recorder.path) if self._recorder else None)
        if text is None:
            return False
        times = told.times if told else 0
        self._told[finding.id] = _Told.of(finding, times + 1)
        event = "resolved" if finding.state is State.RESOLVED else "changed" if change.before else "opened"
        _log.info("%s %s (%s): %s", finding.id, event, finding.severity.value, finding.summary)
        self._sinks.announce(change)
        if finding.kind is not Kind.HANG or told is None:  # Saving a hang again would erase its stacks.
            self._save(finding)
        in_summary = summed_up and finding.state is State.OPEN and finding.severity is not Severity.INFO
        if (times <= MAX_REPRINTS or is_back or finding.state is State.RESOLVED) and not in_summary:
            self._lines.add(text, (self._run_id, finding.id, self._told[finding.id]))
        return True

    def save_notes(self) -> None:
        """Save what has been announced, if that has changed. Call it after the findings are saved."""
        notes = _Announced(dict(self._told), self._lines.waiting(), self._sinks.undelivered())
        if self._recorder is not None and notes != self._saved:
            self._saved = notes
            self._recorder.save(ANNOUNCED_FILE, msgspec.json.encode(notes))

    def add_stacks(self, hang: Finding, stacks: Stacks) -> None:
        """Put the stacks in a hang's evidence file."""
        if self._stacks_saved.get(hang.id) is not stacks:
            self._stacks_saved = {hang.id: stacks}
            self._save(replace(hang, evidence=hang.evidence | {"stacks": stacks.stacks, "missing": stacks.missing}))

    def forget(self, findings: FindingStore) -> None:
        """Remove the files of findings that the store has dropped."""
        if len(self._told) > MAX_FINDINGS:
            for forgotten in self._told.keys() - {finding.id for finding in findings.all}:
                del self._told[forgotten]
                if self._recorder is not None:
                    self._recorder.save(f"{forgotten}.json", None)

    def _save(self, finding: Finding) -> None:
        if self._recorder is not None:
            self._recorder.save(f"{finding.id}.json", run_folder.as_json(finding))


def _exists(recorder: Recorder, finding: Finding) -> bool:
    with suppress(OSError):
        return (recorder.path / f"{finding.id}.json").exists()
    return False
