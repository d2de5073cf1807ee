"""Tells the console and the webhook of findings, and keeps their evidence files."""

from collections.abc import Callable
from dataclasses import replace

from rankwatch.detectors.book import MAX_FINDINGS, Book, Change
from rankwatch.detectors.job import Job
from rankwatch.hub import run_folder
from rankwatch.hub.recorder import Recorder
from rankwatch.hub.webhook import Webhook
from rankwatch.schema.finding import Finding, Kind, Severity, State
from rankwatch.views import console

LINE_SECONDS = 6.0  # A new finding waits this long for its source line, so that it is printed once and whole.
MAX_REPRINTS = 3  # Of one finding, as it gains detail.


class Announcer:
    def __init__(self, write: Callable[[str], None], webhook: Webhook | None) -> None:
        self._write, self._webhook = write, webhook
        self._recorder: Recorder | None = None
        self._printed: dict[str, tuple[Finding, int]] = {}  # As it was last printed, and how often.
        self._stacks_saved: dict[str, object] = {}  # By hang, the stacks that its evidence file has.

    def record_in(self, recorder: Recorder, known: list[Finding]) -> None:
        """`known` are the findings that an earlier hub has told of."""
        self._recorder, self._printed = recorder, {finding.id: (finding, 1) for finding in known}

    def announce(self, book: Book, finding: Finding, wall_time: float, *, summed_up: bool) -> bool:
        """Returns whether there was any news."""
        printed, times = self._printed.get(finding.id, (None, 0))
        young = wall_time - finding.opened_at < LINE_SECONDS
        if printed is None and young and book.sampling.is_awaited(finding) and not summed_up:
            return False
        text = console.news(Change(printed, finding), str(self._recorder.path) if self._recorder else None)
        if text is None:
            return False
        self._printed[finding.id] = finding, times + 1
        if self._webhook is not None:
            self._webhook.tell(finding)
        if finding.kind is not Kind.HANG or printed is None:  # A hang's file keeps the stacks that it was given.
            self._save(finding)
        in_summary = summed_up and finding.state is State.OPEN and finding.severity is not Severity.INFO
        if (times <= MAX_REPRINTS or finding.state is State.RESOLVED) and not in_summary:
            self._write(text)
        return True

    def add_stacks(self, hang: Finding, job: Job) -> None:
        if job.inquiries.sightings and self._stacks_saved.get(hang.id) is not job.inquiries.stacks:
            self._stacks_saved = {hang.id: job.inquiries.stacks}
            stacks = job.inquiries.last_stacks(job.world_size)
            self._save(replace(hang, evidence=hang.evidence | {"stacks": stacks.stacks, "missing": stacks.missing}))

    def forget(self, book: Book) -> None:
        """Remove the files of findings that the book has dropped."""
        if len(self._printed) > MAX_FINDINGS:
            for forgotten in self._printed.keys() - {finding.id for finding in book.findings}:
                del self._printed[forgotten]
                if self._recorder is not None:
                    self._recorder.save(f"{forgotten}.json", None)

    def _save(self, finding: Finding) -> None:
        if self._recorder is not None:
            self._recorder.save(f"{finding.id}.json", run_folder.as_json(finding))
