"""Divides a run's time, across all its attempts, into useful training and what was lost."""

import math
from collections.abc import Sequence

from rankwatch.base.text import encodable
from rankwatch.runs.launches import Launch
from rankwatch.schema.history import RUNNING, AttemptRecord, AttemptSummary, CheckpointAdvice, Lost, Origin, RunSummary
from rankwatch.schema.status import Outcome

# A run that has trained for less is a trial, or stops at a bug. That says nothing about how often the cluster fails.
MIN_ADVISED_SECONDS = 120.0
_BEGINNING = Origin()


def summarize(launches: Sequence[Launch]) -> RunSummary:
    """Sum up one run from its launches, oldest first."""
    pairs = [(launch, attempt) for launch in launches for attempt in launch.attempts]
    records = [attempt for _, attempt in pairs]
    sources = _sources(records)
    cuts = _cuts(records, sources)
    details: list[AttemptSummary] = []
    for index, (launch, _) in enumerate(pairs):
        details.append(_summarize_attempt(launch, records, index, sources[index], cuts.get(index)))
    useful = sum(each.useful_seconds for each in details)
    lost = {use.value: round(sum(each.lost_seconds[use.value] for each in details), 3) for use in Lost}
    whole, last = useful + sum(lost.values()), details[-1]
    return RunSummary(
        run=launches[-1].run,
        user=last.user,
        command=last.command,
        commit=last.commit,
        tags=last.tags,
        outcome=RUNNING if any(launch.is_running for launch in launches) else last.outcome,
        attempts=len(details),
        goodput_ratio=round(useful / whole, 4) if whole else None,
        lost_seconds=lost,
        useful_seconds=round(useful, 3),
        started_at=details[0].started_at,
        ended_at=max(each.ended_at for each in details),
        checkpoint_advice=_advise(records, details),
        attempt_details=tuple(details),
    )


def daly_interval(save_seconds: float, seconds_between_failures: float) -> float:
    """The training time between checkpoints that loses least: Young's formula, with Daly's higher-order terms."""
    ratio = save_seconds / (2 * seconds_between_failures)
    if ratio >= 1:
        return seconds_between_failures
    young = math.sqrt(2 * save_seconds * seconds_between_failures)
    return young * (1 + math.sqrt(ratio) / 3 + ratio / 9) - save_seconds


def _sources(records: Sequence[AttemptRecord]) -> list[int | None]:
    """For each attempt, the index of the one that it went on from: -1 for the beginning, and None if unknown."""
    indices: dict[str | None, int] = {None: -1}
    sources = []
    for index, record in enumerate(records):
        sources.append(indices.get(record.origin.attempt) if record.origin else None)
        indices[record.id] = index
    return sources


def _cuts(records: Sequence[AttemptRecord], sources: Sequence[int | None]) -> dict[int, Origin]:
    """By an attempt's index, the point after which its steps were redone.

    It follows the run back from its last attempt. Attempts that this path leaps over were redone whole. The exception
    is one that had finished before the run was started afresh: that work was not lost, and the path goes on from it.
    """
    cuts = {}
    index = len(records) - 1
    while index > 0:
        source, origin = sources[index], records[index].origin
        index -= 1
        if source is None or origin is None:
            continue
        while index > source and not (source < 0 and records[index].outcome is Outcome.FINISHED):
            cuts[index] = _BEGINNING
            index -= 1
        if index == source >= 0:
            cuts[index] = origin
    return cuts


