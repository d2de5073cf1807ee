"""The hub's HTTP routes."""

import asyncio
from collections.abc import Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rankwatch.base.errors import InputError
from rankwatch.hub.http import access
from rankwatch.hub.http.page_routes import add_page
from rankwatch.hub.http.profile_routes import get_profile, get_trace, start_profile
from rankwatch.hub.hub import Hub
from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.overview import TOKEN_ROUTE
from rankwatch.schema.profile import PROFILE_ROUTE, TRACE_ROUTE
from rankwatch.schema.rank import MAX_RANKS
from rankwatch.schema.report import MAX_REPORT_BYTES, REPORT_ROUTE, NodeReport
from rankwatch.schema.status import ADVICE_ROUTE
from rankwatch.views import open_metrics
from rankwatch.views.exposition import CONTENT_TYPE

_decode_report = msgspec.msgpack.Decoder(NodeReport).decode


def public_app(hub: Hub, token: str) -> web.Application:
    """The app for people and Prometheus: metrics, the page and the JSON API."""

    async def get_metrics(request: web.Request) -> web.Response:
        body, content_type = hub.scrape(), CONTENT_TYPE
        if open_metrics.is_wanted(request.headers.get("Accept", "")):
            body, content_type = open_metrics.from_text(body), open_metrics.CONTENT_TYPE
        return web.Response(body=body, headers={"Content-Type": content_type, "Vary": "Accept"})

    async def get_health(_request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    def private(content: Callable[[], object]) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            access.admit_reader(request, token)
            return web.Response(body=msgspec.json.encode(content()), content_type="application/json")

        return handler

    def advice() -> AdviceReport:
        if (report := hub.advice.current()) is None:
            raise web.HTTPServiceUnavailable(text=f"{hub.advice.problem}\n")
        return report

    async def get_stacks(request: web.Request) -> web.Response:
        access.admit_reader(request, token)
        return web.Response(body=msgspec.json.encode(await hub.stack_dumps.read()), content_type="application/json")

    async def profile(request: web.Request) -> web.Response:
        (access.require_token if request.method == "POST" else access.admit_reader)(request, token)
        return await (start_profile if request.method == "POST" else get_profile)(hub, request)

    async def trace(request: web.Request) -> web.StreamResponse:
        access.admit_reader(request, token)
        return await get_trace(hub, request)

    async def check_token(request: web.Request) -> web.Response:
        """Check the token for the page's form. Local reads need no token, so no other GET refuses a wrong one."""
        access.require_token(request, token)
        return web.Response(status=204, headers={"Cache-Control": "no-store"})

    @web.middleware
    async def refresh(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/healthz":
            await hub.pace.refresh()
        return await handler(request)

    middlewares = [access.request_log(every_request=True), access.limits(access.MAX_READERS), refresh]
    app = web.Application(client_max_size=access.MAX_BODY_BYTES, middlewares=middlewares)
    app.router.add_get(PROFILE_ROUTE, profile)
    app.router.add_post(PROFILE_ROUTE, profile)
    app.router.add_get(TRACE_ROUTE, trace)
    app.router.add_get(TOKEN_ROUTE, check_token)
    app.router.add_get("/metrics", get_metrics)
    app.router.add_get("/healthz", get_health)
    add_page(app, hub, lambda request: access.admit_reader(request, token))
    app.router.add_get("/api/v1/status", private(hub.status))
    app.router.add_get("/api/v1/findings", private(lambda: {"findings": hub.findings.all}))
    app.router.add_get(ADVICE_ROUTE, private(advice))
    app.router.add_get("/api/v1/stacks", get_stacks)
    return app


def agents_app(hub: Hub, token: str, on_report: Callable[[NodeReport], None] | None = None) -> web.Application:
    """The app that takes agents' reports. `on_report` sees each report before the hub does."""
    queue = asyncio.Lock()

    async def post_report(request: web.Request) -> web.Response:
        access.require_token(request, token)
        body = await access.read_body(request)
        async with queue:  # Take one report per turn of the event loop, or a scrape would wait behind thousands.
            await asyncio.sleep(0)
        try:
            report = _decode_report(body)
            if on_report is not None:
                on_report(report)
            reply = await hub.receive(report)
        except (msgspec.DecodeError, InputError) as error:
            raise web.HTTPBadRequest(text=f"bad report: {error}\n") from None
        return web.Response(body=msgspec.msgpack.encode(reply), content_type="application/msgpack")

    middlewares = [access.request_log(every_request=False), access.limits(MAX_RANKS)]
    app = web.Application(client_max_size=MAX_REPORT_BYTES, middlewares=middlewares)
    app.router.add_post(REPORT_ROUTE, post_report)
    return app
