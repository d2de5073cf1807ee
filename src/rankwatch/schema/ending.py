"""How a rank's process ended."""

import signal

from rankwatch.base.frames import Frame
from rankwatch.base.records import Record

# The signals that people and schedulers send to end a job, or to warn that they are about to.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # Those that only warn, so the job may go on.


class Failure(Record, kw_only=True):
    """An exception, as the rank itself saw it."""

    error: str  # Its class and message.
    origin: str | None = None  # The class and message of the first exception in its chain.
    where: Frame | None = None
    frames: tuple[Frame, ...] = ()  # Innermost first.


class Ending(Record, kw_only=True):
    age_seconds: float = 0.0
    failure: Failure | None = None
    # The exit status. It and `signal` are both None if the launcher reaped the process too quickly.
    status: int | None = None
    signal: int | None = None
    oom_killed: bool = False  # The kernel's OOM killer had just killed one of the job's processes.
    asked_to_stop: bool = False  # The rank exited from its own handler for a stop signal, such as SIGTERM.
    handled_signal: int | None = None  # The signal that this handler was called for.


class ReceivedSignal(Record):
    """A stop signal that reached an agent or the hub, and so probably every process of the job."""

    number: int
    age_seconds: float


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
