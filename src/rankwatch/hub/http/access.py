"""Who may use the hub's routes, and the limits on a request."""

import asyncio
import hmac
import ipaddress
import logging
import resource
import time
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

REQUEST_SECONDS = 10.0  # A client gets this long for its headers, and again for its body, so none holds a slot.
MAX_BODY_BYTES = 64 * 1024  # On the public port, whose largest body is a profile request's list of ranks.
MAX_READERS = 64  # Requests in progress on the public port: ample for Prometheus and a few people, and bounds memory.

_log = logging.getLogger(__name__)


def runner(app: web.Application, idle_seconds: float = 0.0) -> web.AppRunner:
    """The server for an app. Its keep-alive timeout also closes a connection that never sends a whole request.

    A connection may be idle for `idle_seconds` more than that. The server's own log is off because it quotes a
    malformed request, which may hold the token.
    """
    silent = logging.Logger("rankwatch.http")
    silent.disabled = True
    timeout = REQUEST_SECONDS + idle_seconds
    return web.AppRunner(app, access_log=None, logger=silent, shutdown_timeout=1.0, keepalive_timeout=timeout)


def allow_many_connections() -> None:
    """Raise the limit on open files. Each agent keeps a connection open, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def request_log(*, every_request: bool) -> Middleware:
    """Middleware that logs the first failure of each kind on each route, and optionally every request at `debug`.

    It names the route that matched, and never the path or the query that was sent, which may hold a secret.
    """
    seen: set[tuple[str, type]] = set()

    @web.middleware
    async def log(request: web.Request, handler: Handler) -> web.StreamResponse:
        began = time.monotonic()
        try:
            response = await handler(request)
        except Exception as error:
            route, is_refusal = _route_of(request), isinstance(error, web.HTTPException)
            level = logging.DEBUG if (route, type(error)) in seen else logging.WARNING if is_refusal else logging.ERROR
            seen.add((route, type(error)))
            reason = (error.text or "").strip() if isinstance(error, web.HTTPException) else "it raised"
            _log.log(level, "%s from %s failed: %s", route, request.remote, reason, exc_info=not is_refusal)
            raise
        if every_request:
            milliseconds = 1e3 * (time.monotonic() - began)
            _log.debug("%s from %s: %d in %.0f ms", _route_of(request), request.remote, response.status, milliseconds)
        return response

    return log


def _route_of(request: web.Request) -> str:
    matched = request.match_info.route.resource
    return f"{request.method} {matched.canonical}" if matched is not None else "a request for an unknown route"


def limits(most_at_once: int) -> Middleware:
    """Middleware that refuses a body that is too large, and a request while too many are in progress."""
    in_progress = 0

    @web.middleware
    async def limit(request: web.Request, handler: Handler) -> web.StreamResponse:
        nonlocal in_progress
        if (length := request.content_length or 0) > request.client_max_size:
            raise web.HTTPRequestEntityTooLarge(request.client_max_size, length)
        if in_progress >= most_at_once:
            raise web.HTTPTooManyRequests(text=f"over {most_at_once} requests at once\n", headers={"Retry-After": "1"})
        in_progress += 1
        try:
            return await handler(request)
        finally:
            in_progress -= 1

    return limit


async def read_body(request: web.Request) -> bytes:
    """Read the request's body, with a timeout."""
    if request.content.is_eof():  # The body has nearly always arrived already, and a timeout would cost a task.
        return await request.read()
    try:
        return await asyncio.wait_for(request.read(), REQUEST_SECONDS)
    except asyncio.TimeoutError:
        raise web.HTTPRequestTimeout(text=f"the body took over {REQUEST_SECONDS:.0f} s\n") from None


def require_token(request: web.Request, token: str) -> None:
    given = request.headers.get("Authorization", "").encode(errors="replace")
    if not hmac.compare_digest(given, f"Bearer {token}".encode()):
        raise web.HTTPUnauthorized(text="this needs the job's token\n", headers={"WWW-Authenticate": "Bearer"})


def admit_reader(request: web.Request, token: str) -> None:
    """Raise 401 unless the request has the token, or comes from this machine and not from another site's page."""
    if not _is_local(request) or _is_from_another_site(request):
        require_token(request, token)


def _is_local(request: web.Request) -> bool:
    """Whether both the client's address and the Host header are loopback.

    Checking Host stops DNS rebinding, where a web page points its own name at 127.0.0.1 and reads the replies.
    """
    host = request.headers.get("Host", "localhost")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return _is_loopback(request.remote or "") and (name.lower() == "localhost" or _is_loopback(name))


def _is_from_another_site(request: web.Request) -> bool:
    """Whether a browser sent this for another site's page. Following a link to our page doesn't count."""
    headers = request.headers
    if site := headers.get("Sec-Fetch-Site"):
        is_link = request.path == "/" and headers.get("Sec-Fetch-Dest") == "document"
        return site not in ("same-origin", "none") and not is_link
    try:
        return "Origin" in headers and urlsplit(headers["Origin"]).netloc != headers.get("Host")
    except ValueError:
        return True


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False
