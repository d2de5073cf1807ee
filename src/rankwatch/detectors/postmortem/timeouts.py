"""`hang` from console logs. The ranks that time out are the victims, and the culprit is the rank that doesn't."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from rankwatch.base.frames import Frame
from rankwatch.base.text import duration, name_ranks, plural
from rankwatch.detectors.liveness.hang_words import LISTED, Culprit, hang_finding, in_call, stuck_device
from rankwatch.detectors.liveness.waits import Cause, Position, WaitAnalysis, analyse_waits
from rankwatch.detectors.postmortem.signs import Signs
from rankwatch.detectors.postmortem.words import ALL_LOGS_ADVICE, NEXT_TIME, placed, root_cause_row
from rankwatch.detectors.words import first_line, line_row
from rankwatch.schema.finding import Finding
from rankwatch.schema.flight import Call, Flight
from rankwatch.schema.logs import DEFAULT_GROUP, Raised, Waited
from rankwatch.state.rank_exit import ExitKind

# Ranks in other process groups time out later, if the launcher lets them. So there, silence singles out only a few.
SUBGROUP_ABSENT_SHARE = 1 / 3
_TRANSFERS = ("send", "recv", "coalesced")  # Their sequence numbers can't be compared between ranks.
_SAME_SIZE = ("all_reduce", "broadcast")
_BARRIER = re.compile(r"Ranks? ((?:\d{1,5}, )*\d{1,5}) failed to pass monitoredBarrier")
_MILLISECONDS = re.compile(r"(?:waiting|after|in) (\d{1,12}) ?ms")
_DUMP_ADVICE = (
    "Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and analyze the dumps with the log. "
    "Or run the job with RANKWATCH_AUTO=1."
)


@dataclass
class _Wait:
    """All that the lines of one rank say of its wait."""

    timeout: Waited | None = None  # The first line that names a collective.
    group: str | None = None  # That collective's.
    counts: Waited | None = None  # How far it had got in the default group.
    where: Frame | None = None
    is_waiting: bool = False


def hang(signs: Signs) -> Finding:
    attempt, waits = signs.attempt, _waits(signs)
    waiting = {rank: wait for rank, wait in waits.items() if wait.is_waiting}
    named = [(rank, wait.timeout, wait.group) for rank, wait in waiting.items() if wait.timeout]
    is_one_group = len({group for *_, group in named} - {None}) <= 1 and all(
        timeout.group_rank in (None, rank) for rank, timeout, _ in named
    )
    is_default = is_one_group and all(group in (None, DEFAULT_GROUP) for *_, group in named)
    heard = sorted(attempt.heard)
    positions = [_position(rank, waits.get(rank, _Wait()), is_one_group, is_default) for rank in heard]
    unheard = attempt.unheard()
    analysis = analyse_waits(positions, {DEFAULT_GROUP: sum(bool(each.flight) for each in positions)}, unheard)
    analysis, doubt = _weigh_silence(signs, analysis, waits, is_one_group)

    seconds = _timeout_seconds(signs)
    count = len({event.writer.rank for event in signs.timeouts} - {None})
    who = f"{plural(count, 'rank')} of {attempt.world_size:,}" if count else "ranks"
    summary = f"{who} timed out" + (f" after {duration(seconds)} in a collective," if seconds else " in a collective,")
    finding = hang_finding(
        analysis,
        _culprits(signs, analysis),
        summary=summary if signs.timeouts else "NCCL's watchdog reported a hang,",
        locate=attempt.locate,
        waiting_in={rank: _call_text(wait) for rank, wait in waiting.items()},
        seconds=seconds,
    )
    calls = {_call_text(wait) for wait in waiting.values() if wait.timeout}
    if analysis.cause is Cause.TRANSPORT and (len(calls) != 1 or not is_one_group or not all(n[1].name for n in named)):
        doubt = "Every rank was waiting, and the log doesn't show whether all were in the same collective."
    rows = [*finding.details, *_lines_of(waiting), *root_cause_row(signs, analysis.late)]
    if unheard and not set(unheard) & set(analysis.late):
        rows.append(("missing", f"the output of {name_ranks(unheard)}"))
    if doubt is None and analysis.cause is Cause.TRANSPORT and not any(log.world_size for log in attempt.logs.values()):
        more = f"If the job had more than these {attempt.world_size:,} ranks, the culprit is among the others."
        if attempt.launches:
            rows.append(("missing", more))
        else:
            doubt = f"The log doesn't say how many ranks there were. {more}"
    if doubt is not None:
        rows.append(("missing", doubt))
        finding = replace(finding, cause=None, advice=f"{ALL_LOGS_ADVICE} {NEXT_TIME}" if unheard else _DUMP_ADVICE)
    evidence = finding.evidence | {"missing_ranks": unheard}
    first = (signs.timeouts or signs.waits)[0]
    summary = finding.summary if first.step is not None else finding.summary.rstrip(",")
    return placed(replace(finding, summary=summary, details=tuple(rows), evidence=evidence), attempt, first)


def _waits(signs: Signs) -> dict[int, _Wait]:
    waits: dict[int, _Wait] = {}
    for event in signs.waits:
        if event.writer.rank is None:
            continue
        wait = waits.setdefault(event.writer.rank, _Wait())
        wait.where = wait.where or event.where
        wait.is_waiting |= event.timed_out or (event.enqueued or 0) > (event.completed or 0)
        if wait.timeout is None and event.timed_out and event.enqueued is None:
            wait.timeout = event
        if wait.timeout is not None:  # The group's name is on the line after.
            wait.group = wait.group or event.group
        if wait.counts is None and event.group == DEFAULT_GROUP and event.enqueued is not None:
            wait.counts = event
    # When one rank gives up, the others that wait lose their connections to it.
    for error in (*signs.timeouts, *signs.errors[ExitKind.CUT_OFF]):
        if isinstance(error, Raised) and error.writer.rank is not None:
            wait = waits.setdefault(error.writer.rank, _Wait())
            wait.is_waiting, wait.where = True, wait.where or error.failure.where
    return waits


def _position(rank: int, wait: _Wait, is_one_group: bool, is_default: bool) -> Position:
    timeout = wait.timeout
    if is_one_group and timeout and timeout.name and timeout.sequence and timeout.name not in _TRANSFERS:
        size = timeout.elements if timeout.name in _SAME_SIZE else None
        tensors = plural(int(size), "element") if size else ""
        call = Call(group=DEFAULT_GROUP, sequence=timeout.sequence, name=timeout.name, size=size, tensors=tensors)
        enqueued = {DEFAULT_GROUP: max(call.sequence, (wait.counts.enqueued or 0) if is_default and wait.counts else 0)}
        flight = Flight(pending=(call,), enqueued=enqueued, completed={DEFAULT_GROUP: call.sequence - 1})
        return Position(rank, enqueued, flight)
    return Position(rank, {}, waiting_in=_call_text(wait) if wait.is_waiting else None)


def _call_text(wait: _Wait) -> str:
    timeout = wait.timeout
    if timeout is None or timeout.name is None:
        return "a collective"
    return timeout.name if timeout.sequence is None else f"{timeout.name} #{timeout.sequence}"


def _weigh_silence(
    signs: Signs, analysis: WaitAnalysis, waits: dict[int, _Wait], is_one_group: bool
) -> tuple[WaitAnalysis, str | None]:
    """Decides whether the ranks that reported no timeout are the culprits. They may only have been ended too soon.

    Returns the analysis and, if the log can't single any rank out, a sentence on why.
    """

    def blaming(ranks: list[int]) -> tuple[WaitAnalysis, None]:
        missed = frozenset({DEFAULT_GROUP} if is_one_group else ())
        others = tuple(sorted(set(analysis.waiting) - set(ranks)))
        return replace(analysis, cause=Cause.BLOCKED, late=tuple(sorted(ranks)), waiting=others, missed=missed), None

    errors = (event.failure.error for event in signs.timeouts if isinstance(event, Raised))
    if barrier := next(filter(None, map(_BARRIER.search, errors)), None):  # It names the ranks that were late.
        return blaming([int(rank) for rank in barrier[1].split(", ")])
    if analysis.cause is not Cause.BLOCKED:
        return analysis, None
    absent, first = list(analysis.late), min((call.sequence for call in analysis.calls.values()), default=0)
    counts = {rank: wait.counts for rank, wait in waits.items() if wait.counts}
    is_default = all(wait.group in (None, DEFAULT_GROUP) for wait in waits.values())
    if is_default and (behind := [rank for rank in absent if rank in counts and (counts[rank].enqueued or 0) < first]):
        return blaming(behind)
    frozen = {event.writer.rank for event in signs.waits if event.is_frozen}
    if (stuck := [rank for rank in absent if rank in frozen]) and 2 * len(stuck) <= signs.attempt.world_size:
        return blaming(stuck)
    # A rank that failed only after the timeout had probably been waiting too, unless all the others were.
    failed_later = {error.writer.rank for error in signs.errors[ExitKind.FAILED]}
    absent = [rank for rank in absent if rank not in failed_later] or absent
    nobody = replace(analysis, late=())
    if any(event.is_folded for event in signs.waits):
        return nobody, "Ray folded the ranks' lines into one. Set RAY_DEDUP_LOGS=0 to see which rank is absent."
    if not analysis.waiting or not signs.silence_is_evidence(signs.timeouts):
        return nobody, "The log doesn't say which ranks timed out, so it can't show which one didn't."
    limit = len(analysis.waiting) * (1 if is_one_group else SUBGROUP_ABSENT_SHARE)
    if absent[0] in signs.attempt.heard or len(absent) == 1:
        if len(absent) <= max(limit, 1):
            return blaming(absent)
        return nobody, f"No timeout from {name_ranks(absent)}, and most of them may only have been ended too soon."
    # All the nodes write to one file, and some node has written nothing.
    if len({event.file for event in signs.timeouts}) == 1 and 2 * len(absent) <= limit:
        return blaming(absent)
    return nobody, "Every rank in these logs was waiting, so the culprit is probably among the others."


def _culprits(signs: Signs, analysis: WaitAnalysis) -> dict[int, Culprit]:
    later = {error.writer.rank: error for kind in (ExitKind.STOPPED, ExitKind.FAILED) for error in signs.errors[kind]}
    printed = {error.writer.rank: error for error in signs.survived if not signs.attempt.progress_after(error)}
    stacks = {crash.writer.rank: crash.where for crash in signs.crashes}
    frozen = {event.writer.rank for event in signs.waits if event.is_frozen}
    culprits = {}
    for rank in analysis.late:
        call = analysis.calls.get(rank)
        if analysis.cause is Cause.DEVICE:
            culprits[rank] = stuck_device(call)
        elif call is not None:
            culprits[rank] = Culprit(doing=in_call(call))
        else:
            error = later.get(rank) or printed.get(rank) or printed.get(None)
            where = (later[rank].failure.where if rank in later else None) or stacks.get(rank)
            notes = [line_row(where)] if where else []
            if error is not None:
                at = f", at {error.failure.where}" if error.failure.where and rank not in later else ""
                notes.append(("later" if rank in later else "before", first_line(error.failure.error) + at))
            culprits[rank] = Culprit(
                doing="holding the GIL or stuck in CUDA" if rank in frozen else "absent: it reported no timeout",
                where=where,
                notes=tuple(notes),
                advice=None if where else _absent_advice(rank in signs.attempt.heard),
            )
    return culprits


def _absent_advice(is_heard: bool) -> str:
    if not is_heard:
        return "None of its output is here. Check whether its node is up, and read that node's dmesg."
    return (
        "Look for work that only this rank does, such as saving, or for a read that blocks. "
        "To get its line, run `rankwatch attach` during the next hang, or set RANKWATCH_AUTO=1."
    )


def _lines_of(waiting: dict[int, _Wait]) -> list[tuple[str, str]]:
    """The lines at which the victims wait. The culprit was on its way there."""
    lines: dict[Frame, list[int]] = {}
    for rank, wait in waiting.items():
        if wait.where is not None:
            lines.setdefault(wait.where, []).append(rank)
    largest = sorted(lines.items(), key=lambda item: -len(item[1]))[:LISTED]
    return [("", f"{name_ranks(ranks)} at {where}") for where, ranks in largest]


def _timeout_seconds(signs: Signs) -> float | None:
    seconds = Counter(event.timeout_seconds for event in signs.waits if event.timeout_seconds)
    for event in signs.timeouts:
        if isinstance(event, Raised) and (match := _MILLISECONDS.search(event.failure.error)):
            seconds[int(match[1]) / 1000] += 1
    return seconds.most_common(1)[0][0] if seconds else None
