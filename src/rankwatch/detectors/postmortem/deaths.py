"""`rank_lost` from console logs: the rank that failed first for a reason of its own."""

import re
import signal
from dataclasses import dataclass, replace

from rankwatch.base.frames import Frame
from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.liveness import cuda_errors
from rankwatch.detectors.liveness.endings import explain_ending, failure_signature
from rankwatch.detectors.postmortem.signs import Signs
from rankwatch.detectors.postmortem.words import describe, placed, root_cause_row
from rankwatch.detectors.words import MAX_ERROR_SHOWN, first_line, line_row, verb
from rankwatch.schema.ending import STOP_SIGNALS, Ending
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.logs import Event, Exited, Raised
from rankwatch.state.rank_exit import ExitKind

LISTED_OTHERS = 2  # Ranks that failed in other ways get a row each, up to this many.
MAX_STACKS = 64  # Of faulthandler's stacks, the first ones are searched for a rank's own.
# Errors that a rank gets for a fault of its own, and also when a peer has died.
_VAGUE = re.compile(r"ncclSystemError|ncclInternalError|unhandled system error|[Ii]nvalid access of peer GPU memory")
_NO_RANK = (
    "The log doesn't say which rank it was. Next time, launch with `torchrun --tee 3` or `srun --label`, "
    "or put torch's @record on the main function."
)


@dataclass(frozen=True)
class Death:
    event: Event  # Its first sign.
    rank: int | None
    ending: Ending
    where: Frame | None = None
    noticed_at: str | None = None  # When its launcher saw that it had exited.

    @property
    def signature(self) -> object:
        return failure_signature(self.ending)


def own_deaths(signs: Signs) -> list[Death]:
    """The ranks that failed for a reason of their own, the first one first. Later ones may still be victims."""
    exits = {end.writer.rank: end for end in signs.exits}
    errors = [
        error
        for error in signs.errors[ExitKind.FAILED]
        if not signs.follows_timeout(error) and not signs.follows_stop(error, explained=error.is_uncaught)
    ]
    silent = [end for end in signs.exits if _is_own_exit(end, signs)]
    nameless = [error for error in errors if error.writer.rank is None]
    deaths = [_raised(signs, error, exits.get(error.writer.rank)) for error in errors if error.writer.rank is not None]
    if nameless:
        # With no prefix on the tracebacks, they are the failed ranks' only if no victim printed one too.
        victims = [*signs.errors[ExitKind.CUT_OFF], *signs.timeouts]
        is_clear = all(each.writer.rank is not None for each in victims)
        error = _likeliest_fatal(nameless)
        owners = [end for end in silent if (end.signal == signal.SIGABRT if error.is_native else end.signal is None)]
        if is_clear and owners:
            deaths += [replace(_raised(signs, error, end), rank=end.writer.rank) for end in owners]
        elif owners or not (deaths or silent):
            deaths.append(_raised(signs, error, None))
        explained = set(map(id, owners))
        silent = [end for end in silent if id(end) not in explained]
    elif any(each.writer.rank is None for each in (*signs.errors[ExitKind.CUT_OFF], *signs.timeouts)):
        silent = [end for end in silent if end.status is None]  # Those statuses are from the victims' tracebacks.
    killed = [_exited(signs, end) for end in silent]
    if not signs.exits and not signs.timeouts:
        killed += [Death(each, each.writer.rank, Ending(signal=each.signal), each.where) for each in signs.crashes]
    # A bare status is the weakest sign, since a victim may catch its error and exit.
    by_signal = [death for death in killed if death.ending.status is None]
    by_status = [death for death in killed if death.ending.status is not None]
    vague = [death for death in deaths if death.ending.failure and _VAGUE.search(death.ending.failure.error)]
    clear = [death for death in deaths if death.ending.failure and not _VAGUE.search(death.ending.failure.error)]
    return [death for sort in (clear, by_signal, vague, by_status) for death in _in_order(sort)]


def _likeliest_fatal(errors: list[Raised]) -> Raised:
    """Of tracebacks with no rank, the first that certainly ended a process, or else the last."""
    return next((error for error in errors if error.is_uncaught or error.is_from_top), errors[-1])


