import logging
import signal
from unittest import mock

import pytest
from support.reports import node, rank

from rankwatch.agent import log as agent_log
from rankwatch.agent.log import AgentLog
from rankwatch.base.node_folder import NodeFolder
from rankwatch.hub.log import HubLog
from rankwatch.schema.ending import Ending, ReceivedSignal
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import HubFacts, Reply
from rankwatch.schema.settings import Settings

HEALTHY = node(rank(0, 2), rank(1, 2))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "node").mkdir()
    return NodeFolder(tmp_path / "node")


def reply(run_folder="/not/on/this/node"):
    return Reply(hub=HubFacts(node="head", run="run", run_folder=str(run_folder), hang_timeout_seconds=60))


def exchange(log, report=HEALTHY, answer=None, **settings):
    lines = log.attach(report, Settings(**settings)).log
    log.answered(answer or reply())
    return lines


def test_every_line_reaches_the_hubs_folder_once_though_replies_are_lost(folder, tmp_path):
    log, hub = AgentLog(folder), HubLog()
    hub.open(tmp_path)
    with log.capturing():
        for number in range(10):
            logging.getLogger("rankwatch.part").info("event %d", number)
            report = log.attach(HEALTHY, Settings())
            if number > 2:  # Until then there is no hub.
                hub.take(report)
            if number in (5, 6, 9):
                log.answered(reply())
            else:
                log.unanswered("timed out")
        hub.take(log.attach(HEALTHY, Settings()))
    with mock.patch("rankwatch.hub.log.FLUSH_SECONDS", 60):
        hub.flush()
    lines = (tmp_path / "agents.log").read_text().splitlines()
    assert all(line.startswith("node-0 ") for line in lines) and "agent of rankwatch" in lines[0]
    assert [int(line[-1]) for line in lines if "event" in line] == list(range(10))
    assert [sum(text in line for line in lines) for text in ("waiting for", "lost the hub", "again")] == [1, 1, 1]


def test_changes_are_logged_once_and_a_healthy_report_adds_nothing(folder):
    killed = rank(1, 2, alive=False, state=RankState.FAILED, ending=Ending(signal=signal.SIGKILL))
    ended = node(rank(0, 2), killed, stop_signal=ReceivedSignal(signal.SIGTERM, 1.0))
    with (log := AgentLog(folder)).capturing():
        first = exchange(log, token="the-jobs-token", linger=5.0)
        exchange(log)
        assert [exchange(log) for _ in range(3)] == [()] * 3
        exited, signalled = exchange(log, ended)
    assert first[1].endswith("settings: linger=5.0, token=<secret>")
    assert first[2].endswith("ranks 0-1 (pid 100, 101): appeared, running")
    assert exited.endswith("rank 1 (pid 101): failed, exited (SIGKILL)") and signalled.endswith("received SIGTERM")


def test_the_level_applies_to_lines_from_before_it_was_known(folder):
    with (log := AgentLog(folder)).capturing():
        logging.getLogger("rankwatch.part").warning("early")
        (line,) = exchange(log, log_level="warning")
    assert line.endswith("early")


def test_without_a_hub_the_lines_that_wait_are_bounded(folder):
    with (log := AgentLog(folder)).capturing():
        for _ in range(2 * agent_log.MAX_WAITING_LINES):
            logging.getLogger("rankwatch.part").info("event")
        batches = list(iter(lambda: exchange(log), ()))
    assert max(map(len, batches)) == agent_log.MAX_LINES_PER_REPORT
    assert sum(map(len, batches)) < agent_log.MAX_WAITING_LINES + 10 and "were dropped" in batches[-1][-1]


@pytest.mark.parametrize("sees_run_folder", [True, False])
def test_a_crash_leaves_its_traceback(folder, tmp_path, monkeypatch, sees_run_folder):
    monkeypatch.setattr(agent_log, "WRITE_SECONDS", 60)
    with pytest.raises(KeyError), (log := AgentLog(folder)).capturing():
        exchange(log, answer=reply(tmp_path) if sees_run_folder else None)
        raise KeyError("a bug")
    with (restarted := AgentLog(folder)).capturing():
        sent = "\n".join(exchange(restarted))
        text = (tmp_path / "agent-node-0.log").read_text() if sees_run_folder else sent
    assert "Traceback" in text and "KeyError: 'a bug'" in text and ("KeyError" in sent) != sees_run_folder
