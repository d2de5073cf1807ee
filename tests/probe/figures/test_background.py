"""The threads that read the script's Prometheus metrics and feed the trackers."""

import json
import os
import socket
import threading
import time
from types import SimpleNamespace

import prometheus_client
import pytest
from prometheus_client import start_http_server
from support.fleet import Fleet
from support.jobs import wait_for

from rankwatch.agent.ranks.figures import FigureReader
from rankwatch.agent.ranks.script_metrics import ScriptMetricsReader
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.probe.hooks import prometheus
from rankwatch.probe.trackers import feed
from rankwatch.schema.figures import TRACKER_FILE, FigureArea, metrics_file


@pytest.fixture
def context(watched, tmp_path, monkeypatch):
    monkeypatch.setattr(prometheus, "MIN_SECONDS", 0.01)
    monkeypatch.setattr(feed, "LOOK_SECONDS", 0.01)
    monkeypatch.setattr(feed, "RETRY_SECONDS", 0.01)
    watched.context.folder = NodeFolder(tmp_path)
    return watched.context


def test_metrics_are_collected_on_another_thread_and_sent_until_delivered(context, request):
    threads, gauge = set(), prometheus_client.Gauge("queue_length", "Waiting.")
    request.addfinalizer(lambda: prometheus_client.REGISTRY.unregister(gauge))
    gauge.set_function(lambda: threads.add(threading.current_thread()) or 7)
    metrics, reader = prometheus._ScriptMetrics(context, context.new_hook("own")), ScriptMetricsReader(context.folder)
    metrics.see_library(prometheus_client)
    metrics.close()
    info = SimpleNamespace(rank=context.info, launch=SimpleNamespace(process=ProcessId.of(os.getpid())))
    views = [SimpleNamespace(slot=SimpleNamespace(inode=1), figures=FigureReader(context.slot.live), info=info)]
    [sent] = wait_for(lambda: reader.undelivered(views), "the metrics")
    assert "queue_length{\0} 7.0\n" in [family.lines for family in sent.families]
    assert threads and threading.main_thread() not in threads
    reader.delivered(hub_is_new=False)
    assert reader.undelivered(views) == ()
    reader.delivered(hub_is_new=True)
    assert reader.undelivered(views) == (sent,)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_until_no_metrics_lock_is_held(context, request, monkeypatch):
    monkeypatch.setattr(prometheus, "WAIT_SECONDS", 60)
    lock, held, gauge = threading.Lock(), threading.Event(), prometheus_client.Gauge("slow", "Slow.")
    request.addfinalizer(lambda: prometheus_client.REGISTRY.unregister(gauge))

    def read():
        with lock:
            held.set()
            return time.sleep(0.1) or 1

    gauge.set_function(read)
    metrics = prometheus._ScriptMetrics(context, context.new_hook("own"))
    metrics.see_library(prometheus_client)
    assert held.wait(60)
    if not (child := os.fork()):
        os._exit(lock.locked())
    metrics.close()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_metrics_of_a_rank_that_a_launcher_forked_are_read(context, request, monkeypatch):
    monkeypatch.setattr(prometheus, "WAIT_SECONDS", 10)
    gauge = prometheus_client.Gauge("forked", "Forked.")
    request.addfinalizer(lambda: prometheus_client.REGISTRY.unregister(gauge))
    folder, context.folder, context.joined = context.folder, None, False  # A launcher is no rank.
    metrics = prometheus._ScriptMetrics(context, context.new_hook("own"))
    metrics.see_library(prometheus_client)
    if not (child := os.fork()):
        try:
            context.folder = folder
            metrics.start()
            metrics.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert b"forked" in (folder.read(metrics_file(child)) or b"")


