"""Keeps the live job's advice, so that scrapes and viewers don't each work it out."""

import math
from collections.abc import Callable

from rankwatch.advice.advisor import Advisor
from rankwatch.base.guard import Guard
from rankwatch.schema.advice import AdviceReport
from rankwatch.state.job import Job

FRESH_SECONDS = 5.0  # Advice rests on the whole run, so it changes slowly.


class AdviceCache:
    """Works advice out only when someone asks for it, so a job that nobody looks at pays for it once, at its end."""

    def __init__(self, job: Job, clock: Callable[[], float], say: Callable[[str], None]) -> None:
        self._job, self._clock = job, clock
        self._advisor, self._guard = Advisor(say), Guard("advice", say)
        self._report: AdviceReport | None = None
        self._stale_at = -math.inf

    @property
    def problem(self) -> str | None:
        """Why there is no advice, once working it out has raised."""
        return self._guard.problem

    def current(self) -> AdviceReport | None:
        """The advice, at most `FRESH_SECONDS` old. None if advice has failed and is off."""
        if (now := self._clock()) >= self._stale_at:
            self._report, self._stale_at = self._guard.run(self._advisor.for_job, self._job), now + FRESH_SECONDS
        return self._report

    def expire(self) -> None:
        """Make the next reader work it out again, as when the job has ended."""
        self._stale_at = -math.inf
