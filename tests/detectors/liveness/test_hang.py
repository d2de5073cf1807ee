import msgspec
import pytest
from support.ras import as_json
from support.reports import job_of, node, rank, record

from rankwatch.detectors.detector import UNDECIDED
from rankwatch.detectors.liveness import hang
from rankwatch.detectors.liveness.hang_timeout import hang_timeout
from rankwatch.hub.resume import Resume
from rankwatch.schema.ending import Ending
from rankwatch.schema.finding import Kind
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.ras_json import parse_json
from rankwatch.schema.stack_request import RankSnapshot
from rankwatch.state.job import Job


def stuck(*ranks, age=30.0, step_seconds=0.1, steps=10, groups=("all",), **settings):
    records = [record(step, forward=step_seconds) for step in range(1, steps + 1)]
    ages = {"step_age_seconds": age, "mark_age_seconds": age}
    return job_of(*(rank(n, len(ranks), records, groups, **ages | own) for n, own in enumerate(ranks)), **settings)


def verdict(job):
    return [(finding.kind, finding.ranks, finding.cause) for finding in hang.detect(job, [])]


VICTIM, CULPRIT = {"sequences": (11,), "waiting_in": "all_reduce"}, {"sequences": (10,)}


def test_names_the_rank_that_never_entered():
    (finding,) = hang.detect(stuck(VICTIM, CULPRIT, VICTIM), [])
    assert (finding.kind, finding.ranks, finding.cause) == (Kind.HANG, (1,), "blocked")
    assert dict(finding.details)["waiting"] == "2 ranks in all_reduce #11, which rank 1 never entered"


def test_a_hang_late_in_a_step_is_no_stall_first():
    def kinds(idle_seconds):
        job = stuck(VICTIM, CULPRIT | {"mark_age_seconds": idle_seconds}, age=21.0)
        return [kind for kind, *_ in verdict(job)]

    assert [kinds(idle_seconds) for idle_seconds in (1.0, 19.0, 20.0)] == [[Kind.STALL], [], [Kind.HANG]]


def test_on_a_gpu_victims_are_past_the_collective():
    assert verdict(stuck({"sequences": (14,)}, {"sequences": (12,)}, CULPRIT)) == [(Kind.HANG, (2,), "blocked")]


def test_a_victim_that_keeps_others_waiting_is_no_culprit():
    ranks = [{"sequences": (11, 5)}, {"sequences": (10, 6)}, {"sequences": (10, 5)}]
    assert verdict(stuck(*ranks, groups=("data", "tensor"))) == [(Kind.HANG, (2,), "blocked")]


def test_where_all_wait_the_odd_one_is_named():
    alone, rest = {"sequences": (10, 1), "waiting_in": "all_reduce"}, VICTIM | {"sequences": (11, 0)}
    assert verdict(stuck(alone, rest, rest, groups=("all", "metrics"))) == [(Kind.HANG, (0,), "collective_mismatch")]


def test_all_in_one_collective_blames_no_rank():
    assert verdict(stuck(VICTIM, VICTIM)) == [(Kind.HANG, (), "transport")]


def test_ras_names_a_culprit_only_where_the_ranks_show_none():
    everyone_waits, one_is_late = stuck(VICTIM, VICTIM), stuck(CULPRIT, VICTIM)
    (everyone_waits.attempt.ras,) = (one_is_late.attempt.ras,) = parse_json(as_json({0: 11, 1: "silent"}))
    assert verdict(everyone_waits) == [(Kind.HANG, (1,), "unresponsive")]
    (finding,) = hang.detect(one_is_late, [])
    assert (finding.ranks, dict(finding.details)["ras"]) == ((0,), "rank 1 has stopped answering")


@pytest.mark.parametrize(
    ("job", "seconds"),
    [({}, 20), ({"steps": 0}, 60), ({"step_seconds": 30.0}, 150), ({"step_seconds": 30.0, "hang_after": 7.0}, 7)],
)
def test_hang_timeout(job, seconds):
    assert verdict(stuck(VICTIM, CULPRIT, age=seconds - 0.5, **job)) == []
    assert verdict(stuck(VICTIM, CULPRIT, age=seconds + 0.5, **job)) == [(Kind.HANG, (1,), "blocked")]


@pytest.mark.parametrize("sign", [{"mark_age_seconds": 0.1}, {"working": "moving 20 MB/s"}])
def test_a_working_rank_is_a_stall_until_the_timeout_nears(sign):
    assert verdict(stuck(VICTIM, CULPRIT | sign)) == [(Kind.STALL, (1,), None)]
    assert verdict(stuck(VICTIM, CULPRIT | sign, age=500.0)) == [(Kind.HANG, (1,), "blocked")]


def test_a_lull_after_work_is_still_a_stall():
    assert verdict(stuck(VICTIM, CULPRIT | {"mark_age_seconds": 10.0}, age=100.0)) == [(Kind.STALL, (1,), None)]


