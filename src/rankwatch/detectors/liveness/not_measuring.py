"""`not_measuring`: rankwatch can't measure something that it should, and reports that instead of guessing."""

import math
from collections.abc import Sequence

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.hardware.cards import unanswered
from rankwatch.detectors.words import verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.rank import BlindSpot
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job

# How long ranks must have trained before those that haven't reported count as unwatched. On one node they share an
# agent. Another node's agent must first find the hub, which takes two imports of torch in a row.
ONE_NODE_SECONDS, MANY_NODES_SECONDS = 15.0, 90.0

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
    BlindSpot.KERNEL_WAITS: (
        "kernels wait for other ranks through symmetric memory or DeepEP's receive hook, so waiting can't be told "
        "from work and no rank is called slow",
        "To find a slow rank, run for a while without that feature, such as asynchronous tensor parallelism.",
    ),
    BlindSpot.SINGLE_QUEUE: (
        "under CUDA_DEVICE_MAX_CONNECTIONS=1, timing a collective would stop it overlapping with compute, so that "
        "time is shown as `overlap` and is missing from the other phases and from sections",
        "Ranks are still compared by the rest of the step. Unset that variable only if the job doesn't need it.",
    ),
    BlindSpot.UNTIMED_STEPS: (
        "many steps have no phases, because the GPU was too far behind the host or always had a collective in flight",
        "Speed is judged only by the other steps. Wait for each asynchronous collective within its step.",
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
    if ranks := _unwatched_ranks(job):
        problem = f"{name_ranks(ranks)} of {job.world_size:,} {verb(ranks, 'is', 'are')} not watched"
        remedy = "Call rankwatch.init() on every rank or set RANKWATCH_AUTO=1, and let every node reach the hub."
        problems.append((problem, remedy))
    problems += unanswered(job)
    if not problems:
        return []
    summary, advice = zip(*problems, strict=True)
    # Every Megatron job has a single queue, and there is nothing to mend, so that alone is no warning.
    severity = Severity.INFO if problems == [_BLIND_SPOTS[BlindSpot.SINGLE_QUEUE]] else Severity.WARNING
    return [Finding(kind=Kind.NOT_MEASURING, severity=severity, summary="; ".join(summary), advice=" ".join(advice))]


def _unwatched_ranks(job: Job) -> tuple[int, ...]:
    """The ranks that have never reported, once the others have trained for too long for those to be starting."""
    if len(job.ranks) >= job.world_size or not job.nodes:
        return ()
    # A rank with no process group can train before its peers have started.
    trained = [record for record in job.rank_records if record.report.steps and record.info.groups]
    if not trained:
        return ()
    needed_seconds = ONE_NODE_SECONDS if trained[0].info.one_node else MANY_NODES_SECONDS
    if not job.is_over and max(record.latest.item(Column.SECONDS) for record in trained) < needed_seconds:
        return ()
    return tuple(rank for rank in range(job.world_size) if rank not in job.ranks and rank not in job.absent)


DETECTOR = Detector(kinds={Kind.NOT_MEASURING}, detect=detect)
