"""Run a launcher, wait for the verdict and the last scrape, and return the launcher's status."""

import argparse
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from rankwatch.base.errors import InputError
from rankwatch.schema.ending import STOP_SIGNALS, WARNINGS
from rankwatch.schema.settings import read_settings

# How long to wait for the agent and hub, on top of RANKWATCH_LINGER. They take longer only if ranks outlive their
# launcher.
VERDICT_SECONDS = 20.0
POLL_SECONDS = 0.1  # Short enough that the wait adds no noticeable delay to the job's exit.
_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rankwatch exec -- COMMAND [ARGS]"
    parser.epilog = (
        "Containers and schedulers kill every process once the main one exits, which can cut off the verdict. "
        "Make this command the main process."
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: torchrun --nproc-per-node=8 train.py")


def execute(options: argparse.Namespace) -> int:
    import ctypes

    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise InputError("give a command, as in: rankwatch exec -- torchrun --nproc-per-node=8 train.py")
    linger = read_settings({}, os.environ).linger
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # The agent and the hub become our children.
    awaited = {*_FORWARDED, signal.SIGCHLD}
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        launcher = os.posix_spawnp(
            command[0], command, os.environ, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
    except (OSError, ValueError) as error:
        raise InputError(f"can't run {command[0]!r}: {getattr(error, 'strerror', None) or error}") from None
    asked_to_stop = False
    while (status := _reap().get(launcher)) is None:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo in _FORWARDED and received.si_code != _SI_KERNEL:  # Ctrl-C reaches the launcher directly.
            _tell_monitor(received.si_signo)
            os.kill(launcher, received.si_signo)
        asked_to_stop |= received.si_signo in _FORWARDED.difference(WARNINGS)
    _wait_for_monitor(linger + VERDICT_SECONDS, asked_to_stop=asked_to_stop)
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _reap() -> dict[int, int]:
    """Collect the children that have exited, and return their wait statuses by pid."""
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    return statuses


def _wait_for_monitor(seconds: float, *, asked_to_stop: bool) -> None:
    """Wait for the agent and the hub to exit.

    A scheduler's first signal is passed on, so that the hub finishes early. A second one ends the wait, and so does
    Ctrl-C.
    """
    deadline = time.monotonic() + seconds
    while _monitor_pids() and time.monotonic() < deadline:
        if received := signal.sigtimedwait(_FORWARDED, POLL_SECONDS):
            _tell_monitor(received.si_signo)
            if received.si_signo not in WARNINGS:
                if asked_to_stop or received.si_code == _SI_KERNEL or received.si_signo == signal.SIGQUIT:
                    return
                asked_to_stop = True
        _reap()


def _tell_monitor(number: int) -> None:
    """Pass a stop signal on to the agent and the hub.

    In a container only this process gets the signal, and the hub must know that SIGKILL may follow.
    """
    for pid in _monitor_pids() if number in STOP_SIGNALS else ():
        with suppress(OSError):
            os.kill(pid, number)


def _monitor_pids() -> list[int]:
    """The pids of the agent and the hub. Other processes that the job left behind are not waited for."""
    import psutil

    pids = []
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            words = Path(f"/proc/{child.pid}/cmdline").read_bytes().split(b"\0")
            if {b"rankwatch.agent", b"rankwatch.hub"}.intersection(words):
                pids.append(child.pid)
    return pids
