from support.simulator import Simulation

from rankwatch.schema.finding import Kind, State
from rankwatch.schema.phases import Phase


def judge(ranks, share, **when):
    return Simulation(1, 4, 150, seconds=0.5).slow(ranks, share, Phase.DATA, **when).judge()


def test_all_ranks_wait_for_data_and_then_no_longer():
    finding = judge(slice(None), 0.6, stop=80).only()
    assert (finding.kind, finding.ranks, finding.state) == (Kind.INPUT_BOUND, (), State.RESOLVED)


def test_a_fifth_of_the_step_is_no_finding_and_one_rank_is_a_straggler():
    assert judge(slice(None), 0.22).findings == []
    assert judge([2], 0.6).only().kind is Kind.STRAGGLER
