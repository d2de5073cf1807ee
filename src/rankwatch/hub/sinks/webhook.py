"""Posts findings to the user's webhook as they open, change and resolve. The URL is a secret, and is never printed."""

import base64
import importlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from urllib.parse import unquote, urlsplit

from rankwatch.detectors.store import Change
from rankwatch.hub.sinks.chat_formats import choose_format
from rankwatch.hub.sinks.sink import Sink, SinkContext, Update
from rankwatch.schema.finding import Severity, State
from rankwatch.schema.version import __version__

TIMEOUT_SECONDS = 10.0  # For one try. A receiver that is up answers far sooner.
RETRY_SECONDS = (2.0, 10.0, 60.0)  # The pause before each retry. Together they outlast a restart of the receiver.
MAX_RETRY_AFTER_SECONDS = 3600.0  # So that one wrong header can't silence the webhook for the rest of the job.
GAP_SECONDS = 1.0  # Slack takes one message a second. Teams takes four, and Discord states its limit in a 429.
BURST, REFILL_SECONDS = 5, 60.0  # Five messages and then one a minute, so a finding that flaps floods no channel.
_RETRIED_STATUSES = (408, 425, 429)  # As well as every 5xx.

_log = logging.getLogger(__name__)


def create(context: SinkContext) -> Sink | None:
    settings = context.settings
    return Webhook(settings.webhook, context.run, context.say, settings.webhook_service) if settings.webhook else None


@dataclass(frozen=True)
class _Failure:
    reason: str
    is_temporary: bool
    wait_seconds: float = 0.0  # From the Retry-After header.


class Webhook(Sink):
    """Findings that change while a message is being sent, or while the rate limit holds, share the next message."""

    def __init__(self, url: str, run: str, say: Callable[[str], None], service: str | None = None) -> None:
        importlib.import_module("urllib.request")  # Now, since the file system may be stuck when there is news.
        self.timeout_seconds = (len(RETRY_SECONDS) + 1) * (TIMEOUT_SECONDS + MAX_RETRY_AFTER_SECONDS)
        self._url, self._run, self._say = url, run, say
        self._format = choose_format(url, service)
        self._refilled_at = -math.inf  # When a whole burst is allowed again.
        self._not_before = -math.inf  # The receiver's own limit, which holds even while the hub closes.
        self._is_failing = False

    def send(self, update: Update) -> float | None:
        findings = {change.after.id: change.after for change in update.changes if _is_news(change)}
        if not (findings or update.dropped_changes):
            return None
        time.sleep(max(self._not_before - time.monotonic(), 0))
        self._refilled_at = max(self._refilled_at, time.monotonic()) + REFILL_SECONDS
        wait_seconds = self._deliver(self._format(self._run, list(findings.values()), update.dropped_changes))
        self._not_before = time.monotonic() + max(wait_seconds, GAP_SECONDS)
        return max(self._not_before, self._refilled_at - (BURST - 1) * REFILL_SECONDS) - time.monotonic()

    def _deliver(self, body: bytes) -> float:
        """Post the message, with retries. Returns the seconds that the receiver asked us to wait afterwards."""
        pauses = list(RETRY_SECONDS)
        while (failure := _post(self._url, body)) is not None:
            again = failure.is_temporary and bool(pauses)
            _log.warning("a post failed (%s), and is %s", failure.reason, "tried again" if again else "given up")
            if not (self._is_failing or again):
                self._is_failing = True
                self._say(f"a message didn't reach RANKWATCH_WEBHOOK ({failure.reason}). Later ones are still tried.")
            if not again:
                return failure.wait_seconds
            time.sleep(max(pauses.pop(0), failure.wait_seconds))
        _log.info("posted a message")
        self._is_failing = False
        return 0.0


def _is_news(change: Change) -> bool:
    """Whether a warning or a critical finding has opened, resolved, or changed its severity or its culprits."""
    before, after = change.before, change.after
    if after.state is State.RESOLVED:
        return any(finding.severity is not Severity.INFO for finding in (before or after, after))
    is_changed = before is None or (before.severity, before.ranks) != (after.severity, after.ranks)
    return is_changed and after.severity is not Severity.INFO


def _post(url: str, body: bytes) -> _Failure | None:
    """Post once, through the environment's proxy if there is one. Redirects are not followed.

    A failure gives only the exception's class, since its message may quote the URL.
    """
    import http.client  # Not at the top, since these load OpenSSL, and every hub imports this module.
    import urllib.error
    import urllib.request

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
        return _Failure(type(cause).__name__, is_temporary=True)
    if 200 <= status < 300:
        return None
    hint = ": if it is Discord or Teams, set RANKWATCH_WEBHOOK_SERVICE" if status == HTTPStatus.BAD_REQUEST else ""
    return _Failure(
        f"it answered {status}{hint}", status in _RETRIED_STATUSES or status >= 500, seconds_to_wait(retry_after)
    )


def seconds_to_wait(retry_after: str) -> float:
    """Parse a Retry-After header, which is a number of seconds or a date. Anything else gives 0."""
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return 0.0 if math.isnan(seconds) else min(max(seconds, 0.0), MAX_RETRY_AFTER_SECONDS)
