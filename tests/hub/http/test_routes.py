import asyncio

import msgspec
import pytest
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server
from support.reports import node, rank, record

from rankwatch.hub.http import ports, routes
from rankwatch.hub.hub import Hub
from rankwatch.schema.report import MAX_REPORT_BYTES, REPORT_ROUTE
from rankwatch.schema.settings import Address, Settings

TOKEN = {"Authorization": "Bearer the-token"}
REPORT = msgspec.msgpack.encode(node(rank(0, 1, [record(1)])))


def ask(make_app, method, route, **options):
    hub = Hub(Settings(), "run")

    async def request():
        async with Client(Server(make_app(hub, "the-token"))) as client:
            return (await client.request(method, route, **options)).status

    return asyncio.run(request()), hub


@pytest.mark.filterwarnings("ignore:Sending a large body")
@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        (TOKEN, REPORT, 200),
        ({}, REPORT, 401),
        ({"Authorization": "Bearer another-jobs"}, REPORT, 401),
        (TOKEN, REPORT[:-5], 400),
        (TOKEN, msgspec.msgpack.encode(node(rank(5, 1))), 400),
        (TOKEN, bytes(MAX_REPORT_BYTES + 1), 413),
    ],
    ids=["good", "no token", "wrong token", "cut off", "no such rank", "too large"],
)
def test_reports(headers, body, status):
    answer, hub = ask(routes.agents_app, "POST", REPORT_ROUTE, headers=headers, data=body)
    assert (answer, bool(hub.job.ranks)) == (status, status == 200)


@pytest.mark.parametrize(
    ("route", "headers", "status"),
    [
        ("/api/v1/status", {}, 200),
        ("/api/v1/findings", {"Host": "localhost:8080"}, 200),
        ("/api/v1/status", {"Host": "elsewhere.example"}, 401),
        ("/api/v1/status", {"Host": "elsewhere.example"} | TOKEN, 200),
        ("/api/v1/advice", {}, 200),
        ("/api/v1/advice", {"Host": "elsewhere.example"}, 401),
        ("/api/v1/advice", {"Sec-Fetch-Site": "cross-site"}, 401),
        ("/api/v1/advice", {"Host": "elsewhere.example"} | TOKEN, 200),
        ("/api/v1/stacks", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}, 401),
        ("/api/v1/status", {"Sec-Fetch-Site": "same-site"}, 401),
        ("/api/v1/status", {"Origin": "https://elsewhere.example"}, 401),
        ("/api/v1/status", {"Sec-Fetch-Site": "same-origin"}, 200),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("/", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 401),
        ("/metrics", {"Host": "elsewhere.example"}, 200),
        ("/healthz", {"Host": "elsewhere.example"}, 200),
    ],
)
def test_reading(route, headers, status):
    assert ask(routes.public_app, "GET", route, headers=headers)[0] == status


def test_a_taken_port_is_said_aloud():
    said = []
    with ports.listen(Address("127.0.0.1", 0), "metrics are", said.append) as first:
        taken = ports.address_of(first)
        with ports.listen(taken, "metrics are", said.append) as second:
            moved = ports.address_of(second)
    assert said == [f"can't listen on {taken} (the port is taken), so metrics are on {moved}."]
