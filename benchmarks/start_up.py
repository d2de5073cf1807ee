"""The time that each monitor adds to a job, from its launch to the end of its first step.

Two launches of one job can differ by a second, since the machine's speed drifts. So a watched and an unwatched job
start together and take short turns: all processes of one are stopped while the other has the machine. A job's time is
the sum of its turns. A sleep goes on while its process is stopped, so it would count for only half its length.
"""

import compileall
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from importlib.util import find_spec
from statistics import median
from unittest.mock import patch

from turns import Trainer, launching

from support.jobs import DEADLINE_SECONDS, ROOT  # isort: skip - `turns` puts it on the path.

TURN_SECONDS = 0.02  # The machine's speed changes little in this time.
# How many pairs of jobs are launched. The smaller figure needs more of them for the same relative error.
PAIRS = {"rankwatch": 7, "traceml": 3}


class _Launch:
    """A job on its way to its first step. It runs only during `take_turn`."""

    def __init__(self, jobs, tool, pool):
        trainer = Trainer(jobs, tool, "ddp", 1)
        self.job, self.seconds = trainer.job, 0.0
        self._pids, self._since = {self.job.process.pid}, trainer.launched_at
        self._pause()
        self.first_step = pool.submit(trainer.run, 1)

    def take_turn(self):
        self._since = time.monotonic()
        _send(signal.SIGCONT, self._pids)
        wait([self.first_step], TURN_SECONDS)
        self._pause()

    def _pause(self):
        _send(signal.SIGSTOP, self._pids)
        self.seconds += time.monotonic() - self._since
        while new := (found := set(self.job.pids())) - self._pids:
            _send(signal.SIGSTOP, new)
            self._pids |= new
        self._pids = found | {self.job.process.pid}


def _send(number, pids):
    """The oldest processes go on first and stop last, so that the rank runs for all the time that is counted."""
    for pid in sorted(pids, reverse=number == signal.SIGSTOP):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _time_pair(tool, hash_seed):
    """The seconds unwatched and watched. Both jobs get one seed, so that their sets and dicts are laid out alike."""
    with patch.dict(os.environ, PYTHONHASHSEED=str(hash_seed)), ThreadPoolExecutor() as pool, launching() as jobs:
        plain, watched = launches = [_Launch(jobs, each, pool) for each in ("plain", tool)]
        while starting := [launch for launch in launches if not launch.first_step.done()]:
            for launch in starting:
                launch.take_turn()
                if launch.seconds > DEADLINE_SECONDS:
                    raise SystemExit(f"the job took no step:\n{launch.job.console}")
        for launch in launches:
            launch.first_step.result()
        if tool == "rankwatch" and not watched.job.pids("rankwatch.agent"):
            raise SystemExit(f"the job was not watched:\n{watched.job.console}")
    return plain.seconds, watched.seconds


def added_seconds():
    """What rankwatch adds and what TraceML adds. Nothing else may be running.

    Each is the median share that the tool adds in its pairs, times the median unwatched launch of all pairs. So a
    change in the machine's speed between the pairs doesn't change their ratio.
    """
    for folder in (ROOT / "src", *find_spec("traceml_ai").submodule_search_locations):
        compileall.compile_dir(folder, quiet=2)  # As pip does when it installs a package.
    by_tool = [[_time_pair(tool, seed) for seed in range(count)] for tool, count in PAIRS.items()]
    usual_seconds = median(plain for pairs in by_tool for plain, _ in pairs)
    return [usual_seconds * median(watched / plain - 1 for plain, watched in pairs) for pairs in by_tool]
