"""Ties ranks to their GPUs, for the detectors that judge those."""

from collections.abc import Callable
from dataclasses import dataclass

from rankwatch.schema.report import GpuReading
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord

SILENT_SECONDS = 30  # The driver's lock can be held for some seconds while a job makes its contexts.
COOLING_ADVICE = "Check that GPU's cooling and power supply, and exclude its node if it doesn't recover."


@dataclass(frozen=True)
class UsedCard:
    node: str
    reading: GpuReading
    rank_records: list[RankRecord]

    def __str__(self) -> str:
        return f"GPU {self.reading.index} of {self.node}"


def used_cards(job: Job, wanted: Callable[[GpuReading], object]) -> list[UsedCard]:
    """Those of the job's own GPUs that are wanted. Ranks are looked through only if any is."""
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
