"""Keeps what rank 0 reports of its checkpoints, and finds the one that the current attempt resumed from."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.runs.launches import CHECKPOINTS, Launch, read_small
from rankwatch.runs.recorder import Recorder
from rankwatch.schema.checkpoints import FOLLOWED_STEPS, Checkpoint, CheckpointNotes
from rankwatch.schema.figures import LOSS
from rankwatch.schema.history import AttemptCheckpoints, AttemptRecord
from rankwatch.schema.status import Outcome
from rankwatch.state.job import Job
from rankwatch.state.lineage import Earlier, Resumption, beginning_of, find_origin
from rankwatch.state.rank_record import RankRecord

MAX_CHECKPOINTS = 128  # Of one attempt, at about 1 KB each. An older one is found only by the optimizer's count.
MAX_ATTEMPTS = 32  # The last ones whose checkpoints are kept. So are the first's, which shows how training began.
MIN_SAVE_RATIO = 0.1  # A save that is this much quicker than the slow ones holds samples or statistics.
KEPT_LOSSES = 12  # For each checkpoint: enough to show the noise, and few enough that the loss has hardly fallen.
FIRST_LOSS_STEPS = 50  # A later loss says little about the state that was loaded.

_log = logging.getLogger(__name__)


class CheckpointLog:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._recorder: Recorder | None = None
        self._earlier_records: list[AttemptRecord] = []  # Of earlier launches.
        self._earlier: dict[str, AttemptCheckpoints] = {}
        self._own: dict[str, AttemptCheckpoints] = {}
        self._taken: CheckpointNotes | None = None

    def record_in(self, recorder: Recorder, earlier: Sequence[Launch]) -> None:
        self._recorder, self._own = recorder, _read(recorder.path)
        self._earlier_records = [record for launch in earlier for record in launch.attempts]
        trained = [launch for launch in earlier if any(record.steps for record in launch.attempts)]
        for launch in (*trained[:1], *trained[1:][-MAX_ATTEMPTS:]):
            self._earlier |= _read(launch.path)

    def seconds_of(self, record: AttemptRecord) -> tuple[float, float]:
        """How long an attempt's saves took: all of them, and the one after its last step if there is one."""
        saves = self._own[record.id].checkpoints if record.id in self._own else ()
        return sum(each.seconds for each in saves), sum(each.seconds for each in saves if each.step >= record.steps)

    def take(
        self, job: Job, first: RankRecord, records: Sequence[AttemptRecord], process_started_at: float
    ) -> AttemptRecord | None:
        """Take rank 0's notes. Returns the last of `records` brought up to date, or None if the notes aren't new."""
        notes, record = first.info.checkpoints, records[-1]
        if notes is None or notes == self._taken:
            return None
        self._taken = notes
        before = self._own.get(record.id)
        by_step = {each.step: each for each in (*(before.checkpoints if before else ()), *notes.checkpoints)}
        kept = _thinned([each for each in by_step.values() if each.step > notes.start.step])
        losses = dict(before.losses) if before else {}
        for each in notes.checkpoints:  # The newest is reported again with the steps after it.
            if (each.step not in losses or each is notes.checkpoints[-1]) and (found := _losses_around(job, each.step)):
                losses[each.step] = found
        self._own[record.id] = AttemptCheckpoints(
            process_started_at=process_started_at,
            start=notes.start,
            checkpoints=kept,
            losses={each.step: losses[each.step] for each in kept if each.step in losses},
        )
        for old in list(self._own)[1:-MAX_ATTEMPTS]:
            del self._own[old]
        if self._recorder is not None:
            self._recorder.save(CHECKPOINTS, msgspec.json.encode(self._own))
        if before is None or before.start != notes.start or job.attempt.resumption is None:
            record = self._find_origin(job, [*self._earlier_records, *records], is_new=before is None)
        return _with_costs(record, kept)

    def follow_losses(self, job: Job) -> None:
        """Give `resume_mismatch` the attempt's first losses, as they arrive."""
        resumption = job.attempt.resumption
        if resumption is not None and len(resumption.losses_after) < FOLLOWED_STEPS:
            first = resumption.start.step + 1
            losses = _losses(job, first, first + FIRST_LOSS_STEPS)[:FOLLOWED_STEPS]
            job.attempt.resumption = replace(resumption, losses_after=losses)

    def _find_origin(self, job: Job, records: Sequence[AttemptRecord], *, is_new: bool) -> AttemptRecord:
        record, saves = records[-1], self._earlier | self._own
        earlier: list[Earlier] = [(each, saves[each.id]) for each in records[:-1] if each.id in saves]
        start = saves[record.id].start
        origin, checkpoint = find_origin(start, earlier)
        job.attempt.resumption = None
        ids = [each.id for each in records]
        if origin is not None and origin.attempt is not None and checkpoint is not None:
            number = ids.index(origin.attempt) + 1
            job.attempt.resumption = Resumption(
                start=start,
                checkpoint=checkpoint,
                beginning=beginning_of([each for each in earlier if each[0].id in ids[:number]]),
                attempt_number=number,
                has_same_size=records[number - 1].world_size == job.world_size,
                losses_before=saves[origin.attempt].losses.get(checkpoint.step, ()),
            )
        elif origin is not None and origin.attempt is None and is_new:
            last, its_saves = earlier[-1]
            if last.outcome is not Outcome.FINISHED and (saved := _full_saves(its_saves.checkpoints)):
                self._say(
                    f"attempt {len(records)} of this run trains from the beginning, though attempt "
                    f"{ids.index(last.id) + 1} saved a checkpoint after step {saved[-1].step:,}."
                )
        return replace(record, origin=origin)


