"""The hub's state and its main steps: take a report, run a tick, and end the run. serve.py calls them."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from rankwatch.advice.evidence import Evidence
from rankwatch.base.errors import InputError
from rankwatch.base.guard import Guard, StageGuard
from rankwatch.base.text import line
from rankwatch.detectors.liveness.hang_timeout import hang_timeout
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.detectors.store import FindingStore
from rankwatch.hub import conclusion
from rankwatch.hub.advice_cache import AdviceCache
from rankwatch.hub.announcer import Announcer
from rankwatch.hub.dated_steps import record_steps
from rankwatch.hub.history import RunHistory
from rankwatch.hub.pace import Pace, longest_gap
from rankwatch.hub.requests.abort import HANG_IGNORED, Abort, stuck_exit
from rankwatch.hub.requests.console_queue import ConsoleQueue
from rankwatch.hub.requests.profiles import Profiles
from rankwatch.hub.requests.stack_dumps import StackDumps
from rankwatch.hub.resume import Resume
from rankwatch.hub.saver import StateSaver
from rankwatch.hub.sinks.runner import Sinks
from rankwatch.hub.sinks.sink import SinkContext
from rankwatch.runs import run_folder
from rankwatch.runs.launches import ATTEMPTS
from rankwatch.runs.profile_files import ProfileFiles
from rankwatch.runs.recorder import Recorder
from rankwatch.schema.curves import SavedFigures
from rankwatch.schema.finding import Kind, Severity, State, first_of
from rankwatch.schema.overview import Gauges
from rankwatch.schema.report import REPORT_SECONDS, HubFacts, NodeReport, Reply, report_seconds
from rankwatch.schema.settings import Settings
from rankwatch.schema.status import JobEnding, JobPhase, Status
from rankwatch.state.gauges import GaugeHistory
from rankwatch.state.job import Job
from rankwatch.state.trend import Trend
from rankwatch.views import console, metrics
from rankwatch.views.node_series import NodeSeries
from rankwatch.views.run_metrics import RunFacts
from rankwatch.views.script_metrics import ScriptMetrics
from rankwatch.views.status import status_of

T = TypeVar("T")
GREET_SECONDS = 15.0  # The first line waits this long for each rank's device, which its first step shows.
SNAPSHOT_SLACK_SECONDS = 0.5  # A gap that ended just before a sink's snapshot was due would delay that by a whole gap.
FLUSH_SECONDS = 2.0  # The summary's wait for the disk. It must be less than an agent waits for a reply.

_log = logging.getLogger(__name__)


class Hub:
    def __init__(self, settings: Settings, run: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.run = run
        self.job = Job(settings)
        self.pace = Pace(clock)
        self.job.broker.on_ask = self.pace.end_gap
        self.findings = FindingStore()
        self.detectors = DetectorRunner(self.findings, say=self.say)
        self.url: str | None = None
        self.started_at = time.time()
        self.scraped = self.end_scraped = False
        self.lines = ConsoleQueue(self.job.broker)
        self.watched_at: float | None = None  # When the page or `top` last asked.
        self.trend, self.gauges = Trend(), GaugeHistory()
        self.sinks = Sinks(SinkContext(settings, run, self.say))
        self.ended_at: float | None = None  # When the summary was queued and every launcher had gone.
        self.received_signal: int | None = None  # A stop signal that the hub's process has just had.
        self.ending: JobEnding | None = None
        self.heard_at = clock()
        self.is_calm = False  # Set by each tick. While it is true, reports and ticks are less frequent.
        self._clock = clock
        self._node_series = NodeSeries(run)
        self.script_metrics = ScriptMetrics(self.job, run, self.say)
        self.recorder: Recorder | None = None
        self._announcer = Announcer(self.lines, self.sinks)
        self._greet_at: float | None = clock() + GREET_SECONDS
        self._saver: StateSaver | None = None
        self._end_watch = conclusion.EndWatch(self.job)
        self._summed_up = self._is_summing_up = False
        self._final_phase: JobPhase | None = None  # The phase that was last saved after the summary.
        self._abort = Abort(settings.abort_after)
        self.stack_dumps = StackDumps(self.job)
        self._stage = StageGuard(self.say)
        self._stacks_guard = Guard("the request for a hang's stacks", self.say)
        self._abort_guard = Guard("RANKWATCH_ABORT_AFTER", self.say)
        self._profiles_guard = Guard("the gathering of profiles", self.say)
        self._facts: HubFacts | None = None
        self.profiles = Profiles(self.job, self.say)
        self.advice = AdviceCache(self.job, clock, self.say)
        self.history = RunHistory(self.job, run, clock, self.say)
        self._history_guard = Guard("the record of attempts", self.say)

    def say(self, message: str) -> None:
        """Print a line on the job's console. Any thread may call this."""
        self._print(line(message))

    def record_in(self, path: Path) -> None:
        """Start writing to this run folder, and resume from whatever an earlier hub saved in it."""
        self.recorder = Recorder(path, self.say)
        self.profiles.files = ProfileFiles(self.recorder)
        files = {
            run_folder.FINDINGS: lambda: run_folder.as_json(run_folder.SavedFindings(tuple(self.findings.all))),
            run_folder.STATUS: lambda: msgspec.json.encode(self.status(recent=False)),
            ATTEMPTS: lambda: self.history.saved(self.ending, self.received_signal),
            run_folder.GAUGES: lambda: msgspec.json.encode(self.gauges.gauges(self.job)),
            run_folder.FIGURES: lambda: msgspec.json.encode(self.job.curves.saved(self.job.rank_records)),
            run_folder.LOSSES: lambda: msgspec.json.encode(Evidence.of(self.job)),
            run_folder.RESUME: lambda: msgspec.json.encode(
                Resume.of(self.job, greeted=self._greet_at is None, trend=self.trend.saved())
            ),
        }
        self._saver = StateSaver(self.recorder, files, self._stage)
        if findings := self._read_saved(path / run_folder.FINDINGS, run_folder.SavedFindings):
            self.findings.put(findings.findings)
        status = self._read_saved(path / run_folder.STATUS, Status)
        if began := status or self._read_saved(path / run_folder.MANIFEST, run_folder.Manifest):
            self.started_at = began.started_at
        if resume := self._read_saved(path / run_folder.RESUME, Resume):
            resume.restore(self.job, self._clock())
            self._greet_at = None if resume.greeted else self._greet_at
            if resume.trend is not None:
                self.trend.resume(resume.trend)
        self.job.curves.resume(self._read_saved(path / run_folder.FIGURES, SavedFigures) or SavedFigures())
        self.gauges.resume(self._read_saved(path / run_folder.GAUGES, Gauges) or Gauges())
        self.job.is_hung = first_of(Kind.HANG, self.findings.open) is not None
        with self._stage("reading the earlier attempts"):
            self.history.record_in(self.recorder)
        with self._stage("announcing the saved findings"):
            self._announcer.record_in(self.recorder, self.detectors, self.started_at)

    def status(self, *, recent: bool | None = None) -> Status:
        """The job's status, with recent rates or the whole run's. By default they are recent while the job runs."""
        recent = self.job.phase is JobPhase.RUNNING if recent is None else recent
        status = status_of(self.job, run=self.run, started_at=self.started_at, now=time.time(), recent=recent)
        return replace(status, ending=self.ending)

    def run_facts(self) -> RunFacts:
        """Who launched the run, and its attempts so far."""
        history = self.history
        return RunFacts(history.launch, self._history_guard.run(history.summary, self.ending), history.node_count)

    def scrape(self) -> bytes:
        """The body of `/metrics`."""
        self.scraped, self.end_scraped = True, self._summed_up
        findings, nodes, advice = self.findings.all, self._node_series, self.advice.current()
        own = metrics.render(
            self.job, findings, run=self.run, wall_time=time.time(), nodes=nodes, advice=advice, facts=self.run_facts()
        )
        return own + self.script_metrics.render()

    async def receive(self, report: NodeReport) -> Reply:
        """Apply an agent's report, and return the reply."""
        now = self.heard_at = self._clock()
        needs_info = self.job.apply(report, now)
        self.pace.note_report()
        if report.points and not needs_info:  # Otherwise they come again.
            attempt = self.job.attempt
            self.job.curves.add(report.points, attempt.earlier_steps, time.time(), now - attempt.started_at)
        self._history_guard.run(self.history.take, report, self.ending, self.received_signal)
        if report.script_metrics:
            self.script_metrics.take(report.agent, report.script_metrics)
        self._profiles_guard.run(self.profiles.take, report.captures)
        concluded = False
        if self._end_watch.is_console(report, now):
            ending = report.ended or not all(rank.alive for rank in report.ranks)
            if not needs_info and (ending or self._summed_up):
                await self.consider_ending()
            self.lines.send_to(report.agent)
            concluded = self.ended_at is not None and not self.lines.waiting()
        else:
            self.lines.withdraw_from(report.agent)
        job = self.job
        may_leave_gap = report.is_steady and not needs_info and job.broker.is_idle
        return Reply(
            needs_info=needs_info,
            resend_after_step=job.aligner.step if needs_info else 0,
            report_seconds=REPORT_SECONDS if needs_info else report_seconds(job.world_size, calm=self.is_calm),
            gap_seconds=self.pace.begin_gap() if may_leave_gap else 0.0,
            hardware_seconds=0 if needs_info or report.agent in job.awaited_agents else job.full_scan_seconds,
            hub=self._facts,
            requests=job.broker.requests_for(report.agent),
            tracker_update=self.sinks.for_ranks.take(report.agent) if report.is_tracked else b"",
            concluded=concluded,
        )

    def tick(self, *, final: bool = False) -> None:
        for _ in self.tick_in_stages(final=final):
            pass

    def tick_in_stages(self, *, final: bool = False) -> Iterator[None]:
        """Align new steps, run the detectors, feed the outputs and save.

        It yields between stages so that requests can be served, since a stage takes up to half a second in a large job.
        """
        job, now, wall_time = self.job, self._clock(), time.time()
        if job.has_withdrawn_steps:
            job.has_withdrawn_steps, self.trend = False, Trend()
            if self.recorder is not None:
                self.recorder.discard_after(job.attempt.earlier_steps)
        # The steps of a gap are judged together: the agent would have ended it for a fault that came and went.
        rows = job.advance(now, final=final, judge=None if self.pace.begin_tick() else self._judge)
        record_steps(rows, wall_time, self.trend, self.recorder, self._stage)
        with self._stage("charting memory and GPUs"):
            self.gauges.read(job, wall_time)
        with self._stage("printing the first line"):
            self._greet(final=final)
        yield
        self._judge()
        if final:
            with self._stage("working out how the job ended"):
                self.ending = conclusion.ending_of(job, self.findings.open, wall_time, self.received_signal)
        node = job.settings.node or socket.gethostname()
        self._facts = HubFacts(
            node=node, run=self.run, run_folder=self._shown_folder, hang_timeout_seconds=hang_timeout(job)
        )
        with self._stage("removing old findings"):
            self._announcer.forget(self.findings)
        yield
        with self._stage("updating the nodes' metrics"):
            self._node_series.refresh(job)
        self._profiles_guard.run(self.profiles.tick, final=final)
        self.is_calm = self._is_calm()
        with self._stage("updating the outputs"):
            self.sinks.tick(job, self.findings.all, lambda: self.status(recent=True), final=final)
        yield
        if final or (self._summed_up and job.phase is not self._final_phase):  # A node may end after the summary.
            self._final_phase, final = job.phase, True
            self.advice.expire()
        if self._saver is not None and (final or not self._summed_up):
            self._saver.tick(now, job.world_size, final=final, is_steady=self.pace.is_in_gap)
        self._save_notes()
        gap_seconds = longest_gap(job, self.findings.open) if self.is_calm and not self.lines.waiting() else 0.0
        self.pace.end_tick(min(gap_seconds, self.sinks.snapshot_seconds + SNAPSHOT_SLACK_SECONDS))
        yield

    async def consider_ending(self, *, abandoned: bool = False) -> None:
        """If the job has ended, run the last tick and queue the summary.

        A job that finished is summed up at once. After a failure the hub waits for the launchers to exit, so that the
        summary appears below their output.
        """
        if self._is_summing_up:
            return
        if abandoned:
            conclusion.mark_ranks_gone(self.job)
        over = abandoned or self._end_watch.is_over(self._clock())
        if not (over or self._end_watch.has_finished()):  # Running, perhaps again after a restart.
            self._summed_up, self.ending, self.ended_at = False, None, None
        elif not self._summed_up:
            self._summed_up = self._is_summing_up = True
            try:
                self.tick(final=True)
                processes = sorted(record.process for record in self.job.rank_records)
                text = self._summary()
                await self.flush()
                self._print(text, (self.started_at, processes))
            finally:
                self._is_summing_up = False
        if over and self.ended_at is None:
            self.ended_at = self._clock()

    async def flush(self) -> None:
        """Wait a moment for the run folder and the sinks' files to be written."""
        writers = [writer for writer in (self.recorder, self.sinks) if writer is not None]
        await asyncio.gather(*(asyncio.to_thread(writer.flush, FLUSH_SECONDS) for writer in writers))

    async def close(self) -> None:
        """Send and save what is left, before the process exits. The job may still be running."""
        if self._saver is not None and not self._summed_up:
            self._saver.tick(self._clock(), self.job.world_size, final=True)
        await asyncio.to_thread(self.sinks.close)
        self._save_notes()
        if self.recorder is not None:
            await asyncio.to_thread(self.recorder.flush, FLUSH_SECONDS)

    @property
    def _shown_folder(self) -> str | None:
        return str(self.recorder.path) if self.recorder else None

    def _read_saved(self, path: Path, kind: type[T]) -> T | None:
        """Read a file that an earlier hub saved. Returns None if it is missing or can't be read."""
        try:
            return run_folder.read_json(path, kind)
        except InputError as error:
            _log.warning("%s", error)
            self.say(f"can't read the {path.name} that an earlier hub saved, so this hub goes on without it.")
            return None

    def _save_notes(self) -> None:
        with self._stage("saving what was announced"):
            self._announcer.save_notes()

    def _summary(self) -> str:
        """The job's summary. If that can't be built, its open findings alone, since they may not have been printed."""
        with self._stage("summing up the job"):
            status, advice = self.status(recent=False), self.advice.current()
            return console.summary(status, self.findings.all, self._shown_folder, advice)
        blocks = (console.finding_block(finding, self._shown_folder) for finding in self.findings.open)
        return "\n".join([line(f"{self.run} has ended."), *blocks])

    def _print(self, text: str, identity: object = None) -> None:
        _log.info("%s", text)
        self.lines.add(text, identity)
        self.pace.end_gap()

    def _is_calm(self) -> bool:
        """Whether the job is training with no open warning, and no request to an agent is pending."""
        job = self.job
        is_training = bool(len(job.step_times)) and not job.rank_exits
        has_warning = any(finding.severity is not Severity.INFO for finding in self.findings.open)
        return is_training and job.broker.is_idle and not (has_warning or self._greet_at)

    def _judge(self) -> None:
        """Run the detectors, and announce what has changed."""
        if self.ended_at is None:
            self.job.attempt.awaits_snapshots = bool(self._stacks_guard.run(self.stack_dumps.follow_hang))
            for change in self.detectors.judge(self.job, time.time()):
                finding, told = change.after, False
                with self._stage(f"announcing a {finding.kind.value} finding"):
                    told = self._announcer.announce(self.detectors, finding, time.time(), summed_up=self._summed_up)
                if self._saver is not None and (told or change.before is None or finding.state is State.RESOLVED):
                    self._saver.hurry()
            self._tend_hang()

    def _greet(self, *, final: bool) -> None:
        """Print the first console line, once every rank's device is known or the wait for that is over."""
        job = self.job
        if self._greet_at is None or not job.world_size:
            return
        ready = len(job.rank_records) == job.world_size and all(record.info.device for record in job.rank_records)
        if ready or final or job.now >= self._greet_at:
            self._greet_at = None
            self._print(console.banner(job, self.run, self.url), (self.started_at, "banner"))
            if job.settings.abort_after is not None and Kind.HANG in job.settings.ignore:
                self._print(line(HANG_IGNORED), (self.started_at, HANG_IGNORED))

    def _tend_hang(self) -> None:
        """Put an open hang's stacks in its evidence file, and abort the job if RANKWATCH_ABORT_AFTER has passed."""
        job = self.job
        finding = conclusion.current_hang(job, self.findings.open)
        job.is_hung = finding is not None
        if finding is not None and self.stack_dumps.of_hang is not None:
            self._announcer.add_stacks(finding, self.stack_dumps.of_hang)
        finding = finding or stuck_exit(job, self.findings.open)
        is_saved = not job.attempt.awaits_snapshots and (self.recorder is None or self.recorder.is_idle())
        if text := self._abort_guard.run(self._abort.consider, job, finding, evidence_is_saved=is_saved):
            self.say(text)
