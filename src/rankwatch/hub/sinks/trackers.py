"""Prepares the job's figures and findings for W&B and MLflow. The rank that has the tracker's run sends them on."""

import json

from rankwatch.base.text import PREFIX
from rankwatch.hub.sinks.scalars import scalars_of, seconds_between_points
from rankwatch.hub.sinks.sink import Sink, SinkContext, Update
from rankwatch.schema.finding import Finding, State
from rankwatch.views.console import finding_block

LISTED_FINDINGS = 50  # The open ones, and then the newest. MLflow takes 100 tags in a call.
MAX_TEXT_LENGTH = 2000  # Under the 5,000 characters of an MLflow tag.
NO_RUN_SECONDS = 600.0  # A script has opened its run long before it has trained for this long.


def create(context: SinkContext) -> Sink | None:
    return Trackers(context) if context.settings.trackers else None


class Trackers(Sink):
    def __init__(self, context: SinkContext) -> None:
        self.snapshot_seconds = 0.0
        self._context = context
        self._training_since: float | None = None
        self._has_warned = False

    def send(self, update: Update) -> None:
        if (snapshot := update.snapshot) is None:
            return
        status = snapshot.status
        self.snapshot_seconds = seconds_between_points(status)
        listed = sorted(snapshot.findings, key=lambda f: (f.state is State.OPEN, f.opened_at))[-LISTED_FINDINGS:]
        findings = {finding.id: _text(finding) for finding in listed}
        # Not msgspec, which would write a loss of NaN as null.
        content = json.dumps({"step": status.steps, "numbers": scalars_of(snapshot), "findings": findings})
        self._context.for_ranks.put(content.encode())
        if status.steps:
            self._training_since = self._training_since or status.updated_at
            if snapshot.is_final or status.updated_at - self._training_since > NO_RUN_SECONDS:
                self._warn_if_no_run()

    def _warn_if_no_run(self) -> None:
        if not (self._has_warned or self._context.for_ranks.was_asked):
            self._has_warned = True
            names = " or ".join(self._context.settings.trackers)
            self._context.say(f"RANKWATCH_TRACKERS is set, but no rank has opened a {names} run to write to.")


def _text(finding: Finding) -> str:
    return finding_block(finding, None).removeprefix(PREFIX)[:MAX_TEXT_LENGTH]
