"""A rank's exit, and whether the rank failed itself or was ended by something else."""

import re
import signal
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from rankwatch.schema.ending import STOP_SIGNALS, Ending, Failure
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import GpuReading, RankReport

_STOP_STATUSES = tuple(128 + number for number in STOP_SIGNALS)
_DESCRIBED = {signal.strsignal(number) or number.name: int(number) for number in STOP_SIGNALS}  # As "Terminated".
_INTERRUPTED = re.compile(rf"^KeyboardInterrupt|worker \(pid \d+\) is killed by signal: ({'|'.join(_DESCRIBED)})", re.M)
# Only errors of torch's own transports count: a script's download can be reset by its peer too.
_CUT_OFF = re.compile(
    r"gloo/transport/.*(by peer|Broken pipe|[Ss]ocket (unexpectedly )?closed|Read error|closure|refused)"
    r"|connectFullMesh failed|ncclRemoteError|remote process exited|communicator was aborted|DistNetworkError"
)
_TIMED_OUT = re.compile(
    r"gloo/transport/.*Timed out|collective operation timeout|DistStoreError.*[Tt]ime(d )?out|monitoredBarrier"
    r"|NCCL operation timed out|Operation timed out after \d+ ms\b"  # From the nccl2 backend.
)


class ExitKind(Enum):
    FAILED = auto()  # It failed for a reason of its own.
    VANISHED = auto()  # Killed, and the signal is unknown.
    CUT_OFF = auto()  # It lost its connection to a peer.
    TIMED_OUT = auto()  # It timed out waiting for a peer.
    STOPPED = auto()  # By the launcher, a scheduler or Ctrl-C.
    FINISHED = auto()


def kind_of_failure(failure: Failure) -> ExitKind:
    """Whether an exception is the rank's own, or says that it was stopped, or waited for a peer, or lost one."""
    text = f"{failure.error}\n{failure.origin or ''}"
    patterns = (_INTERRUPTED, ExitKind.STOPPED), (_TIMED_OUT, ExitKind.TIMED_OUT), (_CUT_OFF, ExitKind.CUT_OFF)
    return next((kind for pattern, kind in patterns if pattern.search(text)), ExitKind.FAILED)


@dataclass(frozen=True, kw_only=True)
class RankExit:
    report: RankReport
    ending: Ending
    node: str
    agent: str
    at: float  # When the rank ended.
    heard_at: float  # When the hub learned of it.
    in_hang: bool  # A hang was open, which already explains the exit.
    gpu: GpuReading | None = None  # Its last readings while the rank lived.

    @property
    def rank(self) -> int:
        return self.report.rank

    @property
    def stop_signal(self) -> int | None:
        """The signal that stopped the rank, whether it was killed by it or exited from a handler."""
        ending = self.ending
        if ending.handled_signal:
            return ending.handled_signal
        if ending.failure and (found := _INTERRUPTED.search(f"{ending.failure.error}\n{ending.failure.origin or ''}")):
            return _DESCRIBED.get(found[1], signal.SIGINT)
        if ending.signal in STOP_SIGNALS:
            return ending.signal
        return ending.status - 128 if ending.status and ending.status in _STOP_STATUSES else None

    @cached_property
    def kind(self) -> ExitKind:
        ending, finished = self.ending, self.report.state is RankState.FINISHED
        if ending.asked_to_stop:
            return ExitKind.STOPPED
        if ending.failure is not None and not finished:
            return kind_of_failure(ending.failure)
        if ending.signal in STOP_SIGNALS or ending.status in _STOP_STATUSES:
            return ExitKind.FINISHED if finished else ExitKind.STOPPED
        if ending.signal or ending.status or (not finished and (self.report.leaving or ending.oom_killed)):
            return ExitKind.FAILED
        return ExitKind.FINISHED if finished else ExitKind.VANISHED
