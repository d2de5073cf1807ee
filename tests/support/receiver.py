"""A webhook's receiver on loopback."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

SECRET = "/services/T0/B0/s3cret"


@contextmanager
def receiving(*answers):
    """Gives each answer, a status and headers, in turn, and then 200. While `open` is clear, it holds its answer."""
    answers, inbox = list(answers), SimpleNamespace(messages=[], open=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            inbox.messages.append(SimpleNamespace(at=time.monotonic(), path=self.path, headers=self.headers, body=body))
            inbox.open.wait()
            status, headers = answers.pop(0) if answers else (200, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

        def log_message(self, *_):
            pass

    inbox.open.set()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        inbox.url = f"http://127.0.0.1:{server.server_port}{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield inbox
        finally:
            inbox.open.set()
            server.shutdown()
