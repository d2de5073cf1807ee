"""Works out each rank's figures from its traces, and what would make the job faster."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from rankwatch.advice.evidence import RECURRING_SHARE
from rankwatch.advice.traces.timeline import Timeline
from rankwatch.advice.traces.waiting import Split, split_waiting
from rankwatch.base.text import duration, name_ranks, plural
from rankwatch.schema.advice import MIN_SPEEDUP_RATIO, Advice, AdviceReport, Verdict
from rankwatch.schema.traces import RankTimes

MIN_MATCHED_SHARE = 0.5  # With less of its NCCL time matched to its peers', a rank's waiting is unknown.
# One rank is named as late only if it causes this share of the waiting, over enough steps to be no accident.
LATE_SHARE, LATE_STEPS = 0.8, 3
MAX_LOST_SHARE = 0.95  # Keeps a prediction finite for a trace that holds almost no computation.
_OVERLAP = """\
work = dist.all_reduce(..., async_op=True)  # Start each collective as soon as its tensor is ready,
...
work.wait()  # and wait only where the result is needed.
# Or communicate less: accumulate under no_sync(), reduce in bf16, or give each rank a larger batch."""
_READ_RARELY = """\
total += loss.detach()  # Keep figures on the GPU, and call .item(), .cpu() or print() only every 50 steps.
batch = batch.to(device, non_blocking=True)  # With pin_memory=True in the DataLoader."""
_EVEN_OUT = "# Give the ranks equal work in each step, for example by grouping samples by length."
_SEE_WHY = "# Run the job with RANKWATCH_AUTO=1, which names the phase and the line in which that rank is slow."


class Loss(NamedTuple):
    """Time that the job loses, and the advice that would remove it."""

    kind: str
    seconds: float
    summary: str
    change: str
    ranks: tuple[int, ...] = ()


def advise_on_traces(timelines: Sequence[Timeline]) -> tuple[tuple[RankTimes, ...], AdviceReport]:
    """Each rank's figures, and the advice.

    Every timeline must have a rank. A rank may have several, from several windows of the profiler.
    """
    by_rank: dict[int, list[Timeline]] = {}
    once = {(each.rank or 0, each.began_at): each for each in timelines}  # A trace may lie beside its gzipped copy.
    for (rank, _), timeline in sorted(once.items()):
        by_rank.setdefault(rank, []).append(timeline)
    splits = split_waiting(by_rank)
    ranks = tuple(_times(rank, own, splits[rank]) for rank, own in by_rank.items())
    timed = [each for each in ranks if each.seconds]
    steps = max(each.steps for each in ranks)
    if not timed:
        missing = "The traces have no GPU kernels. Record them on GPUs, with ProfilerActivity.CUDA."
        return ranks, AdviceReport(steps=steps, missing=(missing,))
    seconds = fmean(each.seconds or 0.0 for each in timed)

    def gain(lost_seconds: float) -> float:
        return round(1 / (1 - min(lost_seconds / seconds, MAX_LOST_SHARE)), 3)

    losses = [*_in_collectives(timed, splits, seconds, steps), *_idle(timed, by_rank, seconds)]
    losses = sorted(
        (loss for loss in losses if gain(loss.seconds) >= MIN_SPEEDUP_RATIO), key=lambda loss: -loss.seconds
    )
    advice = tuple(
        Advice(kind=kind, speedup_ratio=gain(lost), summary=summary, change=change, ranks=late)
        for kind, lost, summary, change, late in losses
    )
    return ranks, AdviceReport(
        advice=advice,
        verdict=Verdict.ADVICE if advice else Verdict.NOTHING_TO_GAIN,
        combined_speedup_ratio=gain(sum(loss.seconds for loss in losses)),
        steps=max(steps, 1),
        seconds=seconds,
        missing=tuple(_missing(timed, max(each.world_size or 0 for each in timelines), steps)),
    )


def _times(rank: int, timelines: list[Timeline], split: Split) -> RankTimes:
    seconds, communication = sum(each.seconds for each in timelines), sum(t.communication_seconds for t in timelines)
    is_split = split.matched_seconds > MIN_MATCHED_SHARE * sum(each.kernel_seconds for each in timelines)
    waiting = communication * split.waiting_seconds / split.matched_seconds if is_split else None

    def known(value: float | None) -> float | None:
        return round(value, 9) if seconds and value is not None else None

    return RankTimes(
        rank=rank,
        communication_seconds=known(communication),
        overlap_ratio=known(sum(t.overlapped_seconds for t in timelines) / communication if communication else None),
        waiting_seconds=known(waiting),
        transfer_seconds=known(None if waiting is None else communication - waiting),
        compute_seconds=known(sum(each.compute_seconds for each in timelines)),
        idle_seconds=known(sum(each.idle_seconds for each in timelines)),
        seconds=known(seconds),
        steps=sum(each.steps for each in timelines),
    )


