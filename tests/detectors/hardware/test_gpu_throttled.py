import pytest
from msgspec.structs import replace
from support.hardware import Scripted, card
from support.reports import node, rank, record
from support.simulator import Simulation

from rankwatch.detectors.store import Change
from rankwatch.schema.finding import Kind, State
from rankwatch.views.console import news

HOT = {"clock_events": ("power_cap", "software_thermal"), "sm_clock_hertz": 0.99e9, "temperature_celsius": 88.0}


def test_a_card_that_goes_in_and_out_of_its_slowdown_is_one_finding():
    job = Scripted().run(20, cards=lambda _t: [card(0), card(1)])
    job.run(60, cards=lambda t: [card(0), card(1, **HOT if t % 4 < 2 else {})])
    finding = job.only()
    assert (finding.kind, finding.ranks, finding.places[0].gpu) == (Kind.GPU_THROTTLED, (1,), 1)
    assert finding.summary == "GPU 1 of node-0 is throttled to 990 MHz by heat"
    assert finding.step == pytest.approx(40, abs=10)
    assert job.run(20, cards=lambda _t: [card(0), card(1)]).only().state is State.RESOLVED


def test_a_power_cap_a_blip_and_another_jobs_card_are_innocent():
    def cards(t):
        blip = {"clock_events": ("hardware_slowdown",)} if t % 30 < 4 else {}
        return [card(0, sm_clock_hertz=1.2e9), card(1, **blip), card(2, **HOT)]

    assert not Scripted().run(100, cards=cards).opened


@pytest.mark.parametrize(
    ("slow", "hot", "expected"),
    [
        ([1], [1], [(Kind.STRAGGLER, (1,), "gpu_throttled")]),
        ([0, 1, 2, 3], [1, 2, 3], [(Kind.SLOWDOWN, (), "gpu_throttled")]),
        ([2], [1], [(Kind.STRAGGLER, (2,), None), (Kind.GPU_THROTTLED, (1,), None)]),
    ],
)
def test_a_throttled_straggler_is_one_finding(slow, hot, expected):
    throttled = replace(card(0, **HOT), slowed_by=("heat",), slowed_seconds=500.0)
    cards = tuple(replace(throttled, index=index) if index in hot else card(index) for index in range(4))
    reports = [rank(number, 4, gpu=number, newest=record(50), steps=50) for number in range(4)]
    verdicts = Simulation(1, 4, 200, seconds=0.2).slow(slow, 0.5, start=100).judge([node(*reports, gpus=cards)])
    still_open = [(f.kind, f.ranks, f.cause) for f in verdicts.warnings if f.state is State.OPEN]
    assert sorted(still_open, key=str) == sorted(expected, key=str)
    ended = [finding for finding in verdicts.warnings if finding.state is State.RESOLVED]
    assert [news(Change(finding, finding), None) for finding in ended] == [None] * (len(expected) == 1)


def test_a_card_that_was_hot_before_the_first_step_leaves_time_to_name_a_straggler():
    def starting(_rank, t):
        return {"steps": 2 * max(t - 30, 0), "newest": record(2 * max(t - 30, 0), forward=0.5)}

    job = Scripted().run(50, cards=lambda _t: [card(0), card(1, **HOT)], ranks=starting)
    assert job.only().opened_at == 42