def _losses(job: Job, first_step: int, last_step: int) -> tuple[float, ...]:
    """The job's losses in these steps of the current attempt. Short steps don't each have one."""
    curve, earlier = job.curves.by_name.get(LOSS, ()), job.attempt.earlier_steps
    return tuple(point.mean for point in curve if first_step <= point.step - earlier <= last_step)


def _losses_around(job: Job, step: int) -> tuple[float, ...]:
    """The last losses up to a checkpoint, and those of the steps after it, which a right resume repeats."""
    return _losses(job, 1, step + FOLLOWED_STEPS)[-KEPT_LOSSES:]


def _full_saves(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The saves that took long enough to hold the model, and not just samples or statistics."""
    seconds = sorted(each.seconds for each in checkpoints)
    slow = seconds[-2 if len(seconds) > 2 else -1] if seconds else 0.0  # The slowest may be a one-off, as the first is.
    return [each for each in checkpoints if each.seconds > MIN_SAVE_RATIO * slow]


def _thinned(checkpoints: list[Checkpoint]) -> tuple[Checkpoint, ...]:
    """At most `MAX_CHECKPOINTS`. Small saves go first, so that they don't push out the real ones. The newest stays."""
    if len(checkpoints) <= MAX_CHECKPOINTS:
        return tuple(checkpoints)
    full = {each.step for each in (*_full_saves(checkpoints), checkpoints[-1])}
    kept = sorted(checkpoints, key=lambda each: (each.step in full, each.step))[-MAX_CHECKPOINTS:]
    return tuple(sorted(kept, key=lambda each: each.step))


def _with_costs(record: AttemptRecord, checkpoints: Sequence[Checkpoint]) -> AttemptRecord:
    if not (saves := _full_saves(checkpoints)):
        return record
    gaps = [later.age_seconds - each.age_seconds - each.seconds for each, later in pairwise(saves)]
    every_seconds = max(median(gaps), 0.0) if gaps else None
    return replace(record, save_seconds=median(each.seconds for each in saves), save_every_seconds=every_seconds)


def _read(folder: Path) -> dict[str, AttemptCheckpoints]:
    try:
        return read_small(folder / CHECKPOINTS, dict[str, AttemptCheckpoints]) or {}
    except (InputError, OSError) as error:
        _log.warning("a resume from the checkpoints of %s can't be checked: %s", folder, error)
        return {}
