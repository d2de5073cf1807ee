"""`straggler`: the same ranks do their own work more slowly than their peers, and keep the others waiting."""

from collections.abc import Sequence

import numpy as np

from rankwatch.detectors.job import Job
from rankwatch.detectors.lateness import find_late
from rankwatch.detectors.pace import WARNING_RATIO, Indices, Pace
from rankwatch.detectors.window import Floats
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.text import duration, name_ranks

_ADVICE = {
    Phase.DATA: "Look at that rank's storage and loader workers, and at whether its shard is costlier to decode.",
    Phase.OTHER: "Look for work that only that rank does between steps, such as logging, and do it less often.",
}
_COMPUTE_ADVICE = "Compare that rank's GPU clock, CPU load and batches with a peer's. If it's the node, exclude it."


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    pace = job.pace
    before = next((finding for finding in open_findings if finding.kind is Kind.STRAGGLER), None)
    if any(track.info.broken_hooks for track in job.tracks):  # Waiting might pass for work.
        return []
    lateness = find_late(pace, np.isin(pace.ranks, before.ranks if before else ()))
    if lateness is None:
        return []
    late, rows = lateness.late, lateness.rows
    own = pace.own[:, -rows:]
    mended = own.copy()
    mended[late] -= _excess(pace, own, late)
    lost = float((own.max(axis=0) - mended.max(axis=0)).mean())
    waited = float(np.delete(pace.phase(Phase.WAIT)[:, -rows:], late, axis=0).mean())
    ratio = pace.ratio(min(lost, waited), rows)
    if ratio < WARNING_RATIO and before is None:
        return []
    excess = {phase: float(_excess(pace, pace.phase(phase)[:, -rows:], late).mean()) for phase in OWN_PHASES}
    phase = max(excess, key=excess.__getitem__)
    ranks = tuple(pace.ranks[late].tolist())
    seconds = float(pace.seconds[-rows:].mean())
    return [
        Finding(
            kind=Kind.STRAGGLER,
            severity=Severity.WARNING,
            ranks=ranks,
            phase=phase,
            step=before.step if before else int(pace.step[-rows]),
            slowdown_ratio=ratio,
            summary=f"{name_ranks(ranks)} {verb(ranks, 'spends', 'spend')} {duration(excess[phase])} more in "
            f"{phase.value} than {verb(ranks, 'its', 'their')} peers, which costs {1 - 1 / ratio:.0%} of every step",
            advice=_ADVICE.get(phase, _COMPUTE_ADVICE),
            details=(
                ("culprit", locate(job, ranks)),
                ("cost", f"a step takes {duration(seconds)}, and would take {duration(seconds / ratio)}"),
            ),
            evidence={
                "steps": [int(pace.step[-rows]), int(pace.step[-1])],
                "step_seconds": seconds,
                "others_wait_seconds": waited,
                "excess_seconds": {phase.value: value for phase, value in excess.items()},
            },
        )
    ]


def _excess(pace: Pace, values: Floats, late: Indices) -> Floats:
    """Each late rank's values, less the mean of its healthy peers'."""
    excess = values[late]
    for members in pace.roles.values():
        if len(healthy := np.setdiff1d(members, late)):
            excess[np.isin(late, members)] -= values[healthy].mean(axis=0)
    return excess
