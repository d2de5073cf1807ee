"""`memory_leak`: memory grows steadily, and will reach its limit within a day.

There is one finding for each `Holder`: the training process, its loader workers and its GPU.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankwatch.base.text import duration, name_ranks, size
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.hardware import Growth, Holder
from rankwatch.schema.rank import RankState
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord

DAY_SECONDS, HOUR_SECONDS = 86_400.0, 3600.0
# A cache that is filling looks like a leak until it stops. So the further off the limit is, the longer growth is
# watched before it is reported. These are the minimums.
MIN_SECONDS, MIN_READINGS = 40.0, 32
MIN_WATCHED_SHARE = 0.01  # Watch for this share of the time left: 15 minutes if the limit is a day away.
URGENT_WATCHED_SHARE = 0.5  # Report anyway after this share of the time left. Two thirds of the total time then remain.
# A rank is not blamed if it grows at less than this share of the fastest rate under the same limit.
MIN_RATE_SHARE = 0.2
# Another process's growth adds to the forecast only if it has lasted this share as long. A short burst says nothing
# about the long run.
MIN_SPAN_SHARE = 0.5
# For a warning, this share of the growth's duration must come after the first epoch. A cache that stopped filling with
# that epoch can't look like growth for so long.
MIN_LATER_SHARE = 1 / 3
STILL_OPEN_FACTOR = 2.0  # So that a forecast near a day doesn't flap.

_WHOSE = {
    Holder.TRAINER: "the memory of",
    Holder.WORKERS: "the memory in the loader workers of",
    Holder.GPU: "the GPU memory of",
}
_ADVICE = {
    Holder.TRAINER: "Look for a list or a running sum that keeps each step's tensors, and use .item() or .detach().",
    Holder.WORKERS: "Look for what the data set keeps from each sample. Forked workers also copy each Python object "
    "that they read, so hold a large index in a numpy array or a tensor.",
    Holder.GPU: "Look for tensors that are kept from step to step, such as a loss that is summed without .detach(). "
    "If torch's own figure is level, look for another library or process on that GPU.",
}


@dataclass(frozen=True)
class _Leak:
    rank_record: RankRecord
    holder: Holder
    growth: Growth
    available_bytes: int
    limit_bytes: int
    total_rate: float  # Bytes per second, summed over everything that grows under this limit.
    is_minor: bool = False

    @property
    def seconds_left(self) -> float:
        return self.available_bytes / self.total_rate

    @property
    def is_proven(self) -> bool:
        """Whether the growth has been watched for long enough to report, and reaches the limit within a day."""
        growth, left = self.growth, self.seconds_left
        watched = growth.seconds >= max(MIN_SECONDS, MIN_WATCHED_SHARE * left) and growth.readings >= MIN_READINGS
        urgent = growth.seconds >= URGENT_WATCHED_SHARE * left
        return left <= DAY_SECONDS and (watched or urgent) and not self.is_minor

    @property
    def is_warning(self) -> bool:
        """Whether the growth went on after the first epoch, or reaches the limit within an hour."""
        later = self.growth.later_seconds >= max(MIN_SECONDS, MIN_LATER_SHARE * self.growth.seconds)
        return later or self.seconds_left < HOUR_SECONDS


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    earlier = {finding.cause: finding for finding in open_findings if finding.kind is Kind.MEMORY_LEAK}
    leaks = list(_leaks(job))
    findings = []
    for holder in Holder:
        before = earlier.get(holder.value)
        named = set(before.ranks if before else ())
        own = [
            leak
            for leak in leaks
            if leak.holder is holder
            and (
                leak.is_proven
                or (leak.rank_record.rank in named and leak.seconds_left <= STILL_OPEN_FACTOR * DAY_SECONDS)
            )
        ]
        if before is not None and any(_has_ended(job.ranks[rank]) for rank in named if rank in job.ranks):
            findings.append(before)  # Keep it open, since the leak may be why they ended.
        elif before is not None and _ranks_lacking_readings(job, before) - {leak.rank_record.rank for leak in own}:
            findings.append(before)
        elif own:
            findings.append(_finding(job, own, before))
    return findings


def _ranks_lacking_readings(job: Job, finding: Finding) -> set[int]:
    """The finding's ranks whose agent was restarted, and has too few readings yet to see the growth again."""
    return {
        leak["rank"]
        for leak in finding.evidence.get("ranks", ())
        if (record := job.ranks.get(leak["rank"]))
        and record.report.pid == leak.get("pid")
        and (record.report.memory is None or record.report.memory.readings < leak["readings"])
    }


