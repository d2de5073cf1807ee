"""Matches ranks to their GPUs (cards), for the hardware detectors."""

from collections.abc import Callable
from dataclasses import dataclass

from rankwatch.schema.report import GpuReading
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord

SILENT_SECONDS = 30  # NVML can block for several seconds while a healthy job creates its CUDA contexts.
COOLING_ADVICE = "Check that GPU's cooling and power supply, and exclude its node if it doesn't recover."


@dataclass(frozen=True)
class UsedCard:
    """A GPU, and the job's ranks that run on it."""

    node: str
    reading: GpuReading
    rank_records: list[RankRecord]

    def __str__(self) -> str:
        return f"GPU {self.reading.index} of {self.node}"


def used_cards(job: Job, wanted: Callable[[GpuReading], object]) -> list[UsedCard]:
    """The job's GPUs whose reading passes `wanted`. If no GPU passes, the loop over ranks is skipped, for speed."""
    found = {
        (agent, card.index): card for agent, node in job.nodes.items() for card in node.report.gpus if wanted(card)
    }
    used: dict[tuple[str, int], UsedCard] = {}
    for record in job.rank_records if found else ():
        if record.report.gpu is not None and (card := found.get((record.agent, record.report.gpu))):
            used.setdefault((record.node, card.index), UsedCard(record.node, card, [])).rank_records.append(record)
    return list(used.values())


def ranks_on(cards: list[UsedCard]) -> tuple[int, ...]:
    return tuple(sorted(record.rank for card in cards for record in card.rank_records))


def unanswered(job: Job) -> list[tuple[str, str]]:
    """A problem and its advice for `not_measuring`, if NVML hangs on any of the job's GPUs."""
    cards = used_cards(job, lambda card: card.silent_seconds >= SILENT_SECONDS)
    if not cards:
        return []
    more = f" and {len(cards) - 1} more" if len(cards) > 1 else ""
    return [(f"NVML has stopped answering for {cards[0]}{more}", "Look in that node's kernel log for an Xid.")]


def throttling(card: GpuReading) -> str:
    clock = f" to {card.sm_clock_hertz / 1e6:.0f} MHz" if card.sm_clock_hertz else ""
    return f"throttled{clock} by {' and '.join(card.slowed_by)}"
