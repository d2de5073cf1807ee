"""`not_measuring`: rankwatch can't measure something that it should, and reports that instead of guessing."""

import math
from collections.abc import Sequence

from rankwatch.detectors.detector import Detector
from rankwatch.detectors.hardware.cards import unanswered
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.rank import BlindSpot
from rankwatch.state.job import Job

_BLIND_SPOTS = {
    BlindSpot.POLLING: (
        "the script polls for its collectives, so waiting can't be told from work and no rank is called slow",
        "Call wait() on the collective in place of polling it.",
    ),
    BlindSpot.NO_STEPS: (
        "backward passes run, but no torch optimizer ends a step",
        "Call rankwatch.step() at the end of each step.",
    ),
    BlindSpot.NO_PHASES: (
        "the table doesn't tell waiting from work, so no rank is called slow",
        "Add a wait column, or columns for the phases of a rank's own work.",
    ),
}


def detect(job: Job, _open_findings: Sequence[Finding]) -> list[Finding]:
    peer_groups = job.peer_groups
    spots = peer_groups.blind_spots - ({BlindSpot.NO_PHASES} if len(peer_groups.rank_records) == 1 else set())
    problems = [_BLIND_SPOTS[spot] for spot in sorted(spots)]
    if job.settings.layout and peer_groups.rank_records and not peer_groups.layout:
        size = math.prod(size for _, size in job.settings.layout)
        problem = f"RANKWATCH_LAYOUT describes {size} ranks and the job has {job.world_size}, so it is ignored"
        problems.append((problem, "Make the sizes multiply to the world size."))
    if broken := sorted(peer_groups.broken_hooks):
        problems.append((f"these hooks are off: {', '.join(broken)}", "Report the fault, with your version of torch."))
    if broken := sorted(job.attempt.broken_detectors):
        problems.append((f"these detectors are off: {', '.join(broken)}", "Report the fault, with the run's hub.log."))
    problems += unanswered(job)
    if not problems:
        return []
    summary, advice = zip(*problems, strict=True)
    return [
        Finding(kind=Kind.NOT_MEASURING, severity=Severity.WARNING, summary="; ".join(summary), advice=" ".join(advice))
    ]


DETECTOR = Detector(kinds={Kind.NOT_MEASURING}, detect=detect)
