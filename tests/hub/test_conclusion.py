"""When a job is over, how it is said to have ended, and who is blamed."""

import asyncio
import json
import random
from signal import SIGABRT, SIGINT, SIGKILL, SIGSEGV, SIGTERM, SIGUSR1

import pytest
from support.jobs import LOCAL
from support.nodes import Cluster
from support.serving import serving

from rankwatch.hub.http import routes
from rankwatch.schema.ending import STOP_SIGNALS, Ending, Failure, ReceivedSignal
from rankwatch.schema.finding import Kind
from rankwatch.schema.phases import Phase
from rankwatch.schema.requests import (
    DumpStacks,
)
from rankwatch.views.console import headline

CLOSED = Failure(error="RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer")
TERMINATED, KILLED, DONE = Ending(signal=SIGTERM), Ending(signal=SIGKILL), Ending(status=0)
HANDLED = Ending(status=0, asked_to_stop=True, handled_signal=SIGTERM)
INTERRUPTED = Ending(status=1, failure=Failure(error="KeyboardInterrupt"))


def hung(folder, **settings):
    cluster = Cluster(folder, hang_after=5, **settings).run(5)
    cluster.nodes[0].rank_fields[0] = {"waiting_in": "all_reduce", "sequences": (8,)}
    cluster.nodes[0].rank_fields[1] = {"sequences": (7,)}
    return cluster


@pytest.mark.parametrize(
    ("endings", "outcome", "words"),
    [
        ((DONE, DONE), "finished", "finished"),
        ((TERMINATED, TERMINATED), "cancelled", "was stopped by SIGTERM"),
        ((Ending(), TERMINATED), "cancelled", "was stopped by SIGTERM"),
        ((Ending(status=128 + SIGUSR1),) * 2, "cancelled", "was stopped by SIGUSR1"),
        ((INTERRUPTED, INTERRUPTED), "cancelled", "was stopped by SIGINT"),
        ((HANDLED, HANDLED), "cancelled", "was stopped by SIGTERM"),
        ((KILLED, KILLED), "cancelled", "was killed by SIGKILL"),
        ((TERMINATED, Ending(signal=SIGSEGV)), "failed", "failed with SIGSEGV"),
        ((TERMINATED, Ending(status=1, failure=Failure(error="ValueError: bad"))), "failed", "failed"),
    ],
)
@pytest.mark.parametrize("ignore", [(), (Kind.RANK_LOST,)])
def test_the_ending_is_printed_and_saved(tmp_path, endings, outcome, words, ignore):
    cluster = Cluster(tmp_path, ignore=ignore).run(3)
    assert cluster.hub.status().ending is None
    cluster.nodes[0].end(*endings)
    ended_at = cluster.now
    ending = cluster.run(3).saved().status.ending
    assert len(cluster.nodes[0].said(f"run {words} after 6 steps")) == 1
    assert (ending.outcome, ending.at) == (outcome, pytest.approx(ended_at, abs=0.5))


@pytest.mark.parametrize("number", [SIGKILL, *STOP_SIGNALS])
def test_nobody_is_blamed_when_every_process_gets_the_signal(tmp_path, number):
    for seed in range(12):
        rng = random.Random(seed)
        (folder := tmp_path / str(seed)).mkdir()
        cluster = Cluster(folder, nodes=rng.randint(1, 3)).run(1)
        for node in cluster.nodes:
            # Some live to see a broken connection, and the status of some is missed.
            kinds = [{"signal": number}, {"signal": number, "failure": CLOSED}, {"status": 1, "failure": CLOSED}, {}]
            endings = [Ending(age_seconds=rng.uniform(0, 0.3), **rng.choice(kinds)) for _ in node.ranks]
            if number == SIGKILL:
                node.end(*endings, launcher_ending=Ending(age_seconds=rng.uniform(0, 0.5), signal=number))
            else:
                node.end(*endings, stop_signal=ReceivedSignal(number, rng.uniform(0, 0.5)))
        assert cluster.run(2).findings() == []
        assert (cluster.hub.status().ending.outcome, cluster.hub.status().ending.signal) == ("cancelled", number.name)


