"""Runs the detectors, and opens, updates and resolves findings from what they return.

A "verdict" is a finding as a detector returns it, before the store has given it an id.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from rankwatch.base.guard import Guard
from rankwatch.base.plugins import modules_with
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.recurrence import Recurrence
from rankwatch.detectors.speed.sampling import Sampling
from rankwatch.detectors.store import Change, FindingStore, match
from rankwatch.schema.finding import Finding, Kind, State
from rankwatch.state.attempt import Attempt
from rankwatch.state.job import Job


@functools.cache
def all_detectors() -> tuple[Detector, ...]:
    """Every detector, in the order of `Kind`. Findings of the same tick are printed in this order."""
    modules = modules_with("DETECTOR", "rankwatch.detectors", skip="postmortem")  # That one judges only logs.
    found: list[Detector] = [module.DETECTOR for module in modules]
    return tuple(sorted(found, key=lambda detector: list(Kind).index(Kind(detector.name))))


@dataclass
class _Run:
    """One detector's state during one attempt. A detector that has raised is off until the next attempt."""

    detector: Detector
    guard: Guard
    turn: int | None = None  # In a large job, the turn in which it last ran.
    result: list[Finding] | Undecided = UNDECIDED


class DetectorRunner:
    def __init__(
        self,
        findings: FindingStore | None = None,
        detectors: Iterable[Detector] | None = None,
        say: Callable[[str], None] | None = None,
    ) -> None:
        """`say` is given a line for the console when a detector raises."""
        self.findings = findings or FindingStore()
        self.sampling = Sampling()
        self._detectors = all_detectors() if detectors is None else tuple(detectors)
        self._say = say
        self._sampling_guard = Guard("the search for source lines", say)
        self._runs: list[_Run] = []
        self._attempt: Attempt | None = None
        self._was_awaiting_agents = False
        self._recurrence = Recurrence()
        self._held_at: dict[str, float] = {}  # When each open finding last held, on this hub's clock.

    def judge(self, job: Job, wall_time: float) -> list[Change]:
        """Run the detectors for one tick, and update the store.

        Returns a change for each finding that resolves, and then one for each that still holds, changed or not.
        """
        if self._attempt is not job.attempt:
            self._attempt, self.sampling, self._recurrence = job.attempt, Sampling(), Recurrence()
            self._runs = [_Run(each, Guard(f"the {each.name} detector", self._say)) for each in self._detectors]
        self._sampling_guard.run(self.sampling.take, job)
        opened = self.findings.open
        verdicts = self._detect(job, opened)
        everything = [verdict for own in verdicts.values() for verdict in own]
        # A verdict that has an id is an open finding that was carried over, and not detected in this tick.
        job.check_results.note(verdict for verdict in everything if not verdict.id)
        resolved: list[Change] = []
        holding: list[Change] = []
        for run, own in zip(self._runs, verdicts.values(), strict=True):
            detector = run.detector
            known = [finding for finding in opened if finding.kind in detector.kinds]
            is_explained = detector.is_explained
            kept = [each for each in own if not (is_explained and run.guard.run(is_explained, each, everything))]
            earlier = match(kept, known, by_cause=detector.one_for_each_cause)
            for verdict, continued in zip(kept, earlier, strict=True):
                before = continued or self._resolved_before(verdict, holding, wall_time)
                finding = self.findings.identify(job, verdict, before, wall_time)
                if not verdict.id:
                    finding = self._recurrence.note_holding(finding, before, job.now)
                holding.append(Change(before, self._sampling_guard.run(self.sampling.explain, job, finding) or finding))
            for before in (finding for finding in known if finding not in earlier):
                if after := self._resolve(job, detector, before, wall_time, is_superseded=len(kept) < len(own)):
                    resolved.append(Change(before, after))
        self.findings.put(change.after for change in resolved + holding)
        self._recurrence.forget(self.findings.all, wall_time)
        held_at = self._held_at | {change.after.id: job.now for change in holding}
        self._held_at = {finding.id: held_at.get(finding.id, job.now) for finding in self.findings.open}
        self._sampling_guard.run(self.sampling.tidy, job, self.findings.open)
        return resolved + holding

    def _detect(self, job: Job, opened: list[Finding]) -> dict[Detector, list[Finding]]:
        """Each detector's current verdicts, without the kinds that the user ignores.

        In a large job detectors take turns, and a detector's last result stands until its next turn.
        """
        period = 0 if job.is_over else job.full_scan_seconds
        # Once a restarted hub has heard from every node, run all detectors again: their results missed some nodes.
        has_just_heard_all = self._was_awaiting_agents and not job.awaited_agents
        self._was_awaiting_agents = bool(job.awaited_agents)
        verdicts = {}
        for place, run in enumerate(self._runs):
            detector = run.detector
            wanted = detector.kinds - set(job.settings.ignore)
            turn = math.floor(job.now / period + place / len(self._runs)) if period else None
            if wanted and (turn is None or turn != run.turn or detector.every_tick or has_just_heard_all):
                result = run.guard.run(_detect_and_validate, detector, job, opened)
                run.turn, run.result = turn, UNDECIDED if result is None else result
            if run.guard.problem is not None:
                job.attempt.broken_detectors.add(detector.name)
            found = opened if run.result is UNDECIDED else run.result
            verdicts[detector] = [verdict for verdict in found if verdict.kind in wanted]
        return verdicts

    def _resolved_before(self, verdict: Finding, holding: list[Change], wall_time: float) -> Finding | None:
        """The resolved finding that a verdict opens again, unless another has done so in this tick."""
        taken = {change.after.id for change in holding}
        others = (finding for finding in self.findings.all if finding.id not in taken)
        return self._recurrence.resolved_before(verdict, others, wall_time)

    def _resolve(
        self, job: Job, detector: Detector, finding: Finding, wall_time: float, *, is_superseded: bool
    ) -> Finding | None:
        """The resolved form of a finding that no longer holds, or None if it has to stay open for now."""
        if job.awaited_agents:  # A restarted hub has yet to hear from some nodes, and the fault may be on one of them.
            return None
        self._recurrence.note_gone(finding, job.now)
        hold_seconds = self._recurrence.hold_seconds(finding, detector.clear_after_seconds)
        if is_superseded:  # The mark keeps the console from saying that the fault has ended.
            finding = replace(finding, evidence=finding.evidence | {"superseded": True})
        elif job.now - self._held_at.get(finding.id, job.now) < hold_seconds:
            return None
        return replace(finding, state=State.RESOLVED, resolved_at=wall_time)


def _detect_and_validate(detector: Detector, job: Job, opened: Sequence[Finding]) -> list[Finding] | Undecided:
    """Run a detector, and raise if it returns a kind of finding that it hasn't declared."""
    result = detector.detect(job, opened)
    for finding in () if result is UNDECIDED else result:
        if finding.kind not in detector.kinds:
            raise ValueError(f"it returned a {finding.kind.value} finding, which is not among its kinds")
    return result
