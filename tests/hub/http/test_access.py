"""Slow, malformed and oversized requests, against the real server on loopback."""

import asyncio
import logging

import pytest
from aiohttp import web

from rankwatch.hub.http import access, ports, routes
from rankwatch.hub.hub import Hub
from rankwatch.schema.settings import Address, Settings

POST = b"POST /agent/v1/report HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer the-token\r\n"


def answers(make_app, *requests):
    """The first line of each reply, which is empty if the server hung up."""

    async def ask(address, request):
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(request)
        reply = await asyncio.wait_for(reader.readline(), 30)
        writer.close()
        return reply[9:12].decode()

    async def serve():
        runner = access.runner(make_app(Hub(Settings(), "run"), "the-token"))
        await runner.setup()
        server = ports.listen(Address("127.0.0.1", 0), "", print)
        await web.SockSite(runner, server).start()
        try:
            return await asyncio.gather(*(ask(ports.address_of(server), request) for request in requests))
        finally:
            await runner.cleanup()

    return asyncio.run(serve())


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"", ""),
        (POST[:40], ""),
        (POST + b"Content-Length: 100\r\n\r\nslow", "408"),
        (POST + b"Content-Length: 99999999999\r\n\r\n", "413"),
        (POST.replace(b"the-token", b"the-token\0") + b"\r\n", "400"),
        (POST + b"X: " + b"x" * 10_000 + b"\r\n\r\n", "400"),
    ],
    ids=["silent", "slow head", "slow body", "too large", "malformed", "long header"],
)
def test_a_bad_request_is_refused_and_not_logged(monkeypatch, caplog, sent, status):
    monkeypatch.setattr(access, "REQUEST_SECONDS", 0.2)
    caplog.set_level(logging.DEBUG)
    assert answers(routes.agents_app, sent) == [status]
    assert "the-token" not in caplog.text


def test_too_many_requests_at_once():
    def app(_hub, _token):
        async def hold(_request):
            await asyncio.sleep(0.5)
            return web.Response()

        made = web.Application(middlewares=[access.limits(2)])
        made.router.add_get("/", hold)
        return made

    assert sorted(answers(app, *[b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"] * 3)) == ["200", "200", "429"]
