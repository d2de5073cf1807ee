"""Runs the hub: opens its ports and its run folder, ticks until the job is over, and lingers."""

import asyncio
import gc
import logging
import socket
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from aiohttp import web

from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.wake_pipe import open_waker
from rankwatch.hub import launch_folder, lifetime
from rankwatch.hub.http import access, page_routes, ports, routes
from rankwatch.hub.http.discovery import Listing
from rankwatch.hub.hub import Hub
from rankwatch.hub.log import HubLog
from rankwatch.runs.launches import lock_folder
from rankwatch.schema.ending import signal_name
from rankwatch.schema.hub_files import HUB_ADDRESSES, HubAddresses, HubPlan
from rankwatch.schema.report import CALM_SECONDS, MAX_GAP_SECONDS
from rankwatch.schema.settings import Address
from rankwatch.schema.signals import SignalWatch

TICK_SECONDS = 0.5  # As often as agents report, so a tick has new data to judge.
# A large job's ticks are long. To leave time for reports, a pause lasts this many times its tick, up to the maximum.
PAUSE_IN_TICKS, MAX_PAUSE_SECONDS = 3, 1.0
# After this much work within a tick, the hub rests for long enough to answer a scrape of 16,384 ranks.
STRETCH_SECONDS, REST_SECONDS = 0.15, 0.15
# The garbage collector's threshold. Reports make no cycles, and at Python's 700 a large hub would mostly be collecting.
COLLECT_AFTER_OBJECTS = 100_000
ABANDONED_SECONDS = 5.0  # After this long with no report, check whether any rank is left to restart the agent.
SLOW_TICK_SECONDS = 0.25  # Half the usual pause between ticks. A tick that takes longer is logged at `debug`.

_log = logging.getLogger(__name__)


async def serve(
    plan: HubPlan,
    folder: NodeFolder | None,
    on_ready: Callable[[HubAddresses], None] | None = None,
    signals: SignalWatch | None = None,
) -> None:
    """Run the hub until it is time to exit. `folder` is None for a hub that was started by hand."""
    log = HubLog()
    with log.capturing(plan):
        await _serve(plan, folder, log, on_ready, signals)


async def _serve(
    plan: HubPlan,
    folder: NodeFolder | None,
    log: HubLog,
    on_ready: Callable[[HubAddresses], None] | None,
    signals: SignalWatch | None,
) -> None:
    saved = folder.read(HUB_ADDRESSES) if folder else None
    before = msgspec.json.decode(saved, type=HubAddresses) if saved else None
    settings = plan.settings
    opened = launch_folder.open_folder(plan, folder, before)
    hub, path = Hub(settings, opened.run), opened.path
    hub.history.launch = opened.record
    if opened.problem is not None:
        hub.say(opened.problem)
    facing = Address(ports.every_interface() if plan.many_nodes else "127.0.0.1", 0)
    public = ports.listen(before.http if before else settings.listen, "metrics are", hub.say)
    private = ports.listen(before.agents if before else settings.listen_agents or facing, "reports are taken", hub.say)
    hub.url = _url(ports.address_of(public))
    if path is not None:
        log.open(Path(path))
        hub.history.locked_on = lock_folder(Path(path))
        hub.record_in(Path(path))
    access.allow_many_connections()
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    if folder is not None and not plan.many_nodes:
        hub.pace.wake_agent = open_waker(folder)
    runners = []
    apps = routes.public_app(hub, plan.token), routes.agents_app(hub, plan.token, log.take)
    gaps = 0.0, MAX_GAP_SECONDS if hub.pace.wake_agent else 0.0
    for app, server, idle_seconds in zip(apps, (public, private), gaps, strict=True):
        runners.append(access.runner(app, idle_seconds))
        await runners[-1].setup()
        await web.SockSite(runners[-1], server, backlog=ports.BACKLOG).start()
    addresses = HubAddresses(http=ports.address_of(public), agents=ports.address_of(private), run_folder=path)
    _log.info("serving HTTP on %s and taking reports on %s", addresses.http, addresses.agents)
    _log.info("%s the run folder %s", "keeping" if opened.is_new else "resuming", path)
    if folder is not None:
        folder.write(HUB_ADDRESSES, msgspec.json.encode(addresses))
    if on_ready is not None:
        on_ready(addresses)
    listing = Listing(Path(settings.discovery_dir), addresses.http, hub.say) if settings.discovery_dir else None
    hub.scraped |= listing is not None  # So that a job which dies before it is discovered is still scraped.
    await _run(hub, folder, signals)
    if listing is not None:
        listing.withdraw()
    await hub.close()
    await page_routes.wait_for_viewers(hub, settings.linger)
    for runner in runners:
        await runner.cleanup()


async def _run(hub: Hub, folder: NodeFolder | None, signals: SignalWatch | None) -> None:
    """Tick until it is time to exit."""
    pause, last_state = TICK_SECONDS, ""
    while True:
        received, now = signals.latest() if signals else None, time.monotonic()
        recent = received.number if received and received.age_seconds < lifetime.KILL_SECONDS else None
        if recent is not None and recent != hub.received_signal:
            _log.info("received %s", signal_name(recent))
        hub.received_signal = recent
        if (state := _state_of(hub)) != last_state:
            last_state = state
            _log.info("%s", state)
        if now >= lifetime.exit_at(hub, received, now, by_hand=folder is None):
            return
        if await hub.pace.wait(pause, ABANDONED_SECONDS):
            pause = await _tick(hub)
        silent = time.monotonic() - hub.heard_at > ABANDONED_SECONDS and hub.ended_at is None
        if folder is not None and silent and _is_abandoned(folder):
            _log.warning("no rank or agent is left on this node, so the job is taken to be over")
            await hub.consider_ending(abandoned=True)
            folder.remove()


def _state_of(hub: Hub) -> str:
    ending = f", and its outcome is {hub.ending.outcome.value}" if hub.ending else ""
    return f"the job is {hub.job.phase.value} with a world size of {hub.job.world_size}{ending}"


async def _tick(hub: Hub) -> float:
    """Run one tick, and return the pause before the next. A large job's long tick pauses to let requests through."""
    worked, rested, since, began = 0.0, 0.0, time.thread_time(), time.monotonic()
    for _ in hub.tick_in_stages():
        if (stretch := time.thread_time() - since) > STRETCH_SECONDS:
            await asyncio.sleep(REST_SECONDS)
            worked, rested, since = worked + stretch, rested + REST_SECONDS, time.thread_time()
    worked += time.thread_time() - since
    if (took := time.monotonic() - began - rested) > SLOW_TICK_SECONDS:
        _log.debug("a tick took %.2f s, with %.2f s of CPU", took, worked)
    least = CALM_SECONDS if hub.is_calm else TICK_SECONDS
    return min(max(least, PAUSE_IN_TICKS * worked), MAX_PAUSE_SECONDS) - rested


def _is_abandoned(folder: NodeFolder) -> bool:
    """Whether the node's ranks and agent are all gone, so that nobody will report the job's end."""
    return not folder.path.exists() or not (folder.is_locked("agent") or folder.has_live_rank())


def _url(address: Address) -> str:
    return f"http://{address.reached_at(socket.gethostname())}/metrics"
