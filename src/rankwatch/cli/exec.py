"""Run a launcher, wait for the verdict and the last scrape, and return the launcher's status."""

import argparse
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from rankwatch.schema.errors import InputError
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
    while (status := _reap().get(launcher)) is None:
        received = signal.sigwaitinfo(awaited)
        if received.si_signo in _FORWARDED and received.si_code != _SI_KERNEL:  # A terminal tells the launcher itself.
            os.kill(launcher, received.si_signo)
    deadline = time.monotonic() + linger + VERDICT_SECONDS
    while _is_monitor_running() and time.monotonic() < deadline:
        if signal.sigtimedwait(_FORWARDED, POLL_SECONDS):
            break
        _reap()
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _reap() -> dict[int, int]:
    statuses = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = ended[1]
    return statuses


def _is_monitor_running() -> bool:
    """Anything else that the job left behind is not waited for."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(OSError):
            if {b"rankwatch.agent", b"rankwatch.hub"} & set(
                Path(f"/proc/{child.pid}/cmdline").read_bytes().split(b"\0")
            ):
                return True
    return False
