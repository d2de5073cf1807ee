"""The routes that start a profile, and return its table and its trace. The caller decides who may use them."""

import asyncio

import msgspec
from aiohttp import web

from rankwatch.base.errors import InputError
from rankwatch.hub.http import access
from rankwatch.hub.hub import Hub
from rankwatch.schema.profile import DEFAULT_STEPS, PROFILE_ROUTE


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    steps: int | None = None
    ranks: list[int] | None = None


async def get_profile(hub: Hub, request: web.Request) -> web.Response:
    wanted, unfold = _wanted_id(request), _is_set(request, "unfold")
    if wanted is None and _is_set(request, "last"):
        return _json(hub.profiles.last_table(unfold=unfold))
    return _json(hub.profiles.table(wanted, unfold=unfold))


async def get_trace(hub: Hub, request: web.Request) -> web.StreamResponse:
    """Serve a profile's trace. The request gives an id and never a file name, so no other file can be read."""
    wanted, files = _wanted_id(request), hub.profiles.files
    wanted = hub.profiles.progress().shown_id if wanted is None else wanted
    path = await asyncio.to_thread(files.find_trace, wanted) if files and wanted is not None else None
    if path is None:
        raise web.HTTPNotFound(text="the run folder has no trace of that profile\n")
    headers = {"Content-Disposition": f'attachment; filename="{path.name}"', "X-Content-Type-Options": "nosniff"}
    return web.FileResponse(path, headers=headers | {"Cache-Control": "no-store"})


async def start_profile(hub: Hub, request: web.Request) -> web.Response:
    profiles = hub.profiles
    try:
        asked = msgspec.json.decode((await access.read_body(request)).strip() or b"{}", type=_Request)
        if (order := profiles.order) is not None:
            raise web.HTTPConflict(text=f"a profile is already under way, from step {order.after_step + 1}\n")
        profiles.ask(DEFAULT_STEPS if asked.steps is None else asked.steps, asked.ranks, hub.findings.open)
    except (msgspec.DecodeError, UnicodeDecodeError, InputError) as error:
        raise web.HTTPBadRequest(text=f"{error}\n") from None
    return _json(profiles.table())


def _wanted_id(request: web.Request) -> int | None:
    wanted = request.query.get("id")
    if wanted is not None and not (wanted.isdecimal() and len(wanted) < 20):
        raise web.HTTPBadRequest(text=f"id must be what a POST to {PROFILE_ROUTE} returned\n")
    return int(wanted) if wanted else None


def _is_set(request: web.Request, name: str) -> bool:
    return request.query.get(name, "0") not in ("0", "false")


def _json(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")
