"""Tests an allocation before a job: each GPU against its peers, then all-reduces between pairs of nodes."""

import argparse
import math
import os
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from rankwatch.base.errors import InputError
from rankwatch.base.text import block, duration, line, say
from rankwatch.check import measure, stages
from rankwatch.check.board import Board, StoreLost, accepts_connections
from rankwatch.check.launch import Launch, allocated_nodes
from rankwatch.check.records import Arrival, DeviceResult, PairResult, Plan, Result, Verdict
from rankwatch.check.worker import Worker
from rankwatch.runs.run_folder import as_json
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.views.console import finding_block

TIMEOUT_SECONDS = 15.0  # CUDA and NCCL each take up to 10 s to start on a node of eight GPUs.
MAX_TIMEOUT_SECONDS = 3600.0
# If the store is lost, a node's first rank reports that. The others wait this long, since their exit would end it.
REPORT_WAIT_SECONDS = 3.0


def main() -> int:
    options = _parser().parse_args()
    try:
        launch = Launch.of(os.environ)
    except InputError as error:
        say(str(error))
        return 2
    os.environ["RANKWATCH_DISABLE"] = "1"  # Under RANKWATCH_AUTO, the tests' process groups would be watched as jobs.
    check = _Check(launch, options)
    try:
        return check.run()
    except StoreLost as error:
        return check.give_up(str(error))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchrun [OPTIONS] -m rankwatch.check",
        description=__doc__,
        epilog="The exit status is 1 if something is bad. The nodes to leave out are printed as --exclude=NODE,...",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings to this file, on every node")
    parser.add_argument("--cpu", action="store_true", help="test CPUs and gloo, even where there are GPUs")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="how long a node may take to start, and for each test (default: %(default)g)",
    )
    return parser


def _seconds(text: str) -> float:
    seconds = math.nan
    with suppress(ValueError):
        seconds = float(text)
    if not 1 <= seconds <= MAX_TIMEOUT_SECONDS:
        raise argparse.ArgumentTypeError(f"must be from 1 to {MAX_TIMEOUT_SECONDS:g} seconds, not {text!r}")
    return seconds


class _Check:
    """One rank's way through the check."""

    def __init__(self, launch: Launch, options: argparse.Namespace) -> None:
        self._launch, self._options = launch, options
        self._worker = Worker()
        self._plan: Plan | None = None
        self._started_at = time.time()

    def run(self) -> int:
        launch = self._launch
        board = Board(launch, self._options.timeout)
        arrival = Arrival(
            rank=launch.rank,
            node=launch.node,
            name=launch.name,
            local_rank=launch.local_rank,
            local_world_size=launch.local_world_size,
        )
        sizes = launch.world_size, launch.node_count
        plan = board.exchange(arrival, None, lambda known, new: stages.first_plan(known, new, *sizes, allocated_nodes))
        while plan.verdict is None:
            self._plan = plan
            result = self._test(plan, board.stage) if launch.rank not in plan.silent else None
            plan = board.exchange(result, plan, partial(stages.next_plan, plan))
        self._worker.stop()
        status = 1 if plan.verdict.findings else 0
        if plan.silent.issuperset(range(launch.rank)):  # The first rank that still answers.
            self._print(plan.verdict)
        if launch.local_rank == 0 and not self._save(plan.verdict):
            status = status or 2
        with suppress(StoreLost):  # Rank 0's node may have left already.
            board.leave(launch.world_size - len(plan.silent))
        return status

    def give_up(self, reason: str) -> int:
        """Report that the store is lost. Each node does, since it can't know what the others say."""
        launch = self._launch
        self._worker.stop()
        if launch.local_rank:
            time.sleep(REPORT_WAIT_SECONDS)
            return 1
        name = self._plan.first_name if self._plan else None
        hangs = accepts_connections(launch)
        finding = Finding(
            id=f"{Kind.NODE_LOST.value}-1",
            kind=Kind.NODE_LOST,
            severity=Severity.CRITICAL,
            nodes=(name,) if hangs and name else (),
            summary=f"{launch.name} has lost torchrun's store on {name or launch.store_host}: {reason}",
            advice="That node accepts connections, so it hangs. Exclude it."
            if hangs
            else "Look for a verdict in rank 0's output. If there is none, that node or the network to it has failed.",
        )
        verdict = Verdict(findings=(finding,), exclude=finding.nodes, heading="the check was cut short")
        self._print(verdict)
        path = self._options.json
        if path and not (path.is_file() and path.stat().st_mtime > self._started_at):  # The others' verdict is better.
            self._save(verdict)
        return 1

    def _test(self, plan: Plan, stage: int) -> Result:
        launch, timeout = self._launch, self._options.timeout
        if not plan.pairs:
            device = self._worker.run(partial(measure.try_device, launch, use_gpu=not self._options.cpu), timeout)
            return DeviceResult(rank=launch.rank, error=device) if isinstance(device, str) else device
        members = next((plan.members(pair) for pair in plan.pairs if launch.node in pair), None)
        if members is None:  # Its node sits this round out.
            return PairResult(rank=launch.rank)
        key = f"{stage}/group/{members[0]}"
        pair = self._worker.run(partial(measure.try_pair, launch, members, plan.backend, key, timeout), timeout)
        return PairResult(rank=launch.rank, error=pair) if isinstance(pair, str) else pair

    def _print(self, verdict: Verdict) -> None:
        heading = f"{verdict.heading} in {duration(time.time() - self._started_at)}"
        lines = [block(heading if verdict.findings else f"{heading}, and found nothing wrong", verdict.rows)]
        lines += [finding_block(finding, None) for finding in verdict.findings]
        if verdict.exclude:
            lines.append(line(f"start the job with --exclude={shlex.quote(','.join(verdict.exclude))}"))
        print("\n".join(lines), flush=True)

    def _save(self, verdict: Verdict) -> bool:
        """Write the file, if one is wanted. Returns False if that fails."""
        if (path := self._options.json) is None:
            return True
        findings = [replace(finding, opened_at=self._started_at) for finding in verdict.findings]
        content = as_json({"findings": findings, "exclude": verdict.exclude, "pairs": verdict.pairs})
        try:
            if path.is_symlink() or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
                path.write_bytes(content)
            else:
                draft = path.with_name(f".{path.name}.{self._launch.node}.draft")  # Nodes may share a file system.
                draft.write_bytes(content)
                draft.replace(path)
        except OSError as error:
            say(f"can't write {path}: {error.strerror}")
            return False
        return True


if __name__ == "__main__":
    status = main()
    sys.stdout.flush()
    os._exit(status)  # A thread may still be in a call to the store, which would abort the process as Python exits.