def test_a_port_clash_is_explained_and_still_raised(context, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        start_http_server(taken.getsockname()[1], "127.0.0.1")
    assert "Remove that call: rankwatch serves every rank's metrics" in capfd.readouterr().err


class Tracker:
    def __init__(self):
        self.run, self.got, self.tries, self.is_down = None, [], 0, False
        self.answers = threading.Event()
        self.answers.set()

    def find_run(self):
        return self.run

    def send(self, run, update):
        self.tries += 1
        self.answers.wait()
        if self.is_down:
            raise ConnectionError("refused")
        self.got.append((run, update))


@pytest.fixture
def tracker(context):
    tracker = Tracker()
    tracker.feed = feed.Feed("mlflow", tracker, context, context.new_hook("mlflow"))
    yield tracker
    tracker.answers.set()
    tracker.feed.close()


def hand_over(fleet, context):
    """What the agent does."""
    fleet.hub.sinks.flush(60)
    fleet.report().hub.sinks.flush(60)
    context.folder.write(TRACKER_FILE, fleet.hub.sinks.for_ranks.take("node-0"))


def test_a_run_gets_the_figures_and_each_state_of_a_finding_once(context, tracker):
    fleet = Fleet(4, trackers=("mlflow",)).train(15).train(30, who=[2], data=0.4)
    hand_over(fleet, context)
    tracker.feed.flush()
    assert (tracker.got, FigureReader(context.slot.live).area[FigureArea.TRACKED]) == ([], 0)
    tracker.run = "run-1"
    [(run, first)] = wait_for(lambda: tracker.got, "an update")
    assert (run, first.numbers["findings/open_warning"]) == ("run-1", 1) and 40 < first.step <= 45
    assert first.findings["straggler-1"].startswith("STRAGGLER: rank 2 spends")
    assert FigureReader(context.slot.live).area[FigureArea.TRACKED] == 1
    for count, is_resolved in ((2, True), (3, False)):
        hand_over(fleet.train(60), context)
        wait_for(lambda count=count: len(tracker.got) == count, "the next update")
        assert ["resolved after" in text for text in tracker.got[-1][1].findings.values()] == [True] * is_resolved


def test_a_tracker_that_is_down_is_named_once_and_later_gets_what_it_missed(context, tracker, capfd):
    context.folder.write(TRACKER_FILE, json.dumps({"step": 5, "findings": {"hang-1": "HANG"}}).encode())
    tracker.is_down, tracker.run = True, "run-1"
    wait_for(lambda: tracker.tries > 2, "three tries")
    tracker.is_down = False
    assert wait_for(lambda: tracker.got, "an update") == [("run-1", feed.Update(5, {}, {"hang-1": "HANG"}))]
    assert capfd.readouterr().err.count("can't write to mlflow (ConnectionError: refused)") == 1


def test_figures_go_on_after_a_restart_has_set_the_step_back(context, tracker):
    tracker.run = "run-1"
    for count, step in enumerate((500, 3, 4), 1):  # The first was left by the attempt before.
        context.folder.write(TRACKER_FILE, json.dumps({"step": step}).encode())
        wait_for(lambda count=count: len(tracker.got) == count, "an update")
    assert [update.step for _, update in tracker.got] == [500, 3, 4]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_that_ends_a_run_does_not_wait_for_its_parents_thread(tracker):
    if not (child := os.fork()):
        threading.Condition.wait_for = lambda *_: os._exit(1)
        tracker.feed.flush()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_a_tracker_that_never_answers_does_not_keep_the_rank(context, tracker, monkeypatch):
    monkeypatch.setattr(feed, "LAST_SECONDS", 0.05)
    context.folder.write(TRACKER_FILE, b'{"step": 5}')
    tracker.answers.clear()
    tracker.run = "run-1"
    wait_for(lambda: tracker.tries, "a try")
    tracker.feed.close()
    assert tracker.got == []


@pytest.mark.parametrize("has_run", [False, True])
def test_the_console_says_if_no_rank_opened_a_run(has_run):
    fleet = Fleet(2, trackers=("wandb",)).train(3)
    if has_run:
        fleet.hub.sinks.for_ranks.take("node-0")
    fleet.finish().hub.sinks.flush(60)
    assert any("no rank has opened a wandb run" in text for text in fleet.hub.lines.waiting().values()) != has_run
