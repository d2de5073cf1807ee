"""Sorts an attempt's events by what they prove: who failed, who waited, who was cut off, and who was only stopped."""

import re
import signal
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from rankwatch.detectors.postmortem.attempts import Attempt
from rankwatch.detectors.postmortem.launches import TRAINED_LINES
from rankwatch.schema.ending import STOP_SIGNALS, Failure
from rankwatch.schema.logs import Closed, Crashed, Event, Exited, NodeFailed, Raised, RanOutOfMemory, Stopped, Waited
from rankwatch.state.rank_exit import ExitKind, kind_of_failure

E = TypeVar("E", bound=Event)
# A script that has died prints little more: its libraries' exit handlers, and a batch script's last commands.
LINES_AFTER_DEATH = 100
# More errors that say only that a peer was late, or is gone. A live job has better evidence for these than their text.
_TIMED_OUT = re.compile(
    r"wait timeout after \d+ms|retrieving ncclUniqueId.*[Tt]imeout|^(\w+\.)*RuntimeError: Socket Timeout"
    r"|Timed out initializing process group|RendezvousTimeoutError|client socket has timed out"
)
_CUT_OFF = re.compile(
    r"retrieving ncclUniqueId|Rendezvous(Connection|Closed)Error|DistStoreError|Failed to recv, got 0 bytes"
    r"|^RuntimeError: (Connection reset by peer|Broken pipe)|ncclSystemError.*(Connection|peer|remote)",
    re.S,
)
_PORT_TAKEN = re.compile(r"EADDRINUSE|[Aa]ddress already in use")  # Torch raises it as a network error.


def kind_of(failure: Failure) -> ExitKind:
    kind, text = kind_of_failure(failure), f"{failure.error}\n{failure.origin or ''}"
    if _PORT_TAKEN.search(text):
        return ExitKind.FAILED
    if kind in (ExitKind.FAILED, ExitKind.CUT_OFF) and _TIMED_OUT.search(text):
        return ExitKind.TIMED_OUT
    return ExitKind.CUT_OFF if kind is ExitKind.FAILED and _CUT_OFF.search(text) else kind


