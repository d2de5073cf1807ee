"""Decides when the hub's process exits."""

import math

from rankwatch.hub.hub import Hub
from rankwatch.schema.ending import WARNINGS, ReceivedSignal
from rankwatch.schema.status import Outcome

KILL_SECONDS = 30.0  # Slurm and Kubernetes send SIGKILL this long after SIGTERM, unless they are set otherwise.
STOP_SECONDS = 20.0  # The hub stops this soon after a signal, which leaves the sinks and the disk time before SIGKILL.
SCRAPE_SECONDS = 7.0  # The least stay after a signalled job ends. It exceeds the scrape interval in deploy/.
DELIVERY_SECONDS = 5.0  # How long an ended hub waits for an agent to print its last lines.
BY_HAND_SECONDS = 1.5  # A signalled hub that was started by hand waits this long to hear if the job got the signal too.


def exit_at(hub: Hub, received: ReceivedSignal | None, now: float, *, by_hand: bool) -> float:
    """The time at which to exit, on the hub's clock. `received` is the last signal to the hub's own process.

    A hub that its job started never exits before the job ends, since the job may handle the signal and train on.
    """
    at = _after_linger(hub)
    signals = [(now - received.age_seconds, received.number)] if received else []
    reported = [
        (node.seen_at - own.age_seconds, own.number)
        for node in hub.job.nodes.values()
        if (own := node.report.stop_signal)
    ]
    if by_hand and signals:
        signalled_at = signals[0][0]
        with_job = any(abs(when - signalled_at) < BY_HAND_SECONDS for when, _ in reported)
        at = min(at, signalled_at + (STOP_SECONDS if with_job else BY_HAND_SECONDS if hub.job.nodes else 0))
    elif not by_hand:
        signals += reported  # The hub may have been started after the signal was sent.
    if hub.ended_at is None:
        return at
    finished = hub.ending is not None and hub.ending.outcome is Outcome.FINISHED
    for when, number in signals:
        was_handled = when < hub.ended_at and (when < hub.ended_at - KILL_SECONDS or (finished and number in WARNINGS))
        if not was_handled:
            limit, scraped_at = when + STOP_SECONDS, hub.ended_at + SCRAPE_SECONDS
            at = min(at, min(limit, scraped_at) if hub.end_scraped else max(limit, scraped_at))
    return max(at, hub.ended_at + DELIVERY_SECONDS) if _is_printing(hub, now) else at


def _after_linger(hub: Hub) -> float:
    """When the linger ends. The hub lingers only if it was ever scraped, so that Prometheus sees the job's end."""
    return math.inf if hub.ended_at is None else hub.ended_at + (hub.job.settings.linger if hub.scraped else 0)


def _is_printing(hub: Hub, now: float) -> bool:
    """Whether console lines are waiting, and an agent that could print them still reports."""
    return bool(hub.lines.waiting()) and now - hub.heard_at < DELIVERY_SECONDS