def test_an_idle_notebook_is_no_hang():
    assert verdict(stuck({"info": {"interactive": True}}, age=3600.0)) == []


def test_a_silent_agent_is_no_hang():
    job = stuck(VICTIM, CULPRIT, age=0.1)
    job.advance(job.now + 100)
    assert hang.detect(job, []) is UNDECIDED


def test_killing_a_hung_job_does_not_resolve_its_hang():
    job = stuck(VICTIM, CULPRIT)
    found = hang.detect(job, [])
    job.apply(node(*(rank(number, 2, state=RankState.FAILED, alive=False) for number in (0, 1))), job.now + 1)
    assert found and hang.detect(job, found) == found


@pytest.mark.parametrize("peer", [{"state": RankState.FINISHED, "alive": False}, {"phase": Phase.EXIT}])
def test_work_after_training_is_no_hang(peer):
    assert verdict(stuck({}, peer, age=3600.0)) == []


def test_a_rank_that_left_early_is_the_culprit():
    assert verdict(stuck(VICTIM, CULPRIT | {"state": RankState.FINISHED, "alive": False})) == [
        (Kind.HANG, (1,), "blocked")
    ]


def test_a_rank_that_sleeps_beside_one_that_downloads_is_no_culprit():
    assert verdict(stuck(VICTIM, CULPRIT, CULPRIT | {"working": "moving 20 MB/s"})) == [(Kind.STALL, (2,), None)]


def test_a_wait_on_the_store_has_no_groups_timeout():
    ranks = CULPRIT | {"waiting_in": "all_reduce"}, CULPRIT | {"working": "moving 20 MB/s"}
    assert verdict(stuck(*ranks, age=5000.0)) == [(Kind.STALL, (1,), None)]


def test_hang_timeout_ends_before_the_timeout():
    assert verdict(stuck(VICTIM, CULPRIT, step_seconds=200.0, age=470.0)) == []
    assert verdict(stuck(VICTIM, CULPRIT, step_seconds=200.0, age=490.0)) == [(Kind.HANG, (1,), "blocked")]


def test_a_restarted_hub_has_the_same_hang_timeout():
    job, resumed = stuck(VICTIM, CULPRIT, step_seconds=10.0, steps=100), job_of()
    Resume.of(job, greeted=True).restore(resumed, job.now)
    assert hang_timeout(resumed) == pytest.approx(hang_timeout(job)) == 50


@pytest.mark.parametrize(
    ("seen", "age", "kind"),
    [
        ({1: RankSnapshot()}, 70.0, Kind.HANG),
        ({1: RankSnapshot(is_working=True)}, 700.0, Kind.STALL),
        ({}, 70.0, Kind.STALL),
        ({}, 700.0, Kind.HANG),
    ],
)
def test_a_rank_with_no_slot(seen, age, kind):
    job = job_of(rank(0, 2, waiting_in="init_process_group", step_age_seconds=age, mark_age_seconds=age))
    assert hang.suspicion(job).ask_devices
    job.attempt.snapshots = seen
    assert [found[:2] for found in verdict(job)] == [(kind, (1,))]


def test_the_devices_of_a_stopped_ranks_peers_are_left_alone():
    assert not hang.suspicion(stuck(VICTIM, CULPRIT | {"state": RankState.STOPPED}, age=5.0)).ask_devices


@pytest.mark.parametrize("hub_dies_at", [None, 5.0, 30.0])
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_rank_that_a_restart_does_not_bring_back_is_named_and_keeps_its_steps(comes_back, hub_dies_at):
    job = stuck({}, {}, age=0.0)
    ended = {"state": RankState.FAILED, "alive": False, "steps": 10}
    job.apply(node(*(rank(n, 2, ending=Ending(age_seconds=0.0, status=1), **ended) for n in (0, 1))), 1001.0)
    verdicts = {}
    for age in (5.0, 30.0, 45.0, 65.0):
        ages = dict.fromkeys(("step_age_seconds", "mark_age_seconds", "process_age_seconds"), age)
        waiting = rank(0, 2, groups=(), pid=200, waiting_in="init_process_group", **ages)
        job.apply(node(waiting, rank(1, 2, ending=Ending(age_seconds=age + 1, status=1), **ended)), 1002.0 + age)
        job.advance(1002.0 + age)
        verdicts[age] = hang.suspicion(job) is not None
        if age == hub_dies_at:
            saved, job = msgspec.json.encode(Resume.of(job, greeted=True)), Job(job.settings)
            msgspec.json.decode(saved, type=Resume).restore(job, 1002.0 + age)
    assert verdicts == {5.0: False, 30.0: False, 45.0: False, 65.0: True}
    job.attempt.snapshots = {1: RankSnapshot()}
    assert verdict(job) == [(Kind.HANG, (1,), "blocked")]
    if comes_back:
        job.apply(node(rank(1, 2, [record(1)], pid=201)), 1070.0)
    job.advance(1070.0, final=not comes_back)
    assert [rank_record.steps for rank_record in job.rank_records] == [10, 10 + comes_back]
