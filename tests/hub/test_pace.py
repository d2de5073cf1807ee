"""When the hub allows a gap in an agent's reports, and what ends one."""

import asyncio
import itertools

import pytest
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server
from msgspec.structs import replace
from support.reports import node, rank, record

from rankwatch.hub import pace
from rankwatch.hub.http.routes import public_app
from rankwatch.hub.hub import Hub
from rankwatch.runs import run_folder, step_log
from rankwatch.schema.report import MAX_GAP_SECONDS, Nonfinite
from rankwatch.schema.requests import Done, DumpStacks
from rankwatch.schema.settings import Settings


class SteadyJob:
    """Ten steps a second, with one rank on each node, and agents that always ask for a gap."""

    def __init__(self, nodes=1, can_wake=True, **settings):
        self.now, self.step, self.wakes, self._replies = 1000.0, 0, 0, [None] * nodes
        self.hub = Hub(Settings(**settings), "run", lambda: self.now)
        self.hub.pace.wake_agent = self._wake if can_wake else None

    def _wake(self):
        self.wakes += 1

    async def report(self, seconds=1, is_steady=True, **fields):
        """Train, report and tick. Returns the gap that the reply allows."""
        steps = range(self.step + 1, self.step + 10 * seconds + 1)
        self.now, self.step = self.now + seconds, steps[-1]
        for number, reply in enumerate(self._replies):
            own = rank(number, len(self._replies), map(record, steps), **fields)
            answers = tuple(Done(id=request.id) for request in (reply.requests if reply else ()))
            report = node(own, name=f"node-{number}", is_steady=is_steady, has_console=not number)
            self._replies[number] = await self.hub.receive(replace(report, answers=answers))
        self.hub.tick()
        return self._replies[0].gap_seconds

    def train(self, reports, **options):
        async def run():
            return [await self.report(**options) for _ in range(reports)]

        return asyncio.run(run())


@pytest.fixture
def job():
    """In a gap."""
    job = SteadyJob()
    assert job.train(70)[-1] == MAX_GAP_SECONDS
    job.wakes = 0
    return job


def test_gaps_begin_once_the_start_is_judged_and_grow_with_the_run():
    gaps = SteadyJob().train(70)
    assert not any(gaps[:7])
    assert (gaps[20], gaps[-1]) == (pytest.approx(10), MAX_GAP_SECONDS)


@pytest.mark.parametrize("options", [{"nodes": 2}, {"can_wake": False}, {"trackers": ("wandb",)}])
def test_some_jobs_have_no_gaps(options):
    assert not any(SteadyJob(**options).train(30))


def test_an_agent_that_has_seen_a_change_gets_no_gap(job):
    assert job.train(1, is_steady=False) == [0]
    assert not job.hub.pace.is_in_gap


def test_a_gap_opens_no_finding_and_wakes_nobody(job):
    assert job.train(5, seconds=30) == [MAX_GAP_SECONDS] * 5
    assert (job.hub.findings.all, job.wakes) == ([], 0)


def test_a_finding_in_the_report_that_began_a_gap_ends_it(job):
    assert job.train(3, nonfinite=Nonfinite(700, True, False)) == [MAX_GAP_SECONDS, 0, 0]
    assert job.wakes


def test_a_request_or_a_console_line_wakes_the_agent(job):
    job.hub.say("news")
    assert job.wakes == 1
    job.hub.job.broker.ask(["node-0"], DumpStacks(), expires_seconds=5)
    assert job.wakes == 2
    assert job.train(1) == [0]


def test_the_steps_of_a_gap_are_saved_with_the_times_at_which_they_ended(job, tmp_path):
    path = run_folder.create(tmp_path, run_folder.Manifest(format=run_folder.FORMAT))
    job.hub.record_in(path)
    job.train(1, seconds=30)
    job.hub.recorder.flush(60)
    entries = list(step_log.read(path / run_folder.STEPS))
    assert len(entries) == 300
    assert entries[-1].time - entries[0].time == pytest.approx(26, abs=0.2)
    assert max(after.time - before.time for before, after in itertools.pairwise(entries)) < 4.2


def test_the_hub_ticks_in_a_gap_only_for_a_report_or_when_one_is_overdue(job):
    async def run():
        assert not await job.hub.pace.wait(0, 0)
        waiting = asyncio.create_task(job.hub.pace.wait(3600, 3600))
        await asyncio.sleep(0)
        await job.hub.receive(node(rank(0, 1), is_steady=True))
        assert await waiting
        job.hub.tick()
        job.now += MAX_GAP_SECONDS + pace.LATE_SECONDS
        assert await job.hub.pace.wait(3600, 3600) and not job.hub.pace.is_in_gap

    asyncio.run(run())


def test_an_agent_that_never_ends_its_gap_is_lost(job):
    job.now += MAX_GAP_SECONDS
    for _ in range(17):
        job.now += 1
        job.hub.tick()
    assert [finding.kind.value for finding in job.hub.findings.open] == ["node_lost"]


@pytest.mark.parametrize(("answers", "steps"), [(True, 900), (False, 700)])
def test_a_reader_gets_a_new_report_or_else_the_last(job, monkeypatch, answers, steps):
    monkeypatch.setattr(pace, "READER_SECONDS", 60 if answers else 0)
    reports = []
    job.hub.pace.wake_agent = lambda: answers and reports.append(asyncio.ensure_future(job.report(20)))

    async def run():
        async with Client(Server(public_app(job.hub, "token"))) as client:
            job.now += 1
            await client.get("/healthz")
            assert not reports
            return [(await (await client.get("/api/v1/status")).json())["steps"] for _ in range(2)]

    assert asyncio.run(run()) == [steps, steps]
    assert len(reports) == answers and job.hub.pace.is_in_gap
    job.now += pace.LATE_SECONDS
    assert answers or (asyncio.run(job.hub.pace.wait(0, 0)) and not job.hub.pace.is_in_gap)
