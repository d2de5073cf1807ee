"""The client, against a stand-in server. The ranks are processes that only wait."""

import os
import subprocess
import threading
from contextlib import ExitStack

import pytest
from support.jobs import wait_for
from support.ras import as_json, as_text, behind, stand_in

from rankwatch.agent.collectors import ras
from rankwatch.detectors.liveness.ras import oddity_of


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(address=None, holds=()):
            env = {"PATH": os.environ["PATH"]} | ({"NCCL_RAS_ADDR": address} if address else {})
            rank = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, pass_fds=holds)
            stack.enter_context(rank).stdin.write(b"up\n")
            rank.stdin.flush()
            rank.stdout.readline()
            return rank.pid

        yield start


def late(report):
    return oddity_of(report, is_stuck=True).ranks


def test_the_address_that_the_job_names_is_asked(start):
    with stand_in(lambda: as_json({0: 5, 1: 4}, pids=pids)) as server:
        pids = [start(server.address), start(server.address)]
        assert late(ras.ask_ras(pids)) == (1,)
    assert server.commands == ["TIMEOUT 2", "SET FORMAT json", "VERBOSE STATUS"]


def test_another_jobs_answer_is_refused_and_the_port_is_asked_again(start):
    with stand_in(lambda: answers.pop(0)) as server:
        pids = [start(server.address), start(server.address)]
        foreign = as_json({0: 4, 1: 5}, pids=[5_000_000, 5_000_001])
        answers = [foreign, as_json({0: 5, 1: 4}, pids=pids), *[foreign] * ras.ATTEMPTS]
        assert late(ras.ask_ras(pids)) == (1,)
        assert ras.ask_ras(pids) is None


def test_text_counts_if_it_names_a_rank_of_the_job_or_only_the_job_listens(start):
    with stand_in(lambda: as_text(warnings=behind(pid=named))) as server:
        named = pid = start(server.address)
        assert late(ras.ask_ras([pid])) == (11,)
        named = 5_000_000
        assert ras.ask_ras([pid]) is None
        assert late(ras.ask_ras([start(server.address, [server.fileno()])])) == (11,)


def test_the_default_port_is_asked_only_if_the_job_listens_there(start, monkeypatch):
    with stand_in(lambda: as_json({0: 5, 1: "silent"}, pids=[pid, 5_000_000])) as server:
        monkeypatch.setattr(ras, "DEFAULT_PORT", server.port)
        assert (ras.ask_ras([start()]), server.commands) == (None, [])
        pid = start(holds=[server.fileno()])
        assert late(ras.ask_ras([pid])) == (1,)


@pytest.mark.parametrize("answer", ["", "HTTP/1.1 400 Bad Request\r\n", as_json({0: 1})[:150], as_text()[:300]])
def test_a_broken_answer_is_no_report(start, answer):
    with stand_in(lambda: answer) as server:
        assert ras.ask_ras([start(server.address, [server.fileno()])]) is None


def test_a_server_that_never_answers_is_given_up(start):
    done = threading.Event()
    with stand_in(lambda: done.wait() and "") as server:
        assert ras.ask_ras([start(server.address)], seconds=0.3) is None
        wait_for(lambda: "VERBOSE STATUS" in server.commands, "the request")
        done.set()
