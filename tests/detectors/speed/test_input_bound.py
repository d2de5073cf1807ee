import pytest
from support.reports import job_of, rank, record
from support.simulator import Simulation

from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.finding import Kind, State
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Usage


def judge(ranks, share, **when):
    return Simulation(1, 4, 150, seconds=0.5).slow(ranks, share, Phase.DATA, **when).judge()


def test_all_ranks_wait_for_data_and_then_no_longer():
    finding = judge(slice(None), 0.6, stop=80).only()
    assert (finding.kind, finding.ranks, finding.state) == (Kind.INPUT_BOUND, (), State.RESOLVED)


def test_a_fifth_of_the_step_is_no_finding_and_one_rank_is_a_straggler():
    assert judge(slice(None), 0.22).findings == []
    assert judge([2], 0.6).only().kind is Kind.STRAGGLER


@pytest.mark.parametrize(("workers", "kinds"), [(1, ["input_bound"]), (0, ["straggler", "input_bound"])])
def test_equally_slow_workers_out_of_step_make_no_straggler(workers, kinds):
    phases = {"data": 0.4, "forward": 0.4, "wait": 0.2}, {"data": 0.6, "forward": 0.4}
    records = [[record(step, **own) for step in range(1, 40)] for own in phases]
    job = job_of(*(rank(n, 2, records[n], workers=Usage(0.0, workers << 20)) for n in (0, 1)))
    assert [change.after.kind.value for change in DetectorRunner().judge(job, 0.0)] == kinds
