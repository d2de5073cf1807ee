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

VERDICT_SECONDS = 20.0  # On top of the linger. Only ranks that outlive their launcher keep the monitor longer.
POLL_SECONDS = 0.1
_PR_SET_CHILD_SUBREAPER = 36
_SI_KERNEL = 0x80
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rankwatch exec -- COMMAND [ARGS]"
    parser.epilog = "A container or a scheduler ends every process with the first. Make this the first."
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
        if received.si_signo in _FORWARDED and received.si_code != _SI_KERNEL:  # A terminal tells the launcher itself.
            _tell_monitor(received.si_signo)
            os.kill(launcher, received.si_signo)
        asked_to_stop |= received.si_signo in _FORWARDED.difference(WARNINGS)
    _wait_for_monitor(linger + VERDICT_SECONDS, asked_to_stop=asked_to_stop)
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _reap() -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    return statuses


def _wait_for_monitor(seconds: float, *, asked_to_stop: bool) -> None:
    """A scheduler's first signal only makes the hub hurry. A second one ends the wait, and so does Ctrl-C."""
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
    """In a container only this process is signalled, and the hub must know that SIGKILL may follow."""
    for pid in _monitor_pids() if number in STOP_SIGNALS else ():
        with suppress(OSError):
            os.kill(pid, number)


def _monitor_pids() -> list[int]:
    """The agent and the hub. Anything else that the job left behind is not waited for."""
    import psutil

    pids = []
    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            words = Path(f"/proc/{child.pid}/cmdline").read_bytes().split(b"\0")
            if {b"rankwatch.agent", b"rankwatch.hub"}.intersection(words):
                pids.append(child.pid)
    return pids
