"""Nothing of one attempt, or of an earlier hub, may change what is found in the next."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from support.elastic_job import STARTUP_SECONDS, ElasticJob

from rankwatch.runs import run_folder, step_log
from rankwatch.schema.checks import Topic
from rankwatch.schema.hardware import Growth, Holder, RankMemory
from rankwatch.schema.overview import Span
from rankwatch.schema.report import Check, GpuReading, NodeMemory, Nonfinite, Usage
from rankwatch.schema.requests import Failed
from rankwatch.schema.status import JobPhase

GIB, DAY_SECONDS = 2**30, 86_400.0
LEAK = RankMemory(
    growth=((Holder.TRAINER, Growth(bytes_per_second=1e8, seconds=60, readings=60, first_step=1)),), readings=60
)


@pytest.fixture
def cluster(tmp_path):
    return ElasticJob(tmp_path)


def saved_steps(cluster):
    cluster.hub.recorder.flush(10)
    entries = list(step_log.read(cluster.path / run_folder.STEPS))
    return [step for entry in entries for step in range(entry.step - entry.steps + 1, entry.step + 1)]


def ever_found(cluster):
    return {finding.kind.value for finding in cluster.hub.findings.all}


def straggler_is_named(cluster, rank=1):
    cluster.slow = rank
    return cluster.run(30).open() == [("straggler", (rank,))]


def test_a_backlog_of_dead_ranks_that_comes_late_hides_no_straggler(cluster):
    cluster.launch("a", "b").run(200).cut_off("b", 7).run(4).crash().run(1).launch("a", "b").run(20)
    assert straggler_is_named(cluster)


def test_a_rank_that_made_no_step_in_the_last_attempt_hides_no_straggler(cluster):
    cluster.launch("a", "b")
    del cluster.ranks[3]  # It never gets to its first step.
    cluster.run(200)
    cluster.ranks.append(cluster.nodes["b"].processes[-1])
    cluster.crash().run(1).launch("a", "b").run(20)
    assert straggler_is_named(cluster)


def test_a_late_report_of_a_dead_rank_leaves_the_live_one_watched(cluster):
    cluster.launch("a", "b").cut_off("b", 40).run(10).crash().run(1).launch("a", "c").run(40)
    assert cluster.hub.status().state is JobPhase.RUNNING
    cluster.stuck = 2
    assert cluster.run(30).open() == [("hang", (2,))]


def test_a_rank_that_gets_its_old_pid_is_a_new_process(cluster):
    cluster.launch("a", same_pids=True).run(100)
    for _ in range(2):
        cluster.crash().run(1).launch("a", same_pids=True).run(20)
    assert (cluster.hub.status().state, cluster.hub.status().steps) == (JobPhase.RUNNING, cluster.total_steps)
    assert straggler_is_named(cluster)


def test_a_nan_in_the_last_attempt_does_not_excuse_weights_that_differ(cluster):
    cluster.launch("a", "b").run(10)
    cluster.ranks[1].fields["nonfinite"] = Nonfinite(5, lasts=True, scaled=False)
    assert cluster.run(3).open() == [("nonfinite", (1,))]
    cluster.crash(1).run(1).launch("a", "b").run(10)
    for _ in range(12):
        for rank, process in enumerate(cluster.ranks):
            weight = Check(Topic.WEIGHT, process.steps, 7, 1, (1.0 + (rank == 2), 9.0, 0.0, 0.0, 0.0), "head.weight")
            process.fields["checks"] = (weight, Check(Topic.COUNTS, process.steps, 7, 1))
        cluster.run(10)
    assert cluster.open() == [("weight_divergence", (2,))]


def test_a_leak_on_a_rank_that_has_left_resolves_and_hides_no_later_one(cluster):
    cluster.launch("a", "b").run(5)
    for node in cluster.nodes.values():
        node.fields["memory"] = NodeMemory(100 * GIB, 128 * GIB)
    cluster.ranks[3].fields["memory"] = LEAK
    assert cluster.run(3).open() == [("memory_leak", (3,))]
    assert cluster.crash(3).run(2).launch("a").run(10).open() == []
    cluster.ranks[0].fields["memory"] = LEAK
    assert cluster.run(3).open() == [("memory_leak", (0,))]


def test_a_shared_gpu_on_a_node_that_has_left_resolves(cluster):
    cluster.launch("a", "b")
    cluster.nodes["b"].fields["gpus"] = tuple(
        GpuReading(index=n, uuid=f"GPU-{n}", utilization_ratio=0.0) for n in (0, 1)
    )
    for process in cluster.ranks[2:]:
        process.fields["gpu"] = 0
    assert cluster.run(10).open() == [("gpu_shared", (2, 3))]
    assert cluster.crash(3).run(2).launch("a").run(10).open() == []


def test_a_job_that_grows_again_has_forgotten_the_node_that_it_lost(cluster):
    cluster.launch("a", "b").run(20).cut_off("b", math.inf).crash().run(2).launch("a").run(300)
    before = cluster.hub.status().rank_seconds["restarts"]
    cluster.crash().run(1).launch("a", "c").cut_off("c", 2).run(20)
    assert "node_lost" not in ever_found(cluster)
    assert sorted(cluster.hub.job.nodes) == ["a", "c"]
    assert cluster.hub.status().rank_seconds["restarts"] - before < 4 * 2 * STARTUP_SECONDS


@pytest.mark.parametrize("kind", ["memory_pressure", "gpu_throttled"])
def test_a_finding_resolves_under_a_hub_whose_node_has_a_shorter_uptime(cluster, kind):
    hot = GpuReading(index=0, uuid="GPU-0", slowed_by=("heat",), slowed_seconds=200, clock_events=("hardware_thermal",))
    fault = {"memory": NodeMemory(GIB, 128 * GIB)} if kind == "memory_pressure" else {"gpus": (hot,)}
    cluster.replace_hub(uptime_seconds=9 * DAY_SECONDS).launch("a")
    cluster.ranks[0].fields["gpu"], cluster.nodes["a"].fields = 0, fault
    assert [found for found, _ in cluster.run(10).open()] == [kind]
    cluster.replace_hub(uptime_seconds=60.0).nodes["a"].fields = {}
    assert [found for found, _ in cluster.run(5).open()] == [kind]
    assert cluster.run(25).open() == []


def test_a_restarted_hub_asks_for_the_ranks_descriptions_again(cluster):
    cluster.launch("a").run(10).hub.recorder.flush(10)
    saved = (cluster.path / run_folder.RESUME).read_bytes()
    process = cluster.ranks[1]
    process.info, process.is_described = replace(process.info, broken_hooks=("loader",)), False
    cluster.run(1).hub.recorder.flush(10)
    (cluster.path / run_folder.RESUME).write_bytes(saved)  # The hub is killed before its next save.
    assert cluster.replace_hub().run(5).open() == [("not_measuring", ())]


@pytest.mark.parametrize("seconds", range(20, 24))
def test_a_restarted_hub_saves_every_step_once(cluster, seconds):
    cluster.launch("a", "b").run(seconds).cut_off("b", 5).run(3).replace_hub().run(10).replace_hub().run(10)
    assert saved_steps(cluster) == list(range(1, cluster.total_steps + 1))
    assert not any(math.isnan(entry.table().sum()) for entry in step_log.read(cluster.path / run_folder.STEPS))
    assert sum(cluster.hub.job.totals.step_counts) == cluster.total_steps


def test_steps_that_waited_for_a_silent_node_are_saved_at_a_restart(cluster):
    cluster.launch("a", "b").run(20).cut_off("b", math.inf).run(5).crash().run(1).launch("a").run(10)
    assert saved_steps(cluster) == list(range(1, cluster.total_steps + 1))


def test_a_hang_that_a_restart_ends_stays_in_the_total_throughput(cluster):
    cluster.launch("a", "b").run(60).stuck = 1
    during = cluster.run(200).hub.status(recent=False).throughput
    assert cluster.open() == [("hang", (1,))] and during.seconds > 250
    after = cluster.crash().run(1).launch("a", "b").run(30).hub.status(recent=False).throughput
    assert after.seconds == pytest.approx(during.seconds + after.steps - during.steps, abs=3)
    assert after.samples_per_second.training == pytest.approx(during.samples_per_second.training, rel=0.01)


def test_samples_go_on_counting_after_a_shrink(cluster):
    cluster.launch("a", "b").run(50).crash().run(1).launch("a").run(10)
    assert cluster.hub.job.totals.samples == cluster.total_samples


def test_the_chart_of_memory_forgets_a_rank_that_has_left(cluster):
    def launch(*names):
        for process in cluster.launch(*names).ranks:
            process.fields["trainer"] = Usage(1.0, (1 + process.info.rank) * GIB)
        with mock.patch("time.time", lambda: cluster.now):
            gauges = cluster.run(10).hub.gauges.gauges(cluster.hub.job)
        return gauges.history[Span.RUN].lines["rank_bytes"][-1], gauges.peak_rank_bytes

    assert launch("a", "b") == pytest.approx((4 * GIB, 4 * GIB), rel=1e-3)
    cluster.crash(3)
    assert launch("a") == pytest.approx((2 * GIB, 4 * GIB), rel=1e-3)


def test_a_restarted_hub_keeps_the_collective_bytes_of_earlier_attempts(cluster):
    for _ in range(2):
        cluster.crash().run(1).launch("a").ranks[0].fields["collective_bytes"] = (100, 7)
        cluster.run(10)
    assert cluster.hub.job.ranks[0].collective_bytes == (200, 14)
    assert cluster.replace_hub().run(5).hub.job.ranks[0].collective_bytes == (200, 14)


def test_a_restarted_hub_keeps_the_steps_of_a_job_in_which_a_rank_only_runs_inference(cluster):
    for process in cluster.launch("a").ranks:
        fields = {"rate_labels": (("AdamW", 0),)} if process.info.rank else {"infers": True}
        process.info = replace(process.info, **fields)
    cluster.run(40).replace_hub().run(20).hub.recorder.flush(10)
    assert [entry.step for entry in step_log.read(cluster.path / run_folder.STEPS)][:40] == list(range(1, 41))


def test_ranks_that_outlive_the_restart_of_one_stay_watched(cluster):
    cluster.launch("a", "b").run(20)
    survivors = cluster.ranks[:3]
    del cluster.ranks[:3]
    cluster.crash(3).run(1).launch("c", "d")
    del cluster.nodes["c"], cluster.nodes["d"].processes[0]
    cluster.ranks = [*survivors, cluster.ranks[3]]
    assert [rank.node for rank in cluster.run(20).hub.status().ranks] == ["a", "a", "b", "d"]


@pytest.mark.parametrize("seed", range(40))
def test_after_any_history_a_planted_fault_is_named_and_nothing_else_is(tmp_path, seed):
    cluster, chance = ElasticJob(tmp_path, seed), random.Random(seed)
    same_pids = chance.random() < 0.3

    def launch():
        return cluster.launch(*chance.sample("abcde", chance.randint(1, 4)), same_pids=same_pids)

    launch()
    for _ in range(chance.randint(2, 10)):
        cluster.run(chance.choice([0, 1, 2, 5, 12, 40]))
        event = chance.choice(["restart", "restart", "late", "takeover"])
        if event == "restart":  # At any size, on any nodes.
            cluster.now += 0.5
            cluster.crash(chance.randrange(len(cluster.ranks)), chance.choice([0.2, 60])).run(chance.choice([0, 1, 4]))
            launch()
        elif event == "late":
            cluster.cut_off(chance.choice(list(cluster.nodes)), chance.choice([2, 8, 20, 45]))
        else:
            cluster.replace_hub(uptime_seconds=chance.choice([60.0, 9 * DAY_SECONDS]))
    assert cluster.run(70).open() == []
    assert ever_found(cluster) <= {"rank_lost", "node_lost"}  # The crashes and the cuts.
    assert (cluster.hub.status().state, cluster.hub.status().world_size) == (JobPhase.RUNNING, len(cluster.ranks))
    before, culprit = len(cluster.hub.findings.all), chance.randrange(len(cluster.ranks))
    kind = chance.choice(["straggler", "hang"])
    cluster.slow, cluster.stuck = (culprit, None) if kind == "straggler" else (None, culprit)
    assert cluster.run(35).open() == [(kind, (culprit,))]
    assert len(cluster.hub.findings.all) == before + 1
    steps = saved_steps(cluster)
    assert steps == sorted(set(steps))


def test_a_hub_that_dies_during_a_restart_admits_no_old_rank_and_counts_the_time_as_lost(cluster):
    cluster.launch("a", "b").run(20).cut_off("b", 4).crash(unnoticed_seconds=8).run(2).launch("a", "c").cut_off("c", 6)
    startup = cluster.run(1).hub.status().rank_seconds["startup"]
    cluster.hub._saver.hurry()
    attempt = cluster.run(1).replace_hub().hub.job.attempt
    spent = cluster.run(20).hub.status().rank_seconds
    assert cluster.hub.job.attempt is attempt
    assert spent["restarts"] > 4 * STARTUP_SECONDS and spent["startup"] < startup + 4 * 1.1  # And one first step.


def test_a_request_for_stacks_that_nobody_answers_leaves_a_hangs_snapshots(cluster):
    cluster.launch("a").run(10).stuck = 1
    snapshots = cluster.run(30).hub.job.attempt.snapshots
    cluster.hub.stack_dumps._ask()
    with mock.patch("support.elastic_job.NodeStacks", lambda **fields: Failed(id=fields["id"])):
        assert cluster.run(12).hub.job.attempt.snapshots == snapshots != {}


@pytest.mark.parametrize("seconds", [40, 700])
def test_a_restarted_hub_goes_on_with_the_chart_of_speed(cluster, seconds):
    with mock.patch("rankwatch.hub.hub.time", SimpleNamespace(time=lambda: 1.7e9 + cluster.now)):
        before = cluster.launch("a").run(seconds).hub.trend.pace(1.0)[Span.RUN]
        trend = cluster.replace_hub().run(20).hub.trend
    after = trend.pace(1.0)[Span.RUN]
    points = len(after.lines["steps_per_second"])
    assert after.start == before.start
    assert points * after.width_seconds == pytest.approx(cluster.total_steps, abs=after.width_seconds + 2)
    assert after.lines["steps_per_second"] == pytest.approx([1] * points, rel=0.05)
    assert after.lines["samples_per_second"] == pytest.approx([16] * points, rel=0.05)
    first_band = trend.heat([[0, 1]])[Span.RUN].percent[0]
    assert first_band[0] == -1 and first_band[-1] >= 0
