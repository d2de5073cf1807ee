"""The hub's work: take reports, judge the job, tell the console, and record it all."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from rankwatch.detectors.book import Book, Change
from rankwatch.detectors.job import Job
from rankwatch.hub import run_folder
from rankwatch.hub.recorder import Recorder
from rankwatch.hub.resume import Resume
from rankwatch.hub.step_log import Entry
from rankwatch.hub.webhook import Webhook
from rankwatch.schema.errors import InputError
from rankwatch.schema.finding import Finding, State
from rankwatch.schema.overview import Gauges
from rankwatch.schema.report import NodeReport, Reply
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.schema.status import JobPhase, Status
from rankwatch.schema.text import line
from rankwatch.views import console, metrics
from rankwatch.views.gauges import GaugeKeeper
from rankwatch.views.status import status_of
from rankwatch.views.trend import Trend

SAVE_SECONDS = 2.0  # What a kill can cost the run folder. A finding is saved at once.
SAVE_SECONDS_PER_RANK = 0.002  # So that saving takes the same share of a core in a job of any size.
GREET_SECONDS = 15.0  # The first line waits this long for each rank's device, which its first step shows.
OTHER_NODES_SECONDS = 3.0  # After rank 0's node has ended, how long the summary waits for the others.
FLUSH_SECONDS = 2.0
LINE_SECONDS = 5.0
MAX_REPRINTS = 3  # Of one finding, as it gains detail.
MAX_LINES = 200


class Hub:
    def __init__(self, settings: Settings, run: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.run = run
        self.job = Job(settings)
        self.book = Book()
        self.url: str | None = None
        self.started_at = time.time()
        self.scraped = False
        self.watched_at: float | None = None  # When the page or `top` last asked.
        self.trend, self.gauges = Trend(), GaugeKeeper()
        self.webhook = Webhook(settings.webhook, run, self.say) if settings.webhook else None
        self.ended_at: float | None = None  # When the summary was sent and every launcher had gone.
        self.heard_at = clock()
        self._clock = clock
        self._recorder: Recorder | None = None
        self._lines: deque[str] = deque(maxlen=MAX_LINES)
        self._printed: dict[str, tuple[Finding, int]] = {}  # As it was last printed, and how often.
        self._greet_at: float | None = clock() + GREET_SECONDS
        self._save_at = 0.0
        self._console_ended_at: float | None = None
        self._summed_up = False

    def say(self, message: str) -> None:
        self._lines.append(line(message))

    def record_in(self, path: Path) -> None:
        """Keep the run folder, and take up what an earlier hub left in it."""
        self._recorder = Recorder(path, self.say)
        with suppress(InputError):
            saved = run_folder.open_run(path)
            self.book, self.started_at = Book(saved.findings), saved.status.started_at
            self._printed = {finding.id: (finding, 1) for finding in saved.findings}
            if resume := run_folder.read_json(path / run_folder.RESUME, Resume):
                resume.restore(self.job)
                self._greet_at = None if resume.greeted else self._greet_at
            self.gauges.resume(run_folder.read_json(path / run_folder.GAUGES, Gauges) or Gauges())

    def status(self, *, recent: bool | None = None) -> Status:
        recent = self.job.phase is JobPhase.RUNNING if recent is None else recent
        return status_of(self.job, run=self.run, started_at=self.started_at, now=time.time(), recent=recent)

    def scrape(self) -> bytes:
        self.scraped = True
        return metrics.render(self.job, self.book.findings, run=self.run, wall_time=time.time())

    async def receive(self, report: NodeReport) -> Reply:
        now = self.heard_at = self._clock()
        needs_info = self.job.apply(report, now)
        sample = self.book.sampling.requests([rank.rank for rank in report.ranks])
        if not report.has_console:
            return Reply(needs_info=needs_info, sample=sample)
        self._console_ended_at = (self._console_ended_at or now) if report.ended else None
        if not needs_info and (report.ended or not all(rank.alive for rank in report.ranks)):
            await self.consider_ending()
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        return Reply(console=tuple(lines), needs_info=needs_info, sample=sample, concluded=self.ended_at is not None)

    def tick(self, *, final: bool = False) -> None:
        job, now, wall_time = self.job, self._clock(), time.time()
        rows = job.advance(now, final=final)
        self.trend.add(rows, wall_time)
        self.gauges.read(job, wall_time)
        self._greet(final=final)
        if self.ended_at is None:
            for change in self.book.judge(job, wall_time):
                self._announce(change)
        if self._recorder is not None:
            earlier = int(max((track.carried[Column.STEP] for track in job.tracks), default=0)) if rows else 0
            for row in rows:
                self._recorder.append(Entry.of(row, earlier, wall_time))
            if (now >= self._save_at and not self._summed_up) or final:
                self._save(self._recorder)

    async def consider_ending(self, *, abandoned: bool = False) -> None:
        """A job that finished is summed up at once. After a failure, the summary goes below the launcher's output."""
        job, now = self.job, self._clock()
        everyone = len(job.tracks) == job.world_size
        all_ended = everyone and bool(job.nodes) and all(node.report.ended for node in job.nodes.values())
        waited = self._console_ended_at is not None and now - self._console_ended_at > OTHER_NODES_SECONDS
        over = all_ended or waited or abandoned
        finished = everyone and job.phase is JobPhase.FINISHED and not any(t.report.alive for t in job.tracks)
        if not (over or finished):
            self._summed_up = False  # As after a restart.
        elif not self._summed_up:
            self._summed_up = True
            self.tick(final=True)
            if self._recorder is not None:
                await asyncio.to_thread(self._recorder.flush, FLUSH_SECONDS)
            self._lines.append(console.summary(self.status(recent=False), self.book.findings, self._shown_folder))
        if over and self.ended_at is None:
            self.ended_at = now

    @property
    def _shown_folder(self) -> str | None:
        return str(self._recorder.path) if self._recorder else None

    def _greet(self, *, final: bool) -> None:
        job = self.job
        if self._greet_at is None or not job.world_size:
            return
        ready = len(job.tracks) == job.world_size and all(track.info.device for track in job.tracks)
        if ready or final or job.now >= self._greet_at:
            self._greet_at = None
            self._lines.append(console.banner(job, self.run, self.url))

    def _announce(self, change: Change) -> None:
        """A new finding waits a moment for its source line, so that it is printed once and whole."""
        finding = change.after
        if change.before is None or finding.state is State.RESOLVED:
            self._save_at = 0.0
        printed, times = self._printed.get(finding.id, (None, 0))
        young = time.time() - finding.opened_at < LINE_SECONDS
        if printed is None and young and self.book.sampling.is_awaited(finding) and not self._summed_up:
            return
        text = console.news(Change(printed, finding), self._shown_folder)
        if text is None:
            return
        self._save_at = 0.0
        self._printed[finding.id] = finding, times + 1
        if self.webhook is not None:
            self.webhook.tell(finding)
        if self._recorder is not None:
            self._recorder.save(f"{finding.id}.json", run_folder.as_json(finding))
        if times <= MAX_REPRINTS or finding.state is State.RESOLVED:
            self._lines.append(text)

    def _save(self, recorder: Recorder) -> None:
        self._save_at = self.job.now + max(SAVE_SECONDS, SAVE_SECONDS_PER_RANK * self.job.world_size)
        findings = self.book.findings
        recorder.save(run_folder.FINDINGS, run_folder.as_json(run_folder.SavedFindings(tuple(findings))))
        recorder.save(run_folder.STATUS, msgspec.json.encode(self.status(recent=False)))
        recorder.save(run_folder.GAUGES, msgspec.json.encode(self.gauges.gauges(self.job)))
        resume = Resume.of(self.job, greeted=self._greet_at is None)
        recorder.save(run_folder.RESUME, msgspec.json.encode(resume))
        for forgotten in self._printed.keys() - {finding.id for finding in findings}:
            del self._printed[forgotten]
            recorder.save(f"{forgotten}.json", None)
