"""The agent's sampling for advice, with a real slot and py-spy's output scripted."""

import linecache
import os
import threading
from types import SimpleNamespace

import pytest
from support.reports import record

from rankwatch.agent import loop_sampler
from rankwatch.agent.collectors import statements
from rankwatch.agent.requests import sample_stacks
from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.report import RankReport, Usage

SCRIPT = "for x in loader:\n    loss = model(x)\n    log(loss)\n"
MODULE = "_call_impl (/env/site-packages/torch/nn/modules/module.py:1)"


class Inline(threading.Thread):
    def start(self):
        self.run()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Reports once a second for a job of ten steps a second. Returns when windows began, and what was sent."""
    script = tmp_path / "train.py"
    script.write_text(SCRIPT)

    def run(seconds, log_samples=0, rank=0, hub_restarts_at=None, **phases):
        slot, now, windows, sent = SlotWriter(), [0.0], [], []
        info = SimpleNamespace(rank=RankInfo(rank=rank, world_size=64))
        view = SimpleNamespace(alive=True, is_training=True, slot=slot, info=info)
        view.processes = SimpleNamespace(pid=os.getpid())

        def train(seconds):
            now[0] += seconds
            slot.write_record(record(int(10 * now[0]), **phases).totals, (), closing=False)

        def py_spy(_view, seconds, *_, **__):
            windows.append(now[0])
            train(seconds)
            main = f"thread (1): MainThread;<module> ({script}:"
            return [f"{main}2);{MODULE} {150 - log_samples}\n{main}3) {log_samples}\n"]

        monkeypatch.setattr(sample_stacks, "record", py_spy)
        monkeypatch.setattr(loop_sampler, "time", SimpleNamespace(monotonic=lambda: now[0]))
        monkeypatch.setattr(loop_sampler, "threading", SimpleNamespace(Thread=Inline, Event=threading.Event))
        sampler = loop_sampler.LoopSampler(pytest.fail)
        while now[0] < seconds:
            train(1)
            report = RankReport(rank=rank, pid=1, trainer=Usage(now[0] / 4, 0), workers=Usage(now[0] / 2, 0))
            if samples := sampler.undelivered([view], [report], SimpleNamespace(reading=lambda _: None)):
                sent.append(samples)
            sampler.delivered(hub_is_new=now[0] == hub_restarts_at)
        return windows, sent

    return run


def test_a_tuned_job_is_sampled_less_and_less_often(run):
    windows, sent = run(9000, forward=0.1)
    assert windows == [1, 61, 301, 1501, 5101, 8701]
    assert len(sent) == len(windows) + 1
    assert sent[-1].busy_cores == 0.75


def test_a_job_that_loses_time_is_sampled_for_longer_at_first(run):
    windows, sent = run(50, log_samples=60, forward=0.06, other=0.04)
    assert windows == [1, 5, 9, 13, 17]
    assert (sent[-1].lines[1].time_ratio, sent[-1].sources[1][1]) == (0.4, "log(loss)")
    assert sent[-1].aside_in_forward_ratio == 0


def test_samples_go_out_without_their_text_if_the_scripts_file_server_hangs(run, monkeypatch, tmp_path):
    answers, getlines = threading.Event(), linecache.getlines

    def read(file, *rest):
        if file == str(tmp_path / "train.py"):
            answers.wait(30)
        return getlines(file, *rest)

    monkeypatch.setattr(statements, "linecache", SimpleNamespace(getlines=getlines))  # The sampler's thread may wait.
    monkeypatch.setattr(linecache, "getlines", read)
    _, sent = run(10, log_samples=60, forward=0.06, other=0.04)
    answers.set()
    assert sent[-1].lines and not sent[-1].sources


def test_time_on_an_unneeded_line_that_no_other_phase_holds_is_in_forward(run):
    assert run(50, log_samples=60, forward=0.1)[1][-1].aside_in_forward_ratio == pytest.approx(0.4)


def test_a_restarted_hub_gets_the_samples_again(run):
    _, sent = run(30, hub_restarts_at=20, forward=0.1)
    assert [samples.samples for samples in sent] == [0, 150, 150]


def test_other_nodes_sample_nothing(run):
    assert run(30, rank=3, other=0.1) == ([], [])
