"""A webhook's receiver on loopback."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from support.chats import Refused

SECRET = "/services/T0/B0/s3cret"


@contextmanager
def receiving(*answers, rules=None, path=SECRET, tls=None):
    """Gives each answer, a status and headers, in turn, and then 200. While `open` is clear, it holds its answer.

    With the `rules` of a service from chats.py, it answers 400 to a message that breaks them.
    With an `ssl.SSLContext` as `tls`, it takes HTTPS.
    """
    answers, inbox = list(answers), SimpleNamespace(messages=[], open=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(raw := self.rfile.read(int(self.headers["Content-Length"])))
            message = SimpleNamespace(at=time.monotonic(), path=self.path, headers=self.headers, body=body)
            try:
                message.shown, message.refusal = rules and rules(body, raw), None
            except Refused as refusal:
                message.refusal = str(refusal)
            inbox.messages.append(message)
            inbox.open.wait()
            status, headers = answers.pop(0) if answers else (400 if message.refusal else 200, {})
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()

        def log_message(self, *_):
            pass

    inbox.open.set()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        inbox.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}{path}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield inbox
        finally:
            inbox.open.set()
            server.shutdown()