@pytest.mark.parametrize(
    "node",
    [
        {"launcher_ending": Ending(status=1)},
        {"launcher_ending": Ending(signal=SIGKILL, age_seconds=60)},
        {"stop_signal": ReceivedSignal(SIGUSR1, 1)},
    ],
    ids=["the launcher cleaned up", "the launcher was long gone", "after a warning"],
)
def test_a_rank_that_was_killed_alone_is_still_blamed(tmp_path, node):
    cluster = Cluster(tmp_path).run(2)
    cluster.nodes[0].end(Ending(status=1, failure=CLOSED), Ending(signal=SIGKILL, age_seconds=0.1), **node)
    assert cluster.run(2).findings() == [("rank_lost", (1,), "open")]


def test_one_node_killed_among_others_is_blamed_whole(tmp_path):
    cluster = Cluster(tmp_path, nodes=2).run(2)
    cluster.nodes[0].end(*[Ending(status=1, failure=CLOSED)] * 2, launcher_ending=Ending(status=1))
    first = Ending(signal=SIGKILL, age_seconds=0.2)
    cluster.nodes[1].end(first, Ending(signal=SIGKILL, failure=CLOSED), launcher_ending=first)
    assert cluster.run(2).findings() == [("rank_lost", (2, 3), "open")]
    assert cluster.nodes[0].said("run failed") and not cluster.nodes[1].printed


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (TERMINATED, "stopped by SIGTERM"),
        (HANDLED, "stopped by SIGTERM"),
        (Ending(signal=SIGINT), "stopped by SIGINT"),
        (KILLED, "killed by SIGKILL"),
    ],
)
@pytest.mark.parametrize("cleans_up", [False, True])
def test_a_hang_stays_open_when_the_job_is_stopped(tmp_path, ending, words, cleans_up):
    cluster = hung(tmp_path).run(16, training=False)
    (node,) = cluster.nodes
    assert cluster.findings() == [("hang", (1,), "open")]
    if cleans_up:
        node.rank_fields[1] |= {"leaving": True, "phase": Phase.EXIT, "mark_age_seconds": 0.0}
        cluster.run(2, training=False)
    node.end(ending, ending)
    assert cluster.run(2).findings() == [("hang", (1,), "open")]
    assert node.said(f"run hung and was then {words} after")


@pytest.mark.parametrize(
    ("number", "trains_on_seconds", "saves_seconds", "outcome"),
    [
        (SIGTERM, 0, 0, "cancelled"),
        (SIGTERM, 2, 10, "cancelled"),
        (SIGINT, 2, 0, "cancelled"),
        (SIGTERM, 40, 0, "finished"),
        (SIGUSR1, 2, 0, "finished"),
    ],
)
def test_a_script_that_returns_soon_after_the_job_was_signalled_is_cancelled(
    tmp_path, number, trains_on_seconds, saves_seconds, outcome
):
    cluster = Cluster(tmp_path).run(3 + trains_on_seconds).run(saves_seconds, training=False)
    cluster.nodes[0].end(DONE, DONE, stop_signal=ReceivedSignal(number, trains_on_seconds + saves_seconds))
    ending = cluster.run(2).saved().status.ending
    assert (ending.outcome, ending.signal) == (outcome, number.name if outcome == "cancelled" else None)
    assert cluster.findings() == []


@pytest.mark.parametrize(("seconds_later", "launcher"), [(5, None), (1, Ending(status=0, age_seconds=0.5))])
def test_a_signal_that_cleans_up_after_a_finished_job_does_not_cancel_it(tmp_path, seconds_later, launcher):
    cluster = Cluster(tmp_path).run(3).run(5, training=False)
    done = Ending(status=0, age_seconds=seconds_later)
    cluster.nodes[0].end(done, done, launcher_ending=launcher, stop_signal=ReceivedSignal(SIGTERM, 0))
    assert cluster.run(2).saved().status.ending.outcome == "finished"


def test_a_signal_to_one_node_does_not_cancel_a_job_that_finished(tmp_path):
    cluster = Cluster(tmp_path, nodes=2).run(3)
    cluster.nodes[0].end(DONE, DONE)
    cluster.nodes[1].end(DONE, DONE, stop_signal=ReceivedSignal(SIGTERM, 0))
    assert cluster.run(2).saved().status.ending.outcome == "finished"


def test_a_hang_resolves_if_the_job_then_finishes(tmp_path):
    cluster = hung(tmp_path).run(16, training=False)
    cluster.nodes[0].end(DONE, DONE)
    assert cluster.run(2).findings() == [("hang", (1,), "resolved")]
    assert cluster.nodes[0].said("run finished")


