"""A fault gives one finding, whether the hub is restarted in the middle of it or hears of it only afterwards."""

import pytest
from support.fleet import Fleet

from rankwatch.hub.hub import Hub
from rankwatch.schema.settings import Settings

FAULTS = {"straggler": {"who": 1, "data": 0.3}, "lr_mismatch": {"odd_rate": 1}}


def states(fleet):
    return [(finding.id, finding.state.value) for finding in fleet.hub.findings.all]


@pytest.mark.parametrize("kind", FAULTS)
def test_a_restarted_hub_keeps_a_finding_open_until_it_sees_otherwise(tmp_path, kind):
    fleet = Fleet(4, tmp_path).train(30).train(12, **FAULTS[kind])
    fleet.hub.recorder.flush(10)
    fleet.hub = Hub(Settings(), "llama-7", lambda: fleet.now)
    fleet.hub.record_in(fleet.path)
    fleet.hub.tick()
    assert states(fleet.train(12, **FAULTS[kind])) == [(f"{kind}-1", "open")]
    assert states(fleet.train(30)) == [(f"{kind}-1", "resolved")]


@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_that_came_and_went_in_a_backlog_is_found(kind):
    fleet = Fleet(4).train(30).train(20, reported=90, **FAULTS[kind]).train(40, reported=90)
    assert states(fleet) == [(f"{kind}-1", "resolved")]
