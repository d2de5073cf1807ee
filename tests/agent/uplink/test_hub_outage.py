from types import SimpleNamespace

import pytest
from support.reports import rank

from rankwatch.agent.uplink.hub_outage import HubOutageReporter
from rankwatch.schema.ending import Ending
from rankwatch.schema.finding import Kind
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import HubFacts
from rankwatch.schema.settings import Settings

KINDS = [Kind.NODE_LOST, Kind.HANG, Kind.RANK_LOST]


@pytest.mark.parametrize("ignored", [None, *KINDS])
def test_an_agent_with_no_hub_leaves_out_an_ignored_kind(ignored):
    said = []
    alone = HubOutageReporter(SimpleNamespace(write=said.append, say=said.append))
    hub = HubFacts(node="node-0", run="run", run_folder=None, hang_timeout_seconds=10)
    settings = Settings(ignore=(ignored,) if ignored else ())
    stuck = rank(1, 2, mark_age_seconds=60.0, step_age_seconds=60.0)
    dead = rank(1, 2, alive=False, state=RankState.FAILED, ending=Ending(status=1))
    alone.watch("node-1", hub, 60, [stuck], settings, ended=False)
    alone.watch("node-1", hub, 70, [dead], settings, ended=True)
    assert [text.split()[1] for text in said] == [f"{kind.value.upper()}:" for kind in KINDS if kind is not ignored]