def test_ranks_that_exit_on_ctrl_c_are_not_shown_as_failed(tmp_path):
    cluster = Cluster(tmp_path).run(3)
    cluster.nodes[0].rank_fields = {rank: {"phase": Phase.EXIT, "leaving": True} for rank in (0, 1)}
    cluster.nodes[0].end(INTERRUPTED, INTERRUPTED)
    with (
        serving(routes.public_app(cluster.run(2).hub, "token")) as (url, _),
        LOCAL.open(f"{url}/page/overview") as reply,
    ):
        assert [row["doing"] for row in json.load(reply)["ranks"]] == ["exit", "exit"]


def test_a_job_that_died_with_its_agent_is_not_running(tmp_path):
    cluster = Cluster(tmp_path).run(3)
    asyncio.run(cluster.hub.consider_ending(abandoned=True))
    assert (cluster.saved().status.state, cluster.findings()) == ("failed", [])


def test_the_folder_of_a_killed_hub_says_when_the_job_was_last_seen(tmp_path):
    status = Cluster(tmp_path).run(2.5).saved().status
    assert headline(status).startswith("run was last seen running at 1970-01-01 00:16:42 UTC, after 5 steps")


def test_an_elastic_job_is_judged_after_rank_0s_node_has_left(tmp_path):
    cluster = Cluster(tmp_path, nodes=2).run(3)
    leaver, stayer = cluster.nodes
    leaver.end(TERMINATED, TERMINATED)
    cluster.run(10, training=False).nodes.remove(leaver)
    stayer.start((0, 1), 2)
    cluster.run(5)
    assert cluster.hub.ended_at is None and not leaver.said(" steps on ")
    stayer.end(TERMINATED, Ending(signal=SIGSEGV))
    assert cluster.run(6).findings() == [("rank_lost", (1,), "open")]
    assert len(stayer.said("run failed with SIGSEGV")) == 1


def test_the_last_node_prints_the_summary_if_rank_0_never_comes_back(tmp_path):
    cluster = Cluster(tmp_path, nodes=2).run(3)
    leaver, stayer = cluster.nodes
    leaver.end(TERMINATED, TERMINATED)
    cluster.run(10, training=False).nodes.remove(leaver)
    stayer.end(TERMINATED, TERMINATED)
    cluster.run(1)
    assert len(stayer.said("was stopped by SIGTERM")) == 1 and stayer.reply.concluded


def test_a_job_that_cannot_outlive_rank_0s_node_is_summed_up_without_the_others(tmp_path):
    cluster = Cluster(tmp_path, nodes=2).run(3)
    cluster.nodes[0].end(TERMINATED, TERMINATED, ends_job=True)
    assert cluster.run(5, training=False).nodes[0].said("was stopped by SIGTERM")


@pytest.mark.parametrize("ignore", [(), (Kind.HANG,)])
def test_an_ignored_hang_asks_for_no_stacks_and_says_that_it_will_not_abort(tmp_path, ignore):
    cluster = hung(tmp_path, ignore=ignore, abort_after=600.0)
    asked = [type(each) for _ in range(30) for each in cluster.run(0.5, training=False).nodes[0].reply.requests]
    assert (DumpStacks in asked) == (not ignore)
    assert len(cluster.nodes[0].said("RANKWATCH_ABORT_AFTER won't end a hung job")) == len(ignore)


def test_ranks_that_nccl_aborted_for_a_dead_node_are_not_blamed_after_the_restart(tmp_path):
    cluster = Cluster(tmp_path, nodes=2).run(3)
    cluster.nodes.pop()
    (survivor,) = cluster.run(1, training=False).nodes
    survivor.end(Ending(signal=SIGABRT), Ending(signal=SIGABRT), ended=False)
    cluster.run(2, training=False)
    survivor.start((0, 1), 2)
    assert [finding for finding in cluster.run(3, training=False).findings() if finding[0] == "rank_lost"] == []


def test_a_node_that_ends_after_the_summary_leaves_no_running_folder(tmp_path):
    cluster = Cluster(tmp_path, nodes=2).run(3)
    cluster.nodes[0].end(HANDLED, HANDLED, ends_job=True)
    cluster.run(6, training=False).nodes[1].end(HANDLED, HANDLED)
    status = cluster.run(1).saved().status
    assert (status.state, status.ending.outcome) == ("finished", "cancelled")