def _summarize_attempt(
    launch: Launch, records: Sequence[AttemptRecord], index: int, source: int | None, cut: Origin | None
) -> AttemptSummary:
    record, following = records[index], records[index + 1] if index + 1 < len(records) else None
    is_running = launch.is_running and record is launch.attempts[-1]
    ended_at = max(record.ended_at, record.started_at)
    first_step_at = max(record.first_step_at or ended_at, record.started_at)
    trained_until = max(record.trained_until or ended_at, first_step_at)
    if not record.steps and record.outcome is Outcome.HUNG:
        first_step_at = trained_until = record.started_at
    ended_at, trained = max(ended_at, trained_until), trained_until - first_step_at

    hung = min(max(record.hung_seconds, 0.0), trained)
    saving = min(max(record.checkpoint_seconds, 0.0), trained - hung)
    stepping = trained - hung - saving
    redone_steps = min(max(record.steps - cut.step, 0), record.steps) if cut else 0
    if cut is None or not redone_steps:
        redone, kept_until = 0.0, trained_until
    elif cut.at is None:
        ratio = min(redone_steps / max(record.steps - 1, 1), 1.0)
        redone, kept_until = stepping * ratio, trained_until - trained * ratio
    else:
        kept_until = min(max(cut.at, first_step_at), trained_until)
        redone = min(max(trained_until - kept_until - cut.later_checkpoint_seconds, 0.0), stepping)
    # The waiting in steps that were redone is lost only once.
    waiting = min(max(record.waiting_seconds, 0.0), stepping) * (1 - redone / stepping) if stepping else 0.0

    if following is not None:
        idle_until = following.started_at
    elif record.outcome is Outcome.FINISHED or (is_running and record.outcome is not Outcome.HUNG):
        idle_until = trained_until  # What follows is its exit, or a step that has yet to end.
    else:
        idle_until = ended_at
    lost = {
        Lost.STARTUP: first_step_at - record.started_at,
        Lost.REDONE: redone,
        Lost.STOPPED: hung + max(idle_until - trained_until, 0.0),
        Lost.CHECKPOINT: saving,
        Lost.WAITING: waiting,
    }
    return AttemptSummary(
        number=index + 1,
        folder=encodable(str(launch.path)),
        outcome=RUNNING if is_running else record.outcome.value,
        end_was_seen=record.has_ended,
        user=launch.record.user,
        command=launch.record.command,
        commit=launch.record.commit,
        tags=launch.record.tags,
        world_size=record.world_size,
        steps=record.steps,
        resumed_attempt=0 if not index else None if source is None else source + 1,
        resumed_step=record.origin.step if record.origin and source is not None else None,
        redone_steps=redone_steps,
        started_at=record.started_at,
        first_step_at=first_step_at,
        kept_until=kept_until,
        trained_until=trained_until,
        ended_at=ended_at,
        useful_seconds=round(max(stepping - redone - waiting, 0.0), 3),
        lost_seconds={use.value: round(seconds, 3) for use, seconds in lost.items()},
    )


def _advise(records: Sequence[AttemptRecord], details: Sequence[AttemptSummary]) -> CheckpointAdvice | None:
    """The best time between checkpoints, for a run that has both failed and saved, and isn't too short to judge."""
    failures = sum(
        bool(each.steps) and (each.outcome in (Outcome.FAILED, Outcome.HUNG) or _was_preempted(each))
        for each in details
    )
    trained = sum(each.trained_until - each.first_step_at for each in details)
    saver = next((record for record in reversed(records) if (record.save_seconds or 0) > 0), None)
    if not failures or trained < MIN_ADVISED_SECONDS or saver is None or saver.save_seconds is None:
        return None
    interval = daly_interval(saver.save_seconds, trained / failures)
    stepping = trained - sum(record.checkpoint_seconds + record.hung_seconds for record in records)
    steps = sum(max(record.steps - 1, 0) for record in records)
    return CheckpointAdvice(
        failures=failures,
        seconds_between_failures=round(trained / failures, 3),
        save_seconds=round(saver.save_seconds, 6),
        current_seconds=next((each.save_every_seconds for each in reversed(records) if each.save_every_seconds), None),
        interval_seconds=round(interval, 3),
        interval_steps=max(round(interval * steps / stepping), 1) if steps and stepping > 0 else None,
    )


def _was_preempted(attempt: AttemptSummary) -> bool:
    """Whether a stop from outside cost steps. One that the script answered with a checkpoint is no failure."""
    return attempt.outcome == Outcome.CANCELLED and attempt.redone_steps > 0
