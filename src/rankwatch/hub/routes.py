"""The hub's HTTP routes, and who may use them."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable

import msgspec
from aiohttp import web

from rankwatch.hub.hub import Hub
from rankwatch.hub.page_routes import add_page
from rankwatch.schema.errors import InputError
from rankwatch.schema.report import MAX_REPORT_BYTES, REPORT_ROUTE, NodeReport
from rankwatch.views import metrics

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_decode_report = msgspec.msgpack.Decoder(NodeReport).decode


def public_app(hub: Hub, token: str) -> web.Application:
    async def get_metrics(_request: web.Request) -> web.Response:
        return web.Response(body=hub.scrape(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def get_health(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    def private(content: Callable[[], object]) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            if not _is_local(request):
                _require_token(request, token)
            found = content()
            if isinstance(found, str):
                return web.Response(text=found)
            return web.Response(body=msgspec.json.encode(found), content_type="application/json")

        return handler

    app = web.Application()
    app.router.add_get("/metrics", get_metrics)
    app.router.add_get("/healthz", get_health)
    add_page(app, hub, lambda request: None if _is_local(request) else _require_token(request, token))
    app.router.add_get("/api/v1/status", private(hub.status))
    app.router.add_get("/api/v1/findings", private(lambda: {"findings": hub.book.findings}))
    return app


def agents_app(hub: Hub, token: str) -> web.Application:
    async def post_report(request: web.Request) -> web.Response:
        _require_token(request, token)
        try:
            reply = await hub.receive(_decode_report(await request.read()))
        except (msgspec.DecodeError, InputError) as error:
            raise web.HTTPBadRequest(text=f"bad report: {error}\n") from None
        return web.Response(body=msgspec.msgpack.encode(reply), content_type="application/msgpack")

    app = web.Application(client_max_size=MAX_REPORT_BYTES)
    app.router.add_post(REPORT_ROUTE, post_report)
    return app


def _require_token(request: web.Request, token: str) -> None:
    given = request.headers.get("Authorization", "").encode(errors="replace")
    if not hmac.compare_digest(given, f"Bearer {token}".encode()):
        raise web.HTTPUnauthorized(text="this needs the job's token\n", headers={"WWW-Authenticate": "Bearer"})


def _is_local(request: web.Request) -> bool:
    """The name must be local too, or a web page could point its own name at 127.0.0.1 and read the replies."""
    host = request.headers.get("Host", "localhost")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return _is_loopback(request.remote or "") and (name.lower() == "localhost" or _is_loopback(name))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
