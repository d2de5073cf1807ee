"""Scripted jobs for the golden tests: a real hub on a fake clock, fed by simulated agents.

This is the only part of those tests that knows the hub's classes and the agents' protocol.
"""

import asyncio
import dataclasses
import signal
from contextlib import contextmanager
from unittest import mock

import msgspec
from msgspec.structs import replace

from rankwatch.hub.http.routes import agents_app, public_app
from rankwatch.hub.hub import Hub
from rankwatch.schema.ending import Ending, Failure
from rankwatch.schema.hardware import Growth, Holder
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import NodeReport
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from support.agents import CULPRIT_LINE, GIB, GPUS, VICTIM_LINE, Agent, Training
from support.jobs import LOCAL
from support.serving import serving

CULPRIT = 5  # The rank that has the fault, in every scenario.
TOKEN = "golden-token"
WALL_CLOCK_OFFSET = 5000.0  # Keeps the two clocks apart, so that mixing them up changes the output.
READ_ROUTES = ("/metrics", "/api/v1/status", "/api/v1/findings")


class ScriptedJob:
    """A job whose steps take about a second. Each agent reports, and the hub ticks, twice a second."""

    def __init__(self, ranks=GPUS, **settings):
        self.now, self.training = 1000.0, Training(ranks, bare=True)
        self.training.step_at = self.now
        self.agents = [Agent(self.training, number) for number in range(ranks // GPUS)]
        self.edit_node = self.edit_rank = lambda report: report  # Scenarios replace these to plant a fault.
        self.responses = {}  # By route, as of `read_routes`.
        self._next_step = self.training.next_step()
        with self._wall_clock():
            self.hub = Hub(Settings(node="node-0", **settings), "golden", lambda: self.now)
        self.hub.url = "http://node-0:29590/metrics"

    @property
    def console(self):
        return "\n".join(self.agents[0].console)

    def run(self, seconds, training=True):
        with self._wall_clock():
            asyncio.run(self._run(seconds, training))

    def read_routes(self):
        with self._wall_clock(), serving(public_app(self.hub, TOKEN)) as (url, _):
            for route in READ_ROUTES:
                with LOCAL.open(url + route, timeout=30) as response:
                    self.responses[route] = response.read().decode()

    def end(self, ending_of=lambda _rank: Ending(status=0)):
        """Every rank exits, and then every launcher."""
        ended_at = self.now

        def exited(rank):
            ending = ending_of(rank.rank)
            ending = dataclasses.replace(ending, age_seconds=ending.age_seconds + self.now - ended_at)
            state, phase = (RankState.FINISHED, Phase.EXIT) if ending.status == 0 else (RankState.FAILED, rank.phase)
            return replace(rank, alive=False, state=state, phase=phase, ending=ending)

        self.edit_rank = exited
        self.run(1, training=False)
        self.edit_node = lambda node: replace(node, ended=True)
        self.run(2, training=False)

    async def _run(self, seconds, training):
        for _ in range(2 * seconds):
            self.now += 0.5
            step_ends_at = self.training.step_at + float(self._next_step[0, Column.SECONDS])
            if training and step_ends_at <= self.now:
                self.training.end_step(self._next_step, step_ends_at)
                self._next_step = self.training.next_step()
            for agent in self.agents:
                report = msgspec.msgpack.decode(agent.report(self.now), type=NodeReport)
                report = replace(report, ranks=tuple(map(self.edit_rank, report.ranks)))
                agent.take(await self.hub.receive(self.edit_node(report)), self.now)
            self.hub.tick()

    @contextmanager
    def _wall_clock(self):
        with mock.patch("time.time", lambda: self.now + WALL_CLOCK_OFFSET):
            yield


def routes():
    """The port, method and path of every HTTP route."""
    hub = ScriptedJob().hub
    apps = {"public": public_app(hub, TOKEN), "agents": agents_app(hub, TOKEN)}
    return [
        (port, route.method, route.resource.canonical) for port, app in apps.items() for route in app.router.routes()
    ]


def healthy():
    job = ScriptedJob()
    job.run(30)
    job.read_routes()
    job.end()
    return job


def straggler():
    """It recovers before the end."""
    job = ScriptedJob()
    job.run(15)
    job.training.slow = CULPRIT
    job.run(25)
    job.read_routes()
    job.training.slow = None
    job.run(45)
    job.end()
    return job


def hang():
    job = ScriptedJob()
    job.run(20)
    job.training.stuck = CULPRIT
    job.run(40, training=False)
    job.read_routes()
    job.end(lambda _rank: Ending(signal=signal.SIGTERM.value))
    return job


def crash():
    raised = Failure(error="ValueError: bad shard", where=CULPRIT_LINE, frames=(CULPRIT_LINE, VICTIM_LINE))
    cut_off = Failure(error="torch.distributed.DistBackendError: NCCL error: remote process exited", where=VICTIM_LINE)
    job = ScriptedJob()
    job.run(20)
    job.end(lambda rank: Ending(status=1, failure=raised if rank == CULPRIT else cut_off))
    job.read_routes()
    return job


def lr_mismatch():
    def halve_rate(rank):
        def halved(record):
            return replace(record, rates=tuple(rate / 2 for rate in record.rates))

        if rank.rank != CULPRIT:
            return rank
        return replace(rank, records=tuple(map(halved, rank.records)), newest=None)

    job = ScriptedJob()
    job.run(15)
    job.edit_rank = halve_rate
    job.run(15)
    job.read_routes()
    job.end()
    return job


def gpu_faults():
    """One GPU reports an Xid, and another is throttled by heat."""
    hot = {"clock_events": ("software_thermal",), "slowed_by": ("heat",), "sm_clock_hertz": 0.99e9}

    def ail(node):
        faults = {CULPRIT: {"xids": ((79, 1),)}, 2: hot | {"slowed_seconds": job.now - began_at}}
        return replace(node, gpus=tuple(replace(gpu, **faults.get(gpu.index, {})) for gpu in node.gpus))

    job = ScriptedJob()
    job.run(15)
    job.edit_node, began_at = ail, job.now
    job.run(30)
    job.read_routes()
    job.end()
    return job


def memory_faults():
    """A rank's loader workers leak, and /dev/shm is nearly full."""

    def leak(rank):
        seconds = job.now - began_at
        growth = Growth(bytes_per_second=GIB, seconds=60 + seconds, readings=60 + int(seconds), first_step=1)
        memory = replace(rank.memory, growth=((Holder.WORKERS, growth),), readings=growth.readings)
        return replace(rank, memory=memory) if rank.rank == CULPRIT else rank

    job = ScriptedJob()
    job.run(70)
    job.edit_rank, began_at = leak, job.now
    job.edit_node = lambda node: replace(node, memory=replace(node.memory, shm_available_bytes=GIB // 64))
    job.run(10)
    job.read_routes()
    job.end()
    return job


def past_series_ranks():
    """Series are by node, and only the straggler keeps its own."""
    job = ScriptedJob(ranks=2 * GPUS, series_ranks=GPUS)
    job.run(15)
    job.training.slow = CULPRIT
    job.run(25)
    job.read_routes()
    job.end()
    return job
