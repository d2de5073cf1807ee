"""The live page, and the routes that it and `top` read."""

import asyncio
import gzip
import math
import time
from collections.abc import Callable
from dataclasses import replace

import msgspec
from aiohttp import web

from rankwatch.hub.hub import Hub
from rankwatch.schema.overview import OVERVIEW_ROUTE, RANK_ROUTE
from rankwatch.schema.status import JobPhase
from rankwatch.views.curves import charts_of
from rankwatch.views.history import for_launch_page
from rankwatch.views.overview import overview_of
from rankwatch.views.page import live_page
from rankwatch.views.pause import show_waiting

FRESH_SECONDS = 0.5  # An overview is reused for this long, which is the hub's shortest tick.
BUSY_RATIO = 0.05  # Building overviews takes at most this share of the hub's time, however many people look.
LAST_POLL_SECONDS = 3.0  # The page and `top` ask every second.
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class _Overviews:
    """Caches the encoded overview, so that many viewers cost no more than one."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._stale_at = -math.inf
        self._urgent: object = None
        self.updated_at, self.plain, self.packed = 0.0, b"", b""

    def refresh(self) -> None:
        hub, began = self._hub, time.monotonic()
        ended = hub.ended_at is not None
        profile = hub.profiles.progress()
        urgent = ended, profile.asked_id, profile.waiting is None  # A change in these bypasses the cache.
        if began < self._stale_at and urgent == self._urgent:
            return
        worked = time.thread_time()
        job, status = hub.job, hub.status()
        running = status.state is JobPhase.RUNNING
        ages = [age for record in job.rank_records if running and math.isfinite(age := record.step_age(job.now))]
        overview = overview_of(
            show_waiting(status, {record.rank for record in job.rank_records if record.report.waiting_in}),
            hub.findings.all,
            hub.trend,
            hub.gauges.gauges(job),
            ended=ended,
            quiet_seconds=min(ages, default=0),
            advice=hub.advice.current(),
        )
        overview = replace(overview, profile=profile, figures=charts_of(job.curves.saved(job.rank_records)))
        overview = replace(overview, history=for_launch_page(hub.run_facts().summary))
        self.updated_at, self.plain = status.updated_at, msgspec.json.encode(overview)
        self.packed = gzip.compress(self.plain, compresslevel=1)
        self._stale_at, self._urgent = began + max(FRESH_SECONDS, (time.thread_time() - worked) / BUSY_RATIO), urgent


def add_page(app: web.Application, hub: Hub, authorize: Callable[[web.Request], None]) -> None:
    """Add the page and its routes to the app. `authorize` raises for a request that may not read the job."""
    overviews, page = _Overviews(hub), live_page()

    async def get_page(request: web.Request) -> web.Response:
        """Serve the page, which holds no data. A 401 carries it too, so that it can ask the user for the token."""
        status, headers = 200, _HEADERS
        try:
            authorize(request)
        except web.HTTPUnauthorized as refusal:
            status, headers = refusal.status, _HEADERS | {"WWW-Authenticate": "Bearer"}
        return web.Response(status=status, body=page, content_type="text/html", charset="utf-8", headers=headers)

    async def get_overview(request: web.Request) -> web.Response:
        """Serve the overview, or 204 if the caller's `after` is still its `updated_at`.

        A caller that sends `after` is polling, so the hub stays up until it has seen the job's end.
        """
        authorize(request)
        overviews.refresh()
        if "after" in request.query:
            hub.watched_at = time.monotonic()
            if _number(request, "after") == overviews.updated_at:
                return web.Response(status=204, headers=_HEADERS)
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            return _json(overviews.packed, {"Content-Encoding": "gzip"})
        return _json(overviews.plain, {})

    async def get_rank(request: web.Request) -> web.Response:
        authorize(request)
        rank = _number(request, "rank")
        for peers in hub.job.peer_groups.peers.values():
            if rank in peers:
                return _json(msgspec.json.encode(hub.trend.of_rank(int(rank), peers)), {})
        raise web.HTTPNotFound(text="the job has no such rank\n")

    app.router.add_get("/", get_page)
    app.router.add_get(OVERVIEW_ROUTE, get_overview)
    app.router.add_get(RANK_ROUTE, get_rank)


async def wait_for_viewers(hub: Hub, linger_seconds: float) -> None:
    """Wait until the page and `top` have polled the job's end, or they would show a lost connection."""
    now = time.monotonic()
    if hub.ended_at is not None and hub.watched_at is not None and now - hub.watched_at < LAST_POLL_SECONDS:
        await asyncio.sleep(hub.ended_at + min(LAST_POLL_SECONDS, linger_seconds) - now)


def _json(body: bytes, headers: dict[str, str]) -> web.Response:
    return web.Response(body=body, content_type="application/json", headers=_HEADERS | headers)


def _number(request: web.Request, name: str) -> float:
    try:
        return float(request.query.get(name, ""))
    except ValueError:
        raise web.HTTPBadRequest(text=f"{name} must be a number\n") from None
