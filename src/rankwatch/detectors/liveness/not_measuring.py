"""`not_measuring`: rankwatch can't measure something that it should, and reports that instead of guessing."""

import math
from collections.abc import Sequence

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.hardware.cards import unanswered
from rankwatch.detectors.words import verb
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import BlindSpot
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.step_times import blocks

# How long ranks must have trained before those that haven't reported count as unwatched. On one node they share an
# agent. Another node's agent must first find the hub, which takes two imports of torch in a row.
ONE_NODE_SECONDS, MANY_NODES_SECONDS = 15.0, 90.0
# The share of a step in `other` that opens a finding and that keeps it open, and the window that must show it.
OTHER_SHARE, STILL_OPEN_OTHER_SHARE, MIN_ROWS, MIN_SECONDS = 0.5, 0.4, 16, 10.0

_UNATTRIBUTED = (
    "most of each step is `other` on every rank, so its phases don't say where the time goes",
    'Wrap what makes the batches in rankwatch.section("data"), rollouts in section("generate"), evaluation in '
    'section("eval"), and any other slow code between steps in a section with a name of your own.',
)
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


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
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
    # These need no mending, so they are no warning by themselves. Every Megatron job has a single queue.
    harmless = [_BLIND_SPOTS[BlindSpot.SINGLE_QUEUE], _UNATTRIBUTED]
    if _is_mostly_other(job, first_of(Kind.NOT_MEASURING, open_findings)):
        problems.append(_UNATTRIBUTED)
    if not problems:
        return []
    summary, advice = zip(*problems, strict=True)
    severity = Severity.INFO if all(problem in harmless for problem in problems) else Severity.WARNING
    return [Finding(kind=Kind.NOT_MEASURING, severity=severity, summary="; ".join(summary), advice=" ".join(advice))]


def _is_mostly_other(job: Job, before: Finding | None) -> bool:
    """Whether most of every rank's step has no phase, in a script that names no sections of its own."""
    step_times = job.step_times
    rows = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    if not job.nodes or len(step_times) < rows:
        return False
    share = STILL_OPEN_OTHER_SHARE if before and _UNATTRIBUTED[0] in before.summary else OTHER_SHARE
    other, seconds = step_times.phase(Phase.OTHER)[:, -rows:], step_times.seconds[-rows:]
    first = job.ranks.get(int(step_times.ranks[0]))
    if other[0].sum() <= share * seconds.sum() or first is None:
        return False
    if set(first.info.sections) - {phase.value for phase in Phase}:
        return False
    pairs = zip(blocks(other), blocks(seconds), strict=True)
    return all(own.sum(axis=1).min() > share * stepping.sum() for own, stepping in pairs)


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
