"""Makes a saved run's page reachable from a browser, for `rankwatch page RUN`.

The user is usually logged in to a shared machine that has no browser. So the page is served on loopback, which an SSH
tunnel or an editor's port forwarding reaches, under a random path that the machine's other users can't guess.
"""

import hmac
import secrets
import shlex
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

from rankwatch.base.errors import InputError
from rankwatch.base.text import printable

IDLE_SECONDS = 30.0  # Browsers open spare connections that they never use. Each holds a thread until this passes.


class _Server(ThreadingTCPServer):
    allow_reuse_address = True  # So that the same --port works again at once.
    daemon_threads = True


def serve(page: bytes, port: int) -> None:
    """Print the page's link, and serve it until Ctrl-C. Port 0 takes any free port."""
    serve_pages(lambda rest: None if rest else page, port)


def serve_pages(page_at: Callable[[str], bytes | None], port: int) -> None:
    """Like `serve`, for several pages. `page_at` takes what follows the link, and returns None if that is no page."""
    route = f"/{secrets.token_urlsafe(16)}/"

    class Handler(BaseHTTPRequestHandler):
        timeout = IDLE_SECONDS

        def handle(self) -> None:
            with suppress(ConnectionError):  # The browser's tab was closed.
                super().handle()

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            is_allowed = hmac.compare_digest(path[: len(route)].encode(), route.encode())
            try:
                page = page_at(path[len(route) :]) if is_allowed else None
            except InputError as error:
                self.send_error(HTTPStatus.INTERNAL_SERVER_ERROR, explain=printable(str(error)))
                return
            if page is None:
                self.send_error(HTTPStatus.NOT_FOUND, explain="Open the whole link that `rankwatch page` printed")
                return
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            self.wfile.write(page)

        def log_message(self, *_arguments: object) -> None:
            """Print nothing for a request."""

    try:
        server = _Server(("127.0.0.1", port), Handler)
    except OSError as error:
        raise InputError(f"can't listen on port {port}: {error.strerror}. Choose another with --port") from None
    with server, suppress(KeyboardInterrupt):
        port = server.server_address[1]
        print(f"http://127.0.0.1:{port}{route}", flush=True)
        _hint(f"Serving until Ctrl-C. From another machine, first: ssh -L {port}:127.0.0.1:{port} {_host()}")
        server.serve_forever()


def write_private(page: bytes) -> None:
    """Write the page to a temporary file that only this user can read, and print its link."""
    path = private_file(page, "rankwatch-page-")
    print(path.as_uri(), flush=True)
    _hint(f"From another machine, copy it: scp {_host()}:{shlex.quote(str(path))} .")


def private_file(page: bytes, prefix: str) -> Path:
    try:
        with tempfile.NamedTemporaryFile(prefix=prefix, suffix=".html", delete=False) as file:
            file.write(page)
    except OSError as error:
        raise InputError(f"can't write a temporary file: {error.strerror}. Use `rankwatch report --html`") from None
    return Path(file.name)


def _host() -> str:
    return shlex.quote(socket.gethostname())


def _hint(text: str) -> None:
    """Hints go to stderr, so that a script reads only the link."""
    print(printable(text), file=sys.stderr, flush=True)
