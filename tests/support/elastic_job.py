"""An elastic job that exists only as numbers, whose agents speak the real protocol to a real hub.

Time passes only in `run`. Every node has a monotonic clock and pids of its own, and can be cut off from the hub.
"""

import asyncio
import itertools
import math
import random
from dataclasses import dataclass, field, replace

import numpy as np

from rankwatch.hub.hub import Hub
from rankwatch.runs import run_folder
from rankwatch.schema.ending import Ending, Failure
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import Group, RankInfo, RankState
from rankwatch.schema.report import NodeReport, RankReport, StepRecord
from rankwatch.schema.requests import (
    DumpStacks,
    NodeStacks,
)
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.schema.stack_request import RankSnapshot
from rankwatch.state.window import column

STEP_SECONDS, RANKS_PER_NODE, SAMPLES = 1.0, 2, 8
STARTUP_SECONDS = 3  # From a process's start to its first step's.


@dataclass(eq=False)
class Process:
    info: RankInfo
    pid: int
    born_at: float
    stepped_at: float
    totals: np.ndarray = field(default_factory=lambda: np.zeros(Column.SIZE))
    records: list = field(default_factory=list)
    delivered: int = 0  # How many of the records the hub has acknowledged.
    is_described: bool = False
    ended_at: float = math.inf
    ending: Ending | None = None
    is_end_delivered: bool = False
    waits: bool = False
    fields: dict = field(default_factory=dict)  # More of its reports.

    @property
    def steps(self):
        return len(self.records)

    def report(self, now):
        alive = now < self.ended_at
        return RankReport(
            rank=self.info.rank,
            pid=self.pid,
            started_ticks=round(100 * self.born_at),
            info=None if self.is_described else self.info,
            state=RankState.FAILED if not alive else RankState.RUNNING if self.steps else RankState.STARTING,
            alive=alive,
            ending=None if alive else replace(self.ending, age_seconds=now - self.ended_at),
            waiting_in="all_reduce" if self.waits else None,
            steps=self.steps,
            step_age_seconds=now - self.stepped_at,
            mark_age_seconds=now - self.stepped_at,
            process_age_seconds=now - self.born_at,
            sequences=(self.steps + self.waits,),
            records=tuple(self.records[self.delivered :]),
            newest=self.records[-1] if self.records else None,
            **self.fields,
        )


@dataclass
class Node:
    name: str
    processes: list = field(default_factory=list)
    silent_until: float = 0.0
    requests: tuple = ()  # Of the last reply.
    fields: dict = field(default_factory=dict)  # More of its reports.


class ElasticJob:
    def __init__(self, folder, seed=0, **settings):
        self.random = random.Random(seed)
        self.now, self.total_steps, self.total_samples = 0.0, 0, 0
        self.nodes, self.ranks = {}, []
        self.slow = self.stuck = None  # A rank that has 40% more work, and one that hangs the job.
        self.path = run_folder.create(folder, run_folder.Manifest(format=run_folder.FORMAT, run="elastic"))
        self._settings, self._pids, self._uptime = Settings(**settings), itertools.count(100), 0.0
        self.hub = None
        self.replace_hub()

    def replace_hub(self, uptime_seconds=1000.0):
        """The hub dies, and another goes on from the run folder, on a node that has been up for so long."""
        if self.hub is not None:
            self.hub.recorder.flush(10)
        self._uptime = uptime_seconds - self.now
        self.hub = Hub(self._settings, "elastic", lambda: self.now + self._uptime)
        self.hub.record_in(self.path)
        return self

    def launch(self, *names, same_pids=False):
        """Start an attempt on these nodes, the first of which has rank 0."""
        for process in (process for name in names if name in self.nodes for process in self.nodes[name].processes):
            process.ended_at = min(process.ended_at, self.now)
        size, self.ranks = RANKS_PER_NODE * len(names), []
        for rank in range(size):
            name, local_rank = names[rank // RANKS_PER_NODE], rank % RANKS_PER_NODE
            node = self.nodes.setdefault(name, Node(name))
            info = RankInfo(rank=rank, world_size=size, device="cpu", groups=(Group("all", size, 600.0),))
            born_at = self.now + self.random.uniform(0, 0.3)
            process = Process(info, 7 + local_rank if same_pids else next(self._pids), born_at, born_at)
            node.processes.append(process)
            self.ranks.append(process)
        self.slow = self.stuck = None
        return self

    def crash(self, rank=0, unnoticed_seconds=0.2):
        """One rank raises, and the launcher ends the others. Those on a node that is cut off may take a while."""
        cut_off = [
            process for node in self.nodes.values() if node.silent_until > self.now for process in node.processes
        ]
        for process in self.ranks:
            raised = process.info.rank == rank
            process.ended_at = self.now + (0.0 if raised else unnoticed_seconds if process in cut_off else 0.2)
            process.ending = Ending(failure=Failure(error="ValueError: bad"), status=1) if raised else Ending(signal=15)
        self.now, self.ranks = self.now + 0.2, []
        return self

    def cut_off(self, name, seconds):
        self.nodes[name].silent_until = self.now + seconds
        return self

    def run(self, seconds):
        """In each round the job makes a step if it can, every agent reports, and the hub ticks."""
        asyncio.run(self._run(self.now + seconds))
        return self

    def open(self):
        """The kind and ranks of each open finding."""
        return sorted((finding.kind.value, finding.ranks) for finding in self.hub.findings.open)

    async def _run(self, until):
        while self.now < until:
            self._step()
            nodes = [node for node in self.nodes.values() if node.silent_until <= self.now]
            for node in self.random.sample(nodes, len(nodes)):
                await self._report(node)
            self.hub.tick()

    def _step(self):
        for process in self.ranks:
            process.waits = self.stuck not in (None, process.info.rank)
        starting = any(self.now < process.born_at + STARTUP_SECONDS for process in self.ranks)
        if starting or self.stuck is not None or not self.ranks:
            self.now += STEP_SECONDS
            return
        work = [
            0.9 * STEP_SECONDS * self.random.gauss(1.4 if process.info.rank == self.slow else 1.0, 0.005)
            for process in self.ranks
        ]
        seconds = max(work) + 0.1 * STEP_SECONDS
        self.now += seconds
        self.total_steps, self.total_samples = self.total_steps + 1, self.total_samples + SAMPLES * len(work)
        columns = [Column.STEP, Column.TIMED_STEPS, Column.SAMPLES, Column.SECONDS]
        columns += [column(Phase.FORWARD), column(Phase.WAIT)]
        for process, own in zip(self.ranks, work, strict=True):
            process.totals[columns] += 1, 1, SAMPLES, seconds, own, seconds - own
            process.records.append(StepRecord(tuple(process.totals.tolist())))
            process.stepped_at = self.now

    async def _report(self, node):
        snapshots = {process.info.rank: RankSnapshot() for process in node.processes if self.now < process.ended_at}
        reply = await self.hub.receive(
            NodeReport(
                node=node.name,
                agent=node.name,
                ranks=tuple(process.report(self.now) for process in node.processes),
                answers=tuple(
                    NodeStacks(id=each.id, snapshots=snapshots)
                    for each in node.requests
                    if isinstance(each, DumpStacks)
                ),
                **node.fields,
            )
        )
        node.requests = reply.requests
        for process in node.processes:
            process.is_described = not reply.needs_info
            process.delivered = min(process.delivered, reply.resend_after_step) if reply.needs_info else process.steps
            process.is_end_delivered = process.ended_at <= self.now and not reply.needs_info
        if any(self.now < process.ended_at for process in node.processes):
            node.processes = [process for process in node.processes if not process.is_end_delivered]
