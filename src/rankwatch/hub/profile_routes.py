"""The routes that start a profile and return it. The caller decides who may use them."""

import msgspec
from aiohttp import web

from rankwatch.hub import access
from rankwatch.hub.hub import Hub
from rankwatch.schema.errors import InputError
from rankwatch.schema.profile import DEFAULT_STEPS, PROFILE_ROUTE


class _Request(msgspec.Struct, forbid_unknown_fields=True):
    steps: int | None = None
    ranks: list[int] | None = None


async def get_profile(hub: Hub, request: web.Request) -> web.Response:
    wanted = request.query.get("id")
    if wanted is not None and not (wanted.isdecimal() and len(wanted) < 20):
        raise web.HTTPBadRequest(text=f"id must be what a POST to {PROFILE_ROUTE} returned\n")
    unfold = request.query.get("unfold", "0") not in ("0", "false")
    return _json(hub.profiles.table(int(wanted) if wanted else None, unfold=unfold))


async def start_profile(hub: Hub, request: web.Request) -> web.Response:
    profiles = hub.profiles
    try:
        asked = msgspec.json.decode((await access.read_body(request)).strip() or b"{}", type=_Request)
        if (order := profiles.order) is not None:
            raise web.HTTPConflict(text=f"a profile is already under way, from step {order.after_step + 1}\n")
        profiles.ask(DEFAULT_STEPS if asked.steps is None else asked.steps, asked.ranks, hub.book.open)
    except (msgspec.DecodeError, UnicodeDecodeError, InputError) as error:
        raise web.HTTPBadRequest(text=f"{error}\n") from None
    return _json(profiles.table())


def _json(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type="application/json")
