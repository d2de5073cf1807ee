"""Says when a GPU's error happened, and whether that was near the job's failure. A kernel log goes back for months."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from rankwatch.base.text import plural

# The two logs may be in different time zones, and a job may hang for hours before it times out.
SAME_INCIDENT = timedelta(days=2)


@dataclass(frozen=True)
class When:
    text: str
    is_compared: bool = False  # With the time at which the job failed.
    is_unrelated: bool = False  # It is too far from that time to be the cause.


def when_of(stamps: Sequence[str], failures: Sequence[str]) -> When | None:
    """`stamps` are the times of a node's errors, and `failures` those of the consoles' last events."""
    failed_at = max(filter(None, map(_parsed, failures)), default=None)
    dated = [(time - failed_at, stamp) for stamp in stamps if failed_at and (time := _parsed(stamp, failed_at))]
    if not dated:
        return When(stamps[-1]) if stamps else None
    gap, stamp = min(dated, key=lambda each: abs(each[0]))
    if abs(gap) <= SAME_INCIDENT:
        return When(f"{stamp}. The job's log has its failure at {failed_at}", is_compared=True)
    side = "after" if gap > timedelta() else "before"
    return When(f"{stamp}, {plural(abs(gap).days, 'day')} {side} the job failed", is_compared=True, is_unrelated=True)


def _parsed(stamp: str, near: datetime | None = None) -> datetime | None:
    """The time in a stamp. Syslog's has no year, and gets the one that puts it closest to `near`."""
    with suppress(ValueError):
        return datetime.fromisoformat(stamp[:19])
    years = [f" {near.year + offset}" for offset in (-1, 0, 1)] if near else []
    times = []
    for year in ("", *years):
        with suppress(ValueError):
            times.append(datetime.strptime(stamp + year, "%b %d %H:%M:%S %Y"))
    return min(times, key=lambda time: abs(time - (near or time)), default=None)