def _has_ended(record: RankRecord) -> bool:
    return record.report.state in (RankState.FINISHED, RankState.FAILED)


def _leaks(job: Job) -> Iterator[_Leak]:
    """All memory growth in the job, each with the limit that it will reach: its GPU's, or its node's."""
    on_hosts: dict[str, list[tuple[RankRecord, Holder, Growth]]] = {}
    for record in job.rank_records:
        memory = record.report.memory
        if memory is None or not memory.growth or _has_ended(record):
            continue
        for holder, growth in memory.growth:
            if not (growth.bytes_per_second > 0 and growth.seconds > 0):
                continue
            if holder is not Holder.GPU:
                on_hosts.setdefault(record.agent, []).append((record, holder, growth))
            elif room := memory.gpu:
                yield _Leak(record, holder, growth, room.available_bytes, room.limit_bytes, growth.bytes_per_second)
    for agent, rising in on_hosts.items():
        if agent in job.nodes and (host := job.nodes[agent].report.memory):
            for record, holder, growth in rising:
                rates = [g.bytes_per_second for *_, g in rising if g.seconds >= MIN_SPAN_SHARE * growth.seconds]
                is_minor = growth.bytes_per_second < MIN_RATE_SHARE * max(rates)
                yield _Leak(record, holder, growth, host.available_bytes, host.limit_bytes, sum(rates), is_minor)


def _finding(job: Job, leaks: list[_Leak], before: Finding | None) -> Finding:
    warned = set(before.ranks if before and before.severity is Severity.WARNING else ())
    serious = [leak for leak in leaks if leak.is_warning or leak.rank_record.rank in warned]
    leaks = serious or leaks
    worst = min(leaks, key=lambda leak: (leak.seconds_left, -leak.growth.bytes_per_second))
    holder, growth = worst.holder, worst.growth
    ranks = tuple(sorted(leak.rank_record.rank for leak in leaks))
    place = "the GPU" if holder is Holder.GPU else worst.rank_record.node
    rate = f"{size(max(leak.growth.bytes_per_second for leak in leaks))}/s"
    rate = verb(ranks, rate, f"up to {rate} each")
    return Finding(
        kind=Kind.MEMORY_LEAK,
        severity=Severity.WARNING if serious else Severity.INFO,
        ranks=ranks,
        cause=holder.value,
        step=before.step if before else min(leak.growth.first_step for leak in leaks),
        summary=f"{_WHOSE[holder]} {name_ranks(ranks)} grows by {rate}, and {place} will be full in "
        f"{duration(worst.seconds_left)}{'' if serious else ', unless this is a cache that the first epoch fills'}",
        advice=_ADVICE[holder],
        details=(
            ("culprit", locate(job, ranks)),
            ("growth", f"{size(growth.bytes_per_second * growth.seconds)} in the last {duration(growth.seconds)}"),
            ("left", f"{size(worst.available_bytes)} of {size(worst.limit_bytes)}"),
        ),
        evidence={
            "bytes_per_second": worst.total_rate,
            "seconds_left": worst.seconds_left,
            "limit_bytes": worst.limit_bytes,
            "available_bytes": worst.available_bytes,
            "node": worst.rank_record.node,
            "ranks": [
                {
                    "rank": leak.rank_record.rank,
                    "pid": leak.rank_record.report.pid,
                    "bytes_per_second": leak.growth.bytes_per_second,
                    "readings": leak.growth.readings,
                }
                for leak in leaks
            ],
        },
    )


DETECTOR = Detector(kinds={Kind.MEMORY_LEAK}, detect=detect, one_for_each_cause=True)
