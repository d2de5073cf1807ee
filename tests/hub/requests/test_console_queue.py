"""Whatever is lost or restarted, everything is told, and told once."""

import asyncio
import random
import threading
from unittest import mock

import pytest
from support.jobs import wait_for
from support.nodes import Cluster, Node
from support.receiver import receiving

from rankwatch.detectors.speed.sampling import Sampling
from rankwatch.hub.sinks import webhook
from rankwatch.schema.ending import Ending
from rankwatch.schema.report import Nonfinite


def spoil_loss(cluster):
    cluster.nodes[0].rank_fields[1] = {"nonfinite": Nonfinite(2, True, False)}


@pytest.mark.parametrize("seed", range(10))
def test_every_line_is_printed_once_and_in_order(tmp_path, seed):
    rng, cluster = random.Random(seed), Cluster(tmp_path).run(1)
    (node,) = cluster.nodes
    for number in range(30):
        cluster.hub.say(f"line {number}")
        node.hears_replies = rng.random() < 0.6
        cluster.run(0.5)
        rng.choice([node.restart_agent, cluster.restart_hub, list, list])()
    node.hears_replies = True
    cluster.run(1)
    assert node.said("] line ") == [f"[rankwatch] line {number}" for number in range(30)]


@pytest.mark.parametrize("was_heard", [True, False])
def test_a_line_is_printed_once_when_rank_0_moves(tmp_path, was_heard):
    cluster = Cluster(tmp_path).run(2)
    (old,) = cluster.nodes
    cluster.hub.say("news")
    old.hears_replies = was_heard
    cluster.run(0.5)
    old.start((2, 3), 4)
    cluster.nodes.insert(0, new := Node(cluster, "new", ()))
    new.start((0, 1), 4)
    cluster.run(3)
    assert (len(old.said("news")), len(new.said("news"))) == (was_heard, not was_heard)


def test_the_hub_concludes_only_once_the_summary_is_printed(tmp_path):
    cluster = Cluster(tmp_path).run(2)
    (node,) = cluster.nodes
    node.end(Ending(status=0), Ending(status=0))
    disk = threading.Event()

    async def report_twice():
        first = asyncio.create_task(cluster.hub.receive(node.report(False)))
        await asyncio.sleep(0)
        second = await cluster.hub.receive(node.report(False))  # The agent has given up on the first.
        disk.set()
        return await first, second

    with mock.patch.object(cluster.hub.recorder, "flush", lambda _seconds: disk.wait()):
        assert [reply.concluded for reply in asyncio.run(report_twice())] == [False, False]
    cluster.run(1)
    assert len(node.said("run finished")) == 1 and node.reply.concluded
    cluster.restart_hub()
    cluster.run(1)
    assert len(node.said("run finished")) == 1 and node.reply.concluded


@pytest.fixture
def inbox(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook, "GAP_SECONDS", 0.0)
    with receiving() as inbox:
        yield inbox


@pytest.mark.parametrize("was_told", [True, False])
def test_a_restarted_hub_tells_exactly_what_was_not_told(tmp_path, inbox, was_told):
    cluster = Cluster(tmp_path, webhook=inbox.url).run(2)
    spoil_loss(cluster)
    with mock.patch.object(Sampling, "is_awaited", lambda *_: not was_told):  # As if for its source line.
        (finding,) = cluster.run(2).saved().findings
        cluster.hub.sinks.drain(60)
        cluster.run(0.5)
    assert len(inbox.messages) == was_told
    for _ in range(2):
        cluster.restart_hub()
        cluster.run(8).hub.sinks.drain(60)
        cluster.run(0.5)
    cluster.saved()
    assert len(cluster.nodes[0].said("NONFINITE")) == len(inbox.messages) == 1
    assert (cluster.path / f"{finding.id}.json").exists()


def test_a_message_that_the_webhook_had_not_taken_is_posted_again(tmp_path, inbox):
    cluster = Cluster(tmp_path, webhook=inbox.url).run(2)
    inbox.open.clear()
    spoil_loss(cluster)
    cluster.run(2)
    wait_for(lambda: inbox.messages, "the first try")
    cluster.restart_hub()
    inbox.open.set()
    cluster.run(2).hub.sinks.drain(60)
    assert (len(inbox.messages), len(cluster.nodes[0].said("NONFINITE"))) == (2, 1)
