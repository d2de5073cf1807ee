"""Keeps the record of this launch's attempts, and knows those of the run's earlier launches."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import msgspec

from rankwatch.hub.checkpoint_log import CheckpointLog
from rankwatch.hub.launch_folder import runs_named
from rankwatch.runs import run_folder
from rankwatch.runs.goodput import summarize
from rankwatch.runs.launches import ATTEMPTS, LAUNCH, Launch, read_small
from rankwatch.runs.recorder import Recorder
from rankwatch.schema.ending import WARNINGS
from rankwatch.schema.history import AttemptRecord, LaunchRecord, RunSummary, SavedAttempts
from rankwatch.schema.hub_files import NamedBy
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import NodeReport
from rankwatch.schema.script_facts import observed_ranks
from rankwatch.schema.slot import Column
from rankwatch.schema.status import JobEnding, Outcome
from rankwatch.state.attempt import Attempt
from rankwatch.state.job import Job
from rankwatch.state.rank_exit import ExitKind
from rankwatch.state.rank_record import RankRecord
from rankwatch.state.window import column

# For this long after it starts, a launch saves its attempts at every report of rank 0. The few seconds that a kill
# otherwise loses would be a large share of so short a launch.
YOUNG_SECONDS = 300.0
MAX_ATTEMPTS = 1000  # Of one launch. Older ones are forgotten, since the whole list is saved every few seconds.
_CHECKPOINT, _EVAL = column(Phase.CHECKPOINT), column(Phase.EVAL)
# A rank that doesn't save or evaluate waits for one that does. So the time lost to waiting is the sum of these four
# phases, less the time in which some rank saved or evaluated.
_NOT_TRAINING = [column(Phase.DATA), column(Phase.WAIT), _CHECKPOINT, _EVAL]


class RunHistory:
    """Builds attempts.json. It reads only a few ranks of each attempt, so it costs the same in a job of any size."""

    def __init__(self, job: Job, run: str, clock: Callable[[], float], say: Callable[[str], None]) -> None:
        self.launch = LaunchRecord(tags=dict(job.settings.tags))
        self.locked_on: str | None = None
        self._job, self._run, self._clock = job, run, clock
        self._offset, self._young_until = time.time() - clock(), clock() + YOUNG_SECONDS
        self._recorder: Recorder | None = None
        self._earlier: list[Launch] = []
        self._records: list[AttemptRecord] = []
        self._followed: dict[int, Attempt] = {}  # By index into `_records`: the current attempt, and the one before.
        self._nodes: dict[str, None] = {}
        self._first_step_waits: dict[int, float] = {}  # By rank, in the current attempt.
        self._hang: tuple[int, float] | None = None  # The step after which an open hang began, and its length so far.
        self._checkpoints = CheckpointLog(say)

    @property
    def node_count(self) -> int:
        return len(self._nodes)

    def record_in(self, recorder: Recorder) -> None:
        """Read what an earlier hub saved in this folder, and the run's earlier launches beside it."""
        self._recorder, path = recorder, recorder.path
        self.launch = read_small(path / LAUNCH, LaunchRecord) or self.launch
        self._nodes = dict.fromkeys(self.launch.nodes)
        saved = read_small(path / ATTEMPTS, SavedAttempts)
        self._records = list(saved.attempts) if saved else []
        slurm = self.launch.slurm if self.launch.named_by == NamedBy.SLURM else None
        # On NFS the folder may belong to another user than this process. A run's folders all have one owner.
        for run in runs_named(path.parent, slurm.job if slurm else self._run, all_users=True):
            if path in (paths := [launch.path for launch in run]):
                self._earlier = [replace(launch, is_running=False) for launch in run[: paths.index(path)]]
        self._checkpoints.record_in(recorder, self._earlier)
        recorder.save(ATTEMPTS, self._encoded())

    def take(self, report: NodeReport, ending: JobEnding | None, received: int | None) -> None:
        """Note a report that the job has just applied. `received` is a recent stop signal to the hub's process."""
        if report.ranks:
            self._nodes.setdefault(report.node)
        self._follow()
        if not self._job.aligner.step:
            self._note_first_steps(report)
        if report.has_console and ending is None:
            has_news = self._follow_checkpoints()
            if self._recorder is not None and (has_news or self._clock() < self._young_until):
                self._recorder.save(ATTEMPTS, self.saved(ending, received))

    def saved(self, ending: JobEnding | None, received: int | None) -> bytes:
        """The content of attempts.json, as of now."""
        self._refresh(ending, received)
        if self._recorder is not None and len(self._nodes) > len(self.launch.nodes):
            self.launch = replace(self.launch, nodes=tuple(self._nodes))
            self._recorder.save(LAUNCH, run_folder.as_json(self.launch))
        return self._encoded()

    def summary(self, ending: JobEnding | None) -> RunSummary | None:
        """The whole run so far, or None until a rank has reported."""
        self._refresh(ending, None)
        if not self._records:
            return None
        path, attempts = self._recorder.path if self._recorder else Path(), tuple(self._records)
        own = Launch(path=path, run=self._run, record=self.launch, attempts=attempts, is_running=ending is None)
        return summarize([*self._earlier, own])

    def _encoded(self) -> bytes:
        attempts = tuple(self._records[-MAX_ATTEMPTS:])
        return msgspec.json.encode(SavedAttempts(updated_at=time.time(), locked_on=self.locked_on, attempts=attempts))

    def _follow(self) -> None:
        """Start a record if the job has begun another attempt."""
        attempt, last = self._job.attempt, len(self._records) - 1
        if attempt is self._followed.get(last) or not attempt.ranks:
            return
        # A restarted hub goes on with the saved attempt. And a rank may first be put in the attempt before its own.
        if last >= 0 and self._records[last].id in map(_id_of, attempt.ranks.values()):
            self._followed[last] = attempt
            return
        first = next(iter(attempt.ranks.values()))
        started_at = attempt.started_at + self._offset
        if last < 0:
            started_at = min(started_at, self.launch.launched_at or started_at)
        else:
            self._close(last, started_at)
        self._followed = {last: self._followed[last]} if last in self._followed else {}
        self._followed[last + 1], self._first_step_waits, self._hang = attempt, {}, None
        self._records.append(
            AttemptRecord(id=_id_of(first), started_at=started_at, ended_at=started_at, outcome=Outcome.FAILED)
        )

    def _close(self, index: int, next_started_at: float) -> None:
        """End an attempt that the launcher has replaced. The exits that explain why may be reported only later."""
        record = self._records[index]
        if (attempt := self._followed.get(index)) is not None:
            record = self._measured(record, attempt)
            kinds = {end.kind for end in attempt.rank_exits.values()}
            is_hung = attempt.is_hung or any(end.in_hang for end in attempt.rank_exits.values())
            was_stopped = kinds == {ExitKind.STOPPED} and len(attempt.rank_exits) >= attempt.world_size
            outcome = Outcome.HUNG if is_hung else Outcome.CANCELLED if was_stopped else Outcome.FAILED
            record = replace(record, outcome=Outcome.FINISHED if kinds == {ExitKind.FINISHED} else outcome)
        self._records[index] = replace(record, has_ended=True, ended_at=min(record.ended_at, next_started_at))

    def _note_first_steps(self, report: NodeReport) -> None:
        """Note when the attempt's first step ended. That step compiles and warms up, so it counts as start-up."""
        attempt = self._job.attempt
        for rank in report.ranks:
            known, totals = attempt.ranks.get(rank.rank), rank.records[0].totals if rank.records else None
            if not (known and totals and totals[Column.STEP] == 1 and known.is_process(report.agent, rank)):
                continue
            if not known.report.steps:  # They were steps of inference, in a job that trains.
                continue
            record = self._records[-1]
            if record.first_step_at is None:
                since = (rank.newest or rank.records[-1]).totals[Column.SECONDS] - totals[Column.SECONDS]
                record = replace(record, first_step_at=known.seen_at - rank.step_age_seconds - since + self._offset)
            if rank.rank in observed_ranks(attempt.world_size):
                self._first_step_waits[rank.rank] = sum(totals[index] for index in _NOT_TRAINING)
                record = replace(record, first_step_waiting_seconds=fmean(self._first_step_waits.values()))
            self._records[-1] = record

    def _follow_checkpoints(self) -> bool:
        """Take what rank 0 has noted of its start and its checkpoints. Returns whether there was anything new."""
        job = self._job
        if not self._records or (first := job.ranks.get(0)) is None or not first.is_described:
            return False
        record = self._checkpoints.take(job, first, self._records, first.started_at + self._offset)
        self._checkpoints.follow_losses(job)
        if record is not None:
            self._records[-1] = record
        return record is not None

    def _refresh(self, ending: JobEnding | None, received: int | None) -> None:
        self._follow()
        last, attempt = len(self._records) - 1, self._job.attempt
        if attempt is not self._followed.get(last):
            return
        if last - 1 in self._followed:
            self._close(last - 1, self._records[last].started_at)
            if self._records[last].steps:
                del self._followed[last - 1]
        self._follow_checkpoints()
        record = self._count_hang(self._measured(self._records[last], attempt), attempt)
        if ending is not None:
            outcome = ending.outcome
        elif attempt.is_hung:
            outcome = Outcome.HUNG
        elif received is not None and received not in WARNINGS:
            outcome = Outcome.CANCELLED
        elif all(each.report.state is RankState.FINISHED for each in _sample(attempt)):
            outcome = Outcome.FINISHED
        else:
            outcome = Outcome.FAILED
        self._records[last] = replace(record, outcome=outcome, has_ended=ending is not None)

    def _measured(self, record: AttemptRecord, attempt: Attempt) -> AttemptRecord:
        """The record with the attempt's steps and times brought up to date."""
        ranks = [each for each in _sample(attempt) if each.is_described]
        if not ranks:  # A restarted hub has yet to hear from them.
            return record
        steps = max(each.report.steps for each in ranks)
        # An agent goes on reporting a rank that has exited, so its end is taken only once.
        ends = [attempt.rank_exits[each.rank].at if each.rank in attempt.rank_exits else each.seen_at for each in ranks]
        record = replace(record, world_size=attempt.world_size, steps=steps, ended_at=max(ends) + self._offset)
        if not steps:
            return replace(record, first_step_at=None, trained_until=None)
        stepped = [each for each in ranks if each.report.steps]
        stepped_at = max(each.seen_at - each.report.step_age_seconds for each in stepped) + self._offset
        if record.first_step_at is None:  # Its report was lost, as in a long outage.
            seconds = max(each.latest.item(Column.SECONDS) for each in stepped)
            record = replace(record, first_step_at=stepped_at - seconds * (steps - 1) / steps)
        saved_seconds, last_save_seconds = self._checkpoints.seconds_of(record)
        record = replace(record, trained_until=stepped_at + last_save_seconds)
        timed = [each.latest for each in stepped if each.latest.item(Column.TIMED_STEPS)]
        if not timed or attempt.is_hung:  # A rank that is stopped in a hang adds the hang to its totals as it exits.
            return record
        rows = [totals * (totals.item(Column.STEP) / totals.item(Column.TIMED_STEPS)) for totals in timed]
        saving, evaluating = (max(row.item(index) for row in rows) for index in (_CHECKPOINT, _EVAL))
        waiting = fmean(float(row[_NOT_TRAINING].sum()) for row in rows) - saving - evaluating
        waiting -= record.first_step_waiting_seconds + record.hung_seconds
        return replace(record, checkpoint_seconds=max(saving, saved_seconds), waiting_seconds=max(waiting, 0.0))

    def _count_hang(self, record: AttemptRecord, attempt: Attempt) -> AttemptRecord:
        """Add a hang to the record once the job has trained on. One that lasts is the time after the last step."""
        if self._hang is not None and record.steps > self._hang[0]:
            record, self._hang = replace(record, hung_seconds=record.hung_seconds + self._hang[1]), None
        elif attempt.is_hung and record.trained_until is not None:
            self._hang = record.steps, record.ended_at - record.trained_until
        return record


def _sample(attempt: Attempt) -> list[RankRecord]:
    """A few of the attempt's ranks, spread evenly."""
    ranks = attempt.ranks
    return [ranks[rank] for rank in observed_ranks(attempt.world_size) if rank in ranks] or [*ranks.values()][:1]


def _id_of(record: RankRecord) -> str:
    return "-".join(map(str, record.process))
