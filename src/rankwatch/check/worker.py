"""Runs the tests in a child process.

A call to CUDA or NCCL that hangs can't be interrupted. A rank whose partner hangs kills its child, and goes on to the
next round with a new one. So the rank itself must never touch CUDA, which doesn't survive a fork.
"""

import multiprocessing
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

from rankwatch.base.text import duration

T = TypeVar("T")
MAX_ERROR_CHARACTERS = 300
EXIT_SECONDS = 1.0  # A process that is stuck in the driver may never exit.


class Worker:
    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def run(self, test: Callable[[], T], timeout_seconds: float) -> T | str:
        """The test's result, or a description of how it failed. The test must be picklable."""
        if self._child is None:
            ours, theirs = multiprocessing.Pipe()
            started = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, ours), daemon=True)
            started.start()
            theirs.close()
            self._child = started, ours
        process, pipe = self._child
        outcome: T | str
        try:
            pipe.send(test)
            outcome = pipe.recv() if pipe.poll(timeout_seconds) else f"no result within {duration(timeout_seconds)}"
        except (EOFError, OSError):
            process.join(EXIT_SECONDS)
            status = process.exitcode or 0
            outcome = f"it crashed with {signal.strsignal(-status) if status < 0 else f'status {status}'}"
        if isinstance(outcome, str):
            self.stop()
        return outcome

    def stop(self) -> None:
        if self._child is not None:
            (process, pipe), self._child = self._child, None
            process.kill()
            process.join(EXIT_SECONDS)
            pipe.close()


def _serve(pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # So that the pipe ends when the rank does.
    while True:
        try:
            test = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(test())
        except Exception as error:
            pipe.send(" ".join(f"{type(error).__name__}: {error}".split())[:MAX_ERROR_CHARACTERS])
