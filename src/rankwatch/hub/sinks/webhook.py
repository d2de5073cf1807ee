"""Posts findings to the user's webhook, from a thread, so that it delays nothing. The URL is never printed."""

import base64
import http.client
import math
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from urllib.parse import unquote, urlsplit

from rankwatch.schema.finding import Finding, Severity, State
from rankwatch.schema.version import __version__
from rankwatch.views.webhook_message import notice

TIMEOUT_SECONDS = 10.0
RETRY_SECONDS = (2.0, 10.0, 60.0)  # Before each further try. Together they outlast a restart of the receiver.
MAX_RETRY_AFTER_SECONDS = 3600.0
GAP_SECONDS = 1.0  # Slack takes one message a second.
BURST, REFILL_SECONDS = 5, 60.0  # After so many messages, one in so long. Findings that wait share a message.
MAX_WAITING = 500
LAST_CALL_SECONDS = 5.0  # How long the hub outlives its job for a message that hasn't gone out.
_TRY_AGAIN = (408, 425, 429)


@dataclass(frozen=True)
class _Failure:
    reason: str
    passing: bool
    wait_seconds: float = 0.0


class Webhook:
    def __init__(self, url: str, run: str, say: Callable[[str], None]) -> None:
        self._url, self._run, self._say = url, run, say
        self._changed = threading.Condition()
        self._waiting: dict[str, Finding] = {}
        self._told: dict[str, tuple[object, ...]] = {}  # Of open findings.
        self._sending: list[Finding] = []
        self._left_out = 0
        self._closing = self._failing = False
        threading.Thread(target=self._work, daemon=True).start()

    def tell(self, finding: Finding) -> None:
        """Worth a message: a warning or worse that opens, resolves, or changes its severity or its culprits."""
        gist = finding.severity, finding.ranks
        if finding.state is State.RESOLVED:
            if self._told.pop(finding.id, None) is None and finding.severity is Severity.INFO:
                return
        elif finding.severity is Severity.INFO or self._told.get(finding.id) == gist:
            return
        else:
            self._told[finding.id] = gist
        with self._changed:
            self._waiting[finding.id] = finding
            if len(self._waiting) > MAX_WAITING:
                del self._waiting[next(iter(self._waiting))]
                self._left_out += 1
            self._changed.notify_all()

    def take_as_told(self, finding: Finding) -> None:
        """An earlier hub posted it."""
        if finding.state is State.OPEN and finding.severity is not Severity.INFO:
            self._told[finding.id] = finding.severity, finding.ranks

    def unposted(self) -> frozenset[str]:
        """The ids of the findings whose message is waiting or under way."""
        with self._changed:
            return frozenset([*self._waiting, *(finding.id for finding in self._sending)])

    def close(self, timeout_seconds: float = LAST_CALL_SECONDS) -> None:
        """Send what waits for its turn now, and wait for that."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not (self._waiting or self._sending), timeout_seconds)

    def _work(self) -> None:
        clear_at = 0.0  # When every message so far is paid off.
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                turn_at = clear_at - (BURST - 1) * REFILL_SECONDS
                self._changed.wait_for(lambda: self._closing, max(turn_at - time.monotonic(), 0))
                findings, left_out = list(self._waiting.values()), self._left_out
                self._waiting, self._left_out, self._sending = {}, 0, findings
            clear_at = max(clear_at, time.monotonic()) + REFILL_SECONDS
            wait_seconds = self._deliver(notice(self._run, findings, left_out))
            with self._changed:
                self._sending = []
                self._changed.notify_all()
            time.sleep(max(wait_seconds, GAP_SECONDS))

    def _deliver(self, body: bytes) -> float:
        """Returns how long the receiver has asked to be left alone."""
        pauses = list(RETRY_SECONDS)
        while (failure := _post(self._url, body)) is not None:
            again = failure.passing and bool(pauses)
            if not (self._failing or again):
                self._failing = True
                self._say(f"a message didn't reach RANKWATCH_WEBHOOK ({failure.reason}). Later ones are still tried.")
            if not again:
                return failure.wait_seconds
            time.sleep(max(pauses.pop(0), failure.wait_seconds))
        self._failing = False
        return 0.0


def _post(url: str, body: bytes) -> _Failure | None:
    """Through the environment's proxy, if any, but after no redirect. An error's text may quote the URL."""
    opener = urllib.request.OpenerDirector()
    for handler in (urllib.request.ProxyHandler, urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
        opener.add_handler(handler())
    headers = {"Content-Type": "application/json", "User-Agent": f"rankwatch/{__version__}"}
    try:
        parts = urlsplit(url)
        user, _, host = parts.netloc.rpartition("@")
        if user:
            headers["Authorization"] = f"Basic {base64.b64encode(unquote(user).encode()).decode()}"
        request = urllib.request.Request(parts._replace(netloc=host).geturl(), body, headers)
        with opener.open(request, timeout=TIMEOUT_SECONDS) as reply:
            status, retry_after = reply.status, reply.headers.get("Retry-After", "")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        return _Failure(type(cause).__name__, passing=True)
    if 200 <= status < 300:
        return None
    return _Failure(f"it answered {status}", status in _TRY_AGAIN or status >= 500, seconds_to_wait(retry_after))


def seconds_to_wait(retry_after: str) -> float:
    """From a number of seconds, or from a date."""
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return 0.0 if math.isnan(seconds) else min(max(seconds, 0.0), MAX_RETRY_AFTER_SECONDS)
