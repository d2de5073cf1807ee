import os
import random
import resource
import socket
import tempfile
from contextlib import ExitStack

import pytest
from support.reports import node, rank

from rankwatch.agent.collectors import descriptors
from rankwatch.detectors.hardware.descriptor_leak import DETECTOR
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.finding import State
from rankwatch.schema.settings import Settings
from rankwatch.state.job import Job

RANK, CHILD = 101, 7


@pytest.fixture
def judge(monkeypatch):
    """Runs the agent's watch and the detector on rank 1, where `count_at(second)` files are open in one process."""

    def findings(count_at, seconds, limit=1024, pid=RANK, dies_at=None):
        job, runner = Job(Settings()), DetectorRunner(detectors=[DETECTOR])
        watch = descriptors.DescriptorWatch(RANK, lambda: [CHILD])
        monkeypatch.setattr(descriptors, "count_open", lambda own: int(count_at(now)) if own == pid else 30)
        monkeypatch.setattr(descriptors, "describe", lambda *_: ("sockets", None))
        monkeypatch.setattr(descriptors, "MAX_SHARE", float("inf"))
        monkeypatch.setattr(resource, "prlimit", lambda *_: (limit, limit))
        for now in range(1, seconds):
            alive = dies_at is None or now < dies_at
            files = watch.observe(now, now) if alive else None
            job.apply(node(rank(0, 2), rank(1, 2, open_files=files, alive=alive)), now)
            runner.judge(job, now)
        return runner.findings.all

    return findings


@pytest.mark.parametrize("seed", range(8))
def test_a_leak_is_named_early_with_the_right_time_left(judge, seed):
    chance = random.Random(seed)
    limit, lasts = chance.choice([1024, 4096, 65536]), chance.uniform(40, 400)
    rate, seconds = (limit - 40) / lasts, int(lasts / 2)
    (finding,) = judge(lambda now: 40 + rate * now + chance.randrange(4), seconds, limit, (RANK, CHILD)[seed % 2])
    assert finding.ranks == (1,)
    assert finding.evidence["seconds_left"] == pytest.approx(lasts - seconds, rel=0.15)
    assert finding.summary.startswith(f"open sockets pile up in {'a child process of ' * (seed % 2)}rank 1, ")


@pytest.mark.parametrize(
    ("count_at", "limit"),
    [
        (lambda now: 40 + min(20 * now, 250), 1024),
        (lambda now: 40 + 10 * (now % 20), 1024),
        (lambda now: 40 + 500 * (now > 30), 1024),
        (lambda now: random.Random(now).randrange(40, 600), 1024),
        (lambda now: 40 + 5 * now, 2**20),
        (lambda now: 40 + 5 * now, resource.RLIM_INFINITY),
    ],
    ids=["a pool fills", "closed with each epoch", "one jump", "noise", "far from the limit", "no limit"],
)
def test_innocent_counts(judge, count_at, limit):
    assert judge(count_at, 200, limit) == []


def test_it_resolves_when_the_growth_stops_but_not_when_the_rank_dies(judge):
    assert [each.state for each in judge(lambda now: 40 + 20 * min(now, 30), 100)] == [State.RESOLVED]
    assert [each.state for each in judge(lambda now: 40 + 20 * now, 100, dies_at=49)] == [State.OPEN]


def _pipe(stack, _folder):
    for end in os.pipe():
        stack.callback(os.close, end)


@pytest.mark.parametrize(
    ("kind", "opens"),
    [
        ("sockets", lambda stack, _: stack.enter_context(socket.socket(socket.AF_UNIX))),
        ("pipes", _pipe),
        ("eventfd descriptors", lambda stack, _: stack.callback(os.close, os.eventfd(0))),
        ("files", lambda stack, folder: stack.enter_context((folder / "log \udcff").open("w"))),
        ("deleted files", lambda stack, folder: stack.enter_context(tempfile.TemporaryFile(dir=folder))),  # noqa: SIM115
    ],
)
def test_real_descriptors_are_counted_and_told_apart(tmp_path, kind, opens):
    with ExitStack() as stack:
        for _ in range(200):
            opens(stack, tmp_path)
        assert descriptors.count_open(os.getpid()) >= 200
        found, example = descriptors.describe(os.getpid(), 200)
    assert found == kind
    assert example.encode().startswith(bytes(tmp_path)) if "files" in kind else example is None