class Signs:
    """The evidence of one attempt, by what it shows. All lists are in the order of the logs."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.stops, self.waits, self.crashes = self._all(Stopped), self._all(Waited), self._all(Crashed)
        self.lost_nodes, self.ran_out_of_memory = self._all(NodeFailed), self._all(RanOutOfMemory)
        self._first_stops = _first_by_stream(self.stops)
        self._first_cancels = {stop.file: stop for stop in reversed(self.stops) if stop.by_scheduler}
        self.exits = self._failing_exits()
        self.had_oom_kill = bool(self.ran_out_of_memory) or any(end.oom_killed for end in self._all(Exited))
        raised = [_with_original_error(event) for event in self._all(Raised)]
        self._has_victims = bool(self.waits) or any(
            event.is_uncaught and kind_of(event.failure) in (ExitKind.CUT_OFF, ExitKind.TIMED_OUT) for event in raised
        )
        self._failed_ranks = {end.writer.rank for end in self.exits if end.signal is None}
        self._last_of_rank = {event.writer.rank: event for event in raised if event.is_uncaught}
        self._unexplained = {rank for rank in self._failed_ranks if rank is None or rank not in self._last_of_rank}
        self._lacks_culprit = (
            self._has_victims
            and not self.waits
            and all(end.signal in (None, signal.SIGABRT) for end in self.exits)
            and not any(
                kind_of(event.failure) is ExitKind.FAILED and attempt.progress_after(event) < TRAINED_LINES
                for event in self._last_of_rank.values()
            )
        )
        self._has_trained = any(log.progress for log in attempt.logs.values())
        fatal = {id(event) for event in raised if self._is_fatal(event)}
        self.survived = [event for event in raised if id(event) not in fatal]  # Printed, and the rank went on.
        self.errors: dict[ExitKind, list[Raised]] = {kind: [] for kind in ExitKind}
        self.first_signs: dict[int, Event] = {}  # What each rank said first. Its later errors follow from that.
        self.timeouts: list[Event] = []
        signs: list[Raised | Waited] = [*(event for event in raised if id(event) in fatal), *self.waits]
        for event in sorted(signs, key=lambda event: (event.file, event.order)):
            self._add(event)
        self._nodes: dict[int | None, range] = {rank: each.ranks for each in attempt.launches for rank in each.ranks}
        self._first_timeouts = _first_by_stream(self.timeouts)

    def follows_stop(self, event: Event, *, explained: bool = False) -> bool:
        """Whether the job had been told to stop. With `explained`, only a stop with a reason counts."""
        stops = self._first_stops.get(event.writer.stream), self._first_cancels.get(event.file)
        return any(
            stop.file == event.file and stop.order < event.order and (stop.is_explained or not explained)
            for stop in stops
            if stop is not None and event.progress - stop.progress < TRAINED_LINES
        )

    def follows_timeout(self, event: Event) -> bool:
        """Whether a rank had timed out before this event. Lines of different nodes may be in any order."""
        first = self._first_timeouts.get(event.writer.stream)
        if first is None or first.file != event.file or first.order > event.order:
            return False
        node = self._nodes.get(first.writer.rank)
        return node is None or event.writer.rank is None or event.writer.rank in node

    def silence_is_evidence(self, reports: Sequence[Event]) -> bool:
        """Whether a rank that is in none of these reports really made none."""
        named = {event.writer.rank for event in reports}
        # NCCL repeats a timeout without the rank's prefix as it aborts.
        nameless = any(event.writer.rank is None and not isinstance(event, Waited) for event in reports)
        return named != {None} and not nameless and self.attempt.is_whole

    def victims(self) -> set[int]:
        """The ranks that are known to have ended, or to have waited."""
        return {*self.first_signs, *(rank for launch in self.attempt.launches for rank in launch.ranks)}

    def _all(self, sort: type[E]) -> list[E]:
        return [event for event in self.attempt.events if isinstance(event, sort)]

    def _add(self, event: Raised | Waited) -> None:
        rank = event.writer.rank
        if isinstance(event, Waited) and not event.timed_out:
            return
        if rank is not None and self.first_signs.setdefault(rank, event) is not event:
            return
        if isinstance(event, Waited) or (kind := kind_of(event.failure)) is ExitKind.TIMED_OUT:
            self.timeouts.append(event)
        else:
            self.errors[kind].append(event)

    def _failing_exits(self) -> list[Exited]:
        """One exit for each process that ended badly, unless its launcher or the scheduler ended it."""
        closed = {(event.writer.stream, event.writer.pid) for event in self._all(Closed) if event.was_running}
        exits: dict[object, Exited] = {}
        for end in self._all(Exited):
            writer = end.writer
            is_ended = (writer.stream, writer.pid) in closed or self.follows_stop(end)
            if end.oom_killed or not (is_ended or (self.stops and end.signal in STOP_SIGNALS)):
                exits.setdefault(writer if writer.rank is None else writer.rank, end)
        if any(not end.is_task for end in exits.values()):  # srun and the shell only repeat what the launcher said.
            named = any(end.writer.rank is not None or end.writer.local_rank is not None for end in exits.values())
            return [
                end
                for end in exits.values()
                if end.writer.rank is not None or end.writer.local_rank is not None or not (named or end.is_task)
            ]
        return list(exits.values())

    def _is_fatal(self, event: Raised) -> bool:
        """Whether a rank died of this exception. Scripts also catch exceptions, print them and go on."""
        rank, trained = event.writer.rank, self.attempt.progress_after(event)
        if event.in_thread:
            return False
        if event.is_uncaught:
            # Peers flush their buffered output as they die, which looks like more training.
            is_confirmed = rank in self._failed_ranks or self._lacks_culprit
            return trained < TRAINED_LINES or (is_confirmed and self._last_of_rank[rank] is event)
        if rank is not None and rank in self._last_of_rank:
            return False
        if rank in self._unexplained or (rank is None and self._unexplained):
            return trained < TRAINED_LINES
        log = self.attempt.logs[event.file]
        if trained or not event.is_from_top or (self.exits and not self._has_victims):
            return False
        if log.attempt is not None and not self._has_victims:  # A rank's stderr ends with its last warning, too.
            return not self._has_trained
        return self._has_victims or log.lines - event.line - event.length_lines <= LINES_AFTER_DEATH


def _with_original_error(event: Raised) -> Raised:
    """If a `finally` block timed out or lost its peers while the rank's own exception was raised, use that one."""
    failure = event.failure
    if failure.origin is None or kind_of(replace(failure, origin=None)) is ExitKind.FAILED:
        return event
    first = Failure(error=failure.origin, where=event.first_where)
    is_cleanup = kind_of(first) is ExitKind.FAILED and event.first_where not in (None, failure.where)
    return replace(event, failure=first) if is_cleanup else event


def _first_by_stream(events: Iterable[E]) -> dict[str, E]:
    firsts: dict[str, E] = {}
    for event in events:
        firsts.setdefault(event.writer.stream, event)
    return firsts
