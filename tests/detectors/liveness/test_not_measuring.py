import pytest
from support.reports import job_of, rank, record

from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.finding import Kind
from rankwatch.schema.rank import BlindSpot


def kinds(info=None, **settings):
    times = [{"forward": 0.5, "wait": 0.5}, {"forward": 1.0}]
    ranks = [rank(n, 2, [record(step, **times[n]) for step in range(1, 20)], info=info) for n in (0, 1)]
    return [change.after.kind for change in DetectorRunner().judge(job_of(*ranks, **settings), 0.0)]


@pytest.mark.parametrize("info", [{"blind_spots": (BlindSpot.POLLING,)}, {"broken_hooks": ("collectives",)}])
def test_where_waiting_is_unseen_nobody_is_blamed(info):
    assert (kinds(), kinds(info)) == ([Kind.STRAGGLER], [Kind.NOT_MEASURING])


def test_a_stated_layout_decides_who_the_peers_are():
    assert Kind.STRAGGLER not in kinds(layout=(("pp", 2),))
    assert kinds(layout=(("pp", 2), ("dp", 2))) == [Kind.NOT_MEASURING, Kind.STRAGGLER]


def test_a_stated_layout_counts_samples_and_orders_its_axes():
    job = job_of(*(rank(n, 8, [record(1)]) for n in range(8)), layout=(("dp", 2), ("pp", 2), ("tp", 2)))
    assert (job.peer_groups.peers, job.totals.samples) == ({"stage 0": [0, 1, 4, 5], "stage 1": [2, 3, 6, 7]}, 16)


def summaries(steps, *, is_over=False, **described):
    times = [{"forward": 0.5, "wait": 0.5}, {"forward": 1.0}]
    ranks = [rank(n, 4, [record(step + 1, **times[n]) for step in range(steps)], **described) for n in (0, 1)]
    job = job_of(*ranks)
    job.advance(job.now + 11, final=is_over)  # Steps wait ten seconds for the missing ranks.
    findings = [change.after for change in DetectorRunner().judge(job, 0.0)]
    return {finding.kind: finding.summary for finding in findings if finding.kind is not Kind.NODE_LOST}


def test_unwatched_ranks_are_named_and_the_others_are_still_judged():
    found = summaries(30, info={"one_node": True})
    assert found[Kind.NOT_MEASURING] == "ranks 2-3 of 4 are not watched"
    assert found[Kind.STRAGGLER].startswith("rank 1 ")
    assert Kind.NOT_MEASURING in summaries(100)
    assert Kind.NOT_MEASURING in summaries(3, is_over=True)


def test_ranks_that_may_be_starting_are_not_called_unwatched():
    assert Kind.NOT_MEASURING not in summaries(0, is_over=True)
    assert Kind.NOT_MEASURING not in summaries(3, info={"one_node": True})
    assert Kind.NOT_MEASURING not in summaries(30)  # Another node's agent may still be looking for the hub.
    assert Kind.NOT_MEASURING not in summaries(100, groups=())


@pytest.mark.parametrize(
    ("other", "sections", "said"),
    [((0.7, 0.7), (), True), ((0.4, 0.4), (), False), ((0.7, 0.1), (), False), ((0.7, 0.7), ("reward",), False)],
)
def test_a_step_that_is_mostly_other_is_noted_without_a_warning(other, sections, said):
    times = [{"other": seconds, "forward": 1 - seconds} for seconds in other]
    records = [[record(step, **own) for step in range(1, 30)] for own in times]
    job = job_of(*(rank(n, 2, records[n], info={"sections": sections}) for n in (0, 1)))
    found = [change.after for change in DetectorRunner().judge(job, 0.0)]
    assert [(each.severity, 'section("data")' in each.advice) for each in found] == [("info", True)] * said
