"""`repeated_epoch`: a shuffled epoch repeats the last one's order."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.job import Job


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.REPEATED_EPOCH, open_findings)
    if not job.check_results.epochs:
        return UNDECIDED
    since = {
        rank: epoch.repeats_since
        for rank, loaders in job.check_results.epochs.items()
        for epoch in loaders.values()
        if epoch.repeats_since
    }
    if not since:
        return []
    step = before.step if before else min(since.values())
    return [
        Finding(
            kind=Kind.REPEATED_EPOCH,
            severity=Severity.INFO,
            ranks=tuple(sorted(since)),
            step=step,
            summary=f"the shuffled epoch from step {step} repeats the last one's order on {name_ranks(since)}: "
            "is set_epoch() called?",
            advice="Call sampler.set_epoch(epoch) before each epoch, and don't seed the generator again with one seed.",
        )
    ]


DETECTOR = Detector(kinds={Kind.REPEATED_EPOCH}, detect=detect)
