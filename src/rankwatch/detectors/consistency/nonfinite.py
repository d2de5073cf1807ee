"""`nonfinite`: the ranks whose loss was first NaN or infinite."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.job import Job

_ONE_SOURCE = "Look at that step's batch there for bad values or an empty mask. If it is sound, suspect the GPU."
_NO_SOURCE = (
    "Look for a rate that is too high, or for a gradient of the step before that wasn't finite: "
    "torch.autograd.set_detect_anomaly(True) finds its operation."
)


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    bad = {record.rank: state for record in job.rank_records if (state := record.report.nonfinite)}
    if not bad:
        return []
    # Under a loss scaler, a bad loss counts only if it persists. Without one, it also counts if the rank has exited,
    # since a script that checks its loss stops before we can see whether it persists.
    confirmed = [
        rank for rank, state in bad.items() if state.lasts or not (state.scaled or job.ranks[rank].report.alive)
    ]
    if not confirmed:
        return []
    before = first_of(Kind.NONFINITE, open_findings)
    began = {rank: state.step for rank, state in bad.items() if state.lasts or not state.scaled}
    step = min(began.values())
    # If ranks step at different rates, their step numbers can't be compared to find the first.
    uneven = any(record.info.uneven_steps for record in job.rank_records)
    # Wait until every rank has reported this step. The first bad rank's report may arrive after the others'.
    needed = min(step + 1, job.ranks[confirmed[0]].report.steps)
    awaited = any(
        record.report.steps < needed and record.report.alive and record.is_fresh(job.now) for record in job.rank_records
    )
    if awaited and before is None and not uneven:
        return []
    first = tuple(rank for rank in began if began[rank] == step)
    others = [rank for rank in began if began[rank] > step]
    is_known = not uneven or len(began) == 1
    everyone = len(first) == job.world_size > 1
    where = "every rank at once" if everyone else name_ranks(first if is_known else began)
    details = [("culprit", locate(job, first))] * (is_known and not everyone)
    details += [("spread", f"to {name_ranks(others)} afterwards")] * (is_known and bool(others))
    return [
        Finding(
            kind=Kind.NONFINITE,
            severity=Severity.CRITICAL,
            ranks=first if is_known else (),
            step=step,
            summary=f"the loss turned NaN or infinite on {where}, at step {step}",
            advice=f"{_NO_SOURCE if len(first) == job.world_size else _ONE_SOURCE} Resume from an earlier checkpoint.",
            details=tuple(details),
            evidence={"later_ranks": others, "loss_scaler": bad[first[0]].scaled},
        )
    ]


DETECTOR = Detector(kinds={Kind.NONFINITE}, detect=detect)