def _in_collectives(ranks: list[RankTimes], splits: dict[int, Split], seconds: float, steps: int) -> Iterator[Loss]:
    compared = [splits[each.rank] for each in ranks if each.waiting_seconds is not None]
    overlapped = fmean((each.communication_seconds or 0) * (each.overlap_ratio or 0) for each in ranks)
    exposed = fmean(each.communication_seconds or 0 for each in ranks) - overlapped
    transfer = min(fmean(each.exposed_transfer_seconds for each in compared), exposed) if compared else exposed
    if compared:
        summary = f"Even the last rank to arrive spends {_cost(transfer, seconds)} in transfers that nothing overlaps."
    else:
        summary = f"NCCL runs for {_cost(transfer, seconds)} with nothing to overlap it. Some of that may be waiting."
    free_compute = fmean(each.compute_seconds or 0 for each in ranks) - overlapped  # What a transfer can hide behind.
    yield Loss("communication", min(transfer, free_compute), summary, _OVERLAP)
    if not compared:
        return
    waiting = min(fmean(_recurring(each.exposed_waits) for each in compared), exposed - transfer)
    summary = f"Ranks wait {_cost(waiting, seconds)} in collectives for whichever arrives last."
    caused = {rank: split.caused_seconds for rank, split in splits.items()}
    latest = max(caused, key=lambda rank: caused[rank])
    if steps >= LATE_STEPS and caused[latest] > LATE_SHARE * sum(caused.values()):
        yield Loss("uneven_work", waiting, f"{summary} That is nearly always rank {latest}.", _SEE_WHY, (latest,))
    else:
        yield Loss("uneven_work", waiting, summary, _EVEN_OUT)


def _idle(ranks: list[RankTimes], by_rank: dict[int, list[Timeline]], seconds: float) -> Iterator[Loss]:
    """The GPU's idle time for batches and after syncs, each on the rank that has least of it.

    What one rank loses beyond that shows as its peers' waiting, and is counted there.
    """
    own = [by_rank[each.rank] for each in ranks]
    lost = min(_recurring([gap for t in timelines for gap in t.idle_for_batches.tolist()]) for timelines in own)
    summary = f"The GPU is idle for {_cost(lost, seconds)} while the host waits for batches."
    yield Loss("input", lost, summary, "DataLoader(..., num_workers=..., persistent_workers=True)  # More than now.")
    lost = min(_recurring([gap for t in timelines for gap in t.idle_after_syncs.tolist()]) for timelines in own)
    summary = f"The GPU is idle for {_cost(lost, seconds)} after the host has waited for it to finish."
    yield Loss("host_sync", lost, summary, _READ_RARELY)


def _recurring(instances: Sequence[float]) -> float:
    """The sum of a loss, without its longest instance if that is one incident that makes up most of it."""
    total, rest = sum(instances), sum(instances) - max(instances, default=0.0)
    return total if rest >= RECURRING_SHARE * total else rest


def _cost(lost_seconds: float, seconds: float) -> str:
    return f"{duration(lost_seconds)} ({lost_seconds / seconds:.0%} of the time)"


def _missing(ranks: list[RankTimes], world_size: int, steps: int) -> Iterator[str]:
    unsplit = [each.rank for each in ranks if each.communication_seconds and each.waiting_seconds is None]
    if unsplit and len(ranks) == 1:
        yield "One rank's trace can't tell waiting from transfer. Put every rank's trace in one folder."
    elif unsplit:
        yield f"The collectives of {name_ranks(unsplit)} match no peer's. Record the same steps on every rank."
    elif len(ranks) < world_size:
        yield (
            f"Only {len(ranks):,} of {plural(world_size, 'rank')} have a trace, so waiting for the others counts as "
            "transfer. Record every rank to tell them apart."
        )
    if steps < LATE_STEPS:
        yield f"It takes {LATE_STEPS} steps or more to tell a slow rank from chance."
    yield "The profiler slows the host, so the gains without it may be smaller."
