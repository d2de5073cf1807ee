"""`gpu_throttled`: a GPU that the job uses has its clock lowered by heat or by a hardware slowdown."""

from collections.abc import Sequence

from rankwatch.base.text import plural
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.hardware.cards import COOLING_ADVICE, UsedCard, ranks_on, throttling, used_cards
from rankwatch.detectors.words import LISTED_NODES, locate
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.hardware import SLOWED_BY
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job

# Wait long enough for `straggler` to report first. That finding is more useful, since it includes the cost.
MIN_SECONDS, MIN_STEPS = 12.0, 12
MAX_SECONDS = 120.0  # Report after this long, even if the steps are too slow to reach `MIN_STEPS`.
CLEAR_SECONDS = 10.0  # A card that cools during an evaluation hasn't recovered.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    before = first_of(Kind.GPU_THROTTLED, open_findings)
    named = set(before.ranks if before else ())
    slowed = used_cards(job, lambda card: card.slowed_seconds)
    cards = [card for card in slowed if card.rank_records[0].rank in named or _has_lasted(card)]
    if not cards:
        return []
    cards.sort(key=lambda card: card.reading.sm_clock_hertz or 0.0)
    ranks, worst = ranks_on(cards), cards[0]
    others = f"; likewise {plural(len(cards) - 1, 'more GPU')}" if len(cards) > 1 else ""
    return [
        Finding(
            kind=Kind.GPU_THROTTLED,
            severity=Severity.WARNING,
            ranks=ranks,
            step=before.step if before else _first_step(worst),
            summary=f"{worst} is {throttling(worst.reading)}{others}",
            advice=COOLING_ADVICE,
            details=(("culprit", locate(job, ranks)), *(("gpu", _describe(card)) for card in cards[:LISTED_NODES])),
            evidence={
                "gpus": [
                    {
                        "node": card.node,
                        "gpu": card.reading.index,
                        "uuid": card.reading.uuid,
                        "slowed_by": card.reading.slowed_by,
                        "sm_clock_hertz": card.reading.sm_clock_hertz,
                        "temperature_celsius": card.reading.temperature_celsius,
                    }
                    for card in cards
                ],
            },
        )
    ]


def _is_explained(finding: Finding, verdicts: Sequence[Finding]) -> bool:
    """Whether a speed warning already blames throttling of these GPUs. That one also gives the cost, so it wins."""
    warnings = [each for each in verdicts if each.cause == "gpu_throttled" and each.severity is not Severity.INFO]
    blamed = {rank for each in warnings for rank in each.ranks}
    return any(not each.ranks for each in warnings) or blamed.issuperset(finding.ranks)


def _step_seconds(card: UsedCard) -> float | None:
    recent = card.rank_records[0].recent()
    return float(recent[Column.SECONDS] / recent[Column.STEP]) if recent[Column.STEP] else None


def _has_lasted(card: UsedCard) -> bool:
    """Whether a GPU has been throttled for long enough, and still is.

    Without the second condition, this finding would open just as a straggler recovers.
    """
    reading, step_seconds = card.reading, _step_seconds(card) or 0.0
    in_training = min(reading.slowed_seconds, card.rank_records[0].report.steps * step_seconds)
    lasted = in_training >= max(MIN_SECONDS, MIN_STEPS * step_seconds) or reading.slowed_seconds >= MAX_SECONDS
    return lasted and not SLOWED_BY.keys().isdisjoint(reading.clock_events or ())


def _first_step(card: UsedCard) -> int | None:
    """Estimate the step at which the throttling began."""
    seconds = _step_seconds(card)
    return max(card.rank_records[0].report.steps - round(card.reading.slowed_seconds / seconds), 1) if seconds else None


def _describe(card: UsedCard) -> str:
    reading, parts = card.reading, []
    if reading.sm_clock_hertz and reading.max_sm_clock_hertz:
        parts.append(f"{reading.sm_clock_hertz / reading.max_sm_clock_hertz:.0%} of its full clock")
    if reading.temperature_celsius is not None:
        parts.append(f"{reading.temperature_celsius:.0f} °C")
    if reading.power_watts is not None:
        parts.append(f"{reading.power_watts:.0f} W")
    return f"{card}: {', '.join([*parts, reading.uuid])}"


DETECTOR = Detector(
    kinds={Kind.GPU_THROTTLED}, detect=detect, clear_after_seconds=CLEAR_SECONDS, is_explained=_is_explained
)
