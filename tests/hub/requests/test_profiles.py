import asyncio
import json
from dataclasses import replace

import pytest
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server
from support.captures import ORDER, capture
from support.reports import node, rank, record

from rankwatch.hub.http import routes
from rankwatch.hub.hub import Hub
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.requests import OfferProfile
from rankwatch.schema.settings import Settings

ROUTE = "/api/v1/profile"
TOKEN = {"Authorization": "Bearer the-token"}


class Rig:
    def __init__(self, path, ranks=2):
        self.now, self.ranks = 0.0, ranks
        self.hub = Hub(Settings(), "run", lambda: self.now)
        self.hub.record_in(path)
        self.profiles = self.hub.profiles
        self.report(10)

    def report(self, step, *captures, **fields):
        ranks = [rank(number, self.ranks, [record(step)], **fields) for number in range(self.ranks)]
        reply = asyncio.run(self.hub.receive(node(*ranks, captures=captures)))
        self.hub.tick()
        return reply

    def request(self, method, route=ROUTE, headers=TOKEN, **options):
        async def request():
            async with Client(Server(routes.public_app(self.hub, "the-token"))) as client:
                response = await client.request(method, route, headers=headers, **options)
                return response.status, await (response.json() if response.ok else response.text())

        return asyncio.run(request())


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_from_none_through_pending_to_ready(rig, tmp_path):
    assert rig.request("GET")[1].items() >= {"state": "none", "rows": []}.items()
    assert rig.request("POST", headers={})[0] == 401
    assert rig.request("POST")[1]["state"] == "pending"
    assert rig.request("POST")[0] == 409
    (order,) = (each.order for each in rig.report(11).requests if isinstance(each, OfferProfile))
    assert (order.steps, order.ranks) == (5, (0, 1)) and order.after_step > 10
    rig.report(20, capture(1, order=order), capture(0, order=replace(order, id=5)))
    assert rig.request("GET")[1]["state"] == "pending"
    rig.report(21, capture(0, order=order))
    table = rig.request("GET")[1]
    assert (table["state"], [(row["rank"], row["pass"]) for row in table["rows"]]) == (
        "ready",
        [(0, "forward"), (1, "forward")],
    )
    assert OfferProfile not in map(type, rig.report(22).requests)
    assert rig.request("GET", headers={"Host": "elsewhere.example"})[0] in (401, 403)
    rig.hub.recorder.flush(60)
    assert json.loads((tmp_path / table["trace"]).read_text())["traceEvents"] == [{"pid": 0}, {"pid": 1}]
    rig.report(50, *(capture(number, order=replace(ORDER, id=0, after_step=40)) for number in (0, 1)))
    assert rig.request("GET")[1]["windows"][0]["first_step"] == 42
    assert rig.request("GET", f"{ROUTE}?id={order.id}")[1] == table


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('{"steps": 0}', "from 1 to 100"),
        ('{"steps": 101}', "from 1 to 100"),
        ('{"steps": "five"}', "$.steps"),
        ('{"step": 5}', "unknown field"),
        ('{"ranks": [2]}', "no rank 2"),
        ('{"ranks": [-1]}', "no rank -1"),
        ('{"ranks": []}', "1 to 64 ranks"),
        (json.dumps({"ranks": list(range(65))}), "1 to 64 ranks"),
        ("{", "truncated"),
    ],
    ids=lambda value: value[:16],
)
def test_bad_requests_start_nothing(rig, body, words):
    status, text = rig.request("POST", data=body)
    assert (status, words in text, rig.profiles.order) == (400, True, None)


def test_a_silent_rank_is_waited_for_while_the_window_may_still_be_open(rig):
    order = rig.profiles.ask(5, None, [])
    for rig.now in (1, 1000):
        rig.report(12, capture(0, order=order))
    assert rig.profiles.table().state == "pending"
    for rig.now in (1001, 1040):
        rig.report(200)
    table = rig.profiles.table()
    assert (table.state, len(table.windows), table.notes[0][:18]) == ("ready", 1, "rank 1: no profile")


def test_a_restart_ends_the_order(rig):
    rig.profiles.ask(5, None, [])
    rig.report(1, pid=999)
    assert (rig.profiles.order, rig.profiles.table().state) == (None, "none")


def test_a_large_job_profiles_a_spread_of_ranks_and_the_culprits(tmp_path):
    finding = Finding(kind=Kind.STRAGGLER, severity=Severity.WARNING, ranks=(137,), summary="", advice="")
    assert set(Rig(tmp_path, 512).profiles.ask(5, None, [finding]).ranks) == {137, *range(0, 512, 32)}


def test_periodic_profiles_push_out_only_each_other(rig, tmp_path):
    asked = rig.profiles.ask(5, None, [])
    for order in (asked, *(replace(ORDER, id=0, after_step=step) for step in range(100, 700, 100))):
        rig.report(order.after_step + 9, capture(0, order=order), capture(1, order=order))
    rig.hub.recorder.flush(60)
    for kind in ("profile", "trace"):
        steps = {int(path.name.split("-")[2]) for path in tmp_path.glob(f"{kind}-*")}
        assert steps == {asked.after_step + 2, 402, 502, 602}
