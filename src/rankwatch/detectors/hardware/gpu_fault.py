"""`gpu_fault`: a GPU that the job uses had a hardware error, or is gone. There is one finding for each node."""

from collections.abc import Sequence

from rankwatch.base.text import plural
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.hardware.cards import UsedCard, ranks_on, used_cards
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.report import GpuReading
from rankwatch.state.job import Job

# From NVIDIA's Xid catalogue. Other Xids, such as 13, 31, 43 and 45, are mostly caused by the application.
HARDWARE_XIDS = {
    48: "a double-bit ECC error",
    64: "a memory row that could not be remapped",
    74: "an NVLink error",
    79: "fallen off the bus",
    95: "an uncontained memory error",
    119: "a timeout of its firmware",
    120: "an error in its firmware",
}
_ADVICE = "Exclude that node, and resume from a checkpoint before this step. Its kernel log has the driver's account."


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    """A hardware fault doesn't go away, so its finding stays open. It is updated only when more faults appear."""
    by_node = {finding.nodes[0]: finding for finding in open_findings if finding.kind is Kind.GPU_FAULT}
    faulty: dict[str, list[UsedCard]] = {}
    for card in used_cards(job, lambda card: (card.lost or card.xids or card.new_uncorrected_errors) and _faults(card)):
        faulty.setdefault(card.node, []).append(card)
    for node, cards in faulty.items():
        before = by_node.get(node)
        finding = _finding(job, cards, before)
        if before is None or _has_more_faults(finding, before):
            by_node[node] = finding
    return list(by_node.values())


def _has_more_faults(finding: Finding, before: Finding) -> bool:
    return finding.evidence["faults"] > before.evidence["faults"] and set(before.ranks) <= set(finding.ranks)


def _faults(card: GpuReading) -> list[tuple[str, str]]:
    """The cause and description of each of a GPU's faults, the most serious first."""
    faults = [("lost", "is lost to the driver")] * card.lost
    faults += [("xid", f"reported Xid {xid} ({HARDWARE_XIDS[xid]})") for xid, _ in card.xids if xid in HARDWARE_XIDS]
    if card.new_uncorrected_errors:
        faults.append(("ecc", f"had {plural(card.new_uncorrected_errors, 'uncorrected ECC error')}"))
    return faults


def _finding(job: Job, cards: list[UsedCard], before: Finding | None) -> Finding:
    ranks, faults = ranks_on(cards), [_faults(card.reading) for card in cards]
    descriptions = [f"{card} {' and '.join(text for _, text in own)}" for card, own in zip(cards, faults, strict=True)]
    return Finding(
        kind=Kind.GPU_FAULT,
        severity=Severity.CRITICAL,
        ranks=ranks,
        nodes=(cards[0].node,),
        cause=faults[0][0][0],
        step=before.step if before else cards[0].rank_records[0].report.steps,
        summary=descriptions[0],
        advice=_ADVICE,
        details=(
            ("culprit", locate(job, ranks)),
            ("uuid", cards[0].reading.uuid),
            *(("also", text) for text in descriptions[1:]),
        ),
        evidence={
            "faults": sum(map(len, faults)),
            "gpus": [
                {
                    "gpu": card.reading.index,
                    "uuid": card.reading.uuid,
                    "lost": card.reading.lost,
                    "xids": [xid for xid, _ in card.reading.xids],
                    "uncorrected_errors": card.reading.new_uncorrected_errors,
                }
                for card in cards
            ],
        },
    )


DETECTOR = Detector(kinds={Kind.GPU_FAULT}, detect=detect)