def _is_own_exit(end: Exited, signs: Signs) -> bool:
    """Whether a process exited for a reason of its own, with no traceback or timeout under its rank's name."""
    if end.writer.rank in signs.first_signs or signs.follows_timeout(end) or end.status == 0:
        return False
    if signs.timeouts or (signs.waits and end.signal == signal.SIGABRT):  # NCCL aborts all that hear of a timeout.
        return end.signal not in (None, signal.SIGABRT, *STOP_SIGNALS)
    if end.signal in STOP_SIGNALS:  # Only if it came to this rank alone, as the one that torchrun noticed first.
        return end.launcher is not None and not signs.errors[ExitKind.STOPPED]
    if end.writer.rank is None and end.status is not None and signs.first_signs:
        return False  # A launcher's own status, which follows from some rank's error.
    return end.status is None or all(each.writer.rank is not None for each in signs.errors[ExitKind.STOPPED])


def _raised(signs: Signs, error: Raised, end: Exited | None) -> Death:
    ending = Ending(
        failure=error.failure,
        signal=end.signal if end else None,
        status=end.status if end else None,
        oom_killed=signs.had_oom_kill,
    )
    return Death(error, error.writer.rank, ending, error.failure.where, end.noticed_at if end else None)


def _exited(signs: Signs, end: Exited) -> Death:
    stacks = (crash for crash in signs.crashes[:MAX_STACKS] if crash.signal == end.signal)
    crash = next((each for each in stacks if each.writer.rank in (None, end.writer.rank)), None)
    ending = Ending(signal=end.signal, status=end.status, oom_killed=signs.had_oom_kill and end.status is None)
    return Death(end, end.writer.rank, ending, crash.where if crash else None, end.noticed_at)


def _in_order(deaths: list[Death]) -> list[Death]:
    """By time, where the logs give one. Otherwise by the files' order, which is right within a node."""
    if len({death.event.writer.stream for death in deaths}) > 1:
        if all(death.event.time for death in deaths):
            return sorted(deaths, key=lambda death: death.event.time or "")
        noticed = {death.event.writer.stream: death.noticed_at for death in deaths if death.noticed_at}
        return sorted(deaths, key=lambda death: noticed.get(death.event.writer.stream, "~"))
    return deaths


def rank_lost(signs: Signs, deaths: list[Death]) -> Finding:
    first, attempt = deaths[0], signs.attempt
    ranks = tuple(sorted({each.rank for each in deaths if each.signature == first.signature and each.rank is not None}))
    ending, failure = first.ending, first.ending.failure
    cause, what, advice = explain_ending(ending, vanished=not (failure or ending.signal or ending.status))
    who = describe(first.event.writer) if first.rank is None else attempt.locate((first.rank,))
    details = [("culprit", who + (f", the first of {name_ranks(ranks)}" if len(ranks) > 1 else ""))] if who else []
    if failure is not None:
        details.append(("error", first_line(failure.error)))
        details += [("after", first_line(failure.origin))] if failure.origin else []
        advice = cuda_errors.explain(failure.error) or advice
        if cause == "exception" and not re.match(r"[\w.]+(:|$)", failure.error):
            what = "aborted on an error in native code"
    elif isinstance(first.event, Exited) and first.event.complaint and cause != "oom" and not first.where:
        details.append(("before", first_line(first.event.complaint)))
        advice = (cause == "exit" and cuda_errors.explain(first.event.complaint)) or advice
    if first.where is not None:
        details.append(line_row(first.where))
        advice = "Native code crashed under that line." if "PYTHONFAULTHANDLER" in advice else advice
    others = {each.signature: each for each in deaths if each.signature != first.signature and each.rank is not None}
    details += [("also", _in_brief(other)) for other in list(others.values())[:LISTED_OTHERS]]
    if victims := signs.victims() - set(ranks):
        details.append(("victims", f"{plural(len(victims), 'other rank')} ended because of it"))
    is_alone = not attempt.world_size and not signs.exits and len(attempt.logs) <= 2  # Its stdout and stderr.
    details += root_cause_row(signs, ranks) + ([] if ranks or is_alone else [("missing", _NO_RANK)])
    subject = name_ranks(ranks) if ranks else "the script" if is_alone else "a rank"
    finding = Finding(
        kind=Kind.RANK_LOST,
        severity=Severity.CRITICAL,
        ranks=ranks,
        cause=cause,
        where=first.where,
        summary=f"{subject} {what.replace('was ', verb(ranks or (0,), 'was ', 'were '))}",
        advice=advice,
        details=tuple(details),
        evidence={"error": failure.error if failure else None, "signal": ending.signal, "status": ending.status},
    )
    return placed(finding, attempt, first.event, None if ranks else first.event.writer)


def _in_brief(death: Death) -> str:
    failure = death.ending.failure
    what = f"raised {first_line(failure.error)}" if failure else explain_ending(death.ending)[1]
    return f"rank {death.rank} {what}"[:MAX_ERROR_SHOWN]
