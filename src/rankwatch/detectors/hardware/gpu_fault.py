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
# NVLink 5's Xids, 144 to 150, can be fatal or harmless, and the number doesn't say which. The recovery action does.
HARDWARE_XIDS = {
    46: "it stopped processing",
    48: "a double-bit ECC error",
    62: "a halt of its microcontroller",
    64: "a memory row that could not be remapped",
    74: "an NVLink error",
    79: "fallen off the bus",
    95: "an uncontained memory error",
    109: "a timeout in a context switch",
    110: "a security fault",
    119: "a timeout of its firmware",
    120: "an error in its firmware",
    136: "a link that could not be trained",
    140: "an unrecovered ECC error",
    143: "an error in its initialization",
    155: "a software-defined NVLink error",
    156: "a retired resource",
    158: "a fatal timeout",
}
# The driver's recovery actions that can't wait. The others ask for the GPU or its links to be drained first.
_RECOVERIES = {
    "reset": "needs a reset",
    "bus_reset": "needs its PCIe bus reset",
    "reboot": "needs its node rebooted",
    "system_reboot": "needs its system rebooted",
}
_ADVICE = "Exclude that node, and resume from a checkpoint before this step. Its kernel log has the driver's account."


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    """A hardware fault doesn't go away, so its finding stays open. It is updated only when more faults appear."""
    by_node = {finding.nodes[0]: finding for finding in open_findings if finding.kind is Kind.GPU_FAULT}
    faulty: dict[str, list[UsedCard]] = {}
    for card in used_cards(job, _is_faulty):
        faulty.setdefault(card.node, []).append(card)
    for node, cards in faulty.items():
        before = by_node.get(node)
        finding = _finding(job, cards, before)
        if before is None or _has_more_faults(finding, before):
            by_node[node] = finding
    return list(by_node.values())


def _has_more_faults(finding: Finding, before: Finding) -> bool:
    return finding.evidence["faults"] > before.evidence["faults"] and set(before.ranks) <= set(finding.ranks)


def _is_faulty(card: GpuReading) -> bool:
    """Tests the fields first, which is quicker for the many GPUs that have nothing to report."""
    is_suspect = card.lost or card.xids or card.new_uncorrected_errors or card.recovery_action in _RECOVERIES
    return bool(is_suspect and faults_of(card))


def faults_of(card: GpuReading) -> list[tuple[str, str]]:
    """The cause and description of each of a GPU's faults, the most serious first."""
    faults = [("lost", "is lost to the driver")] * card.lost
    faults += [("xid", f"reported Xid {xid} ({HARDWARE_XIDS[xid]})") for xid, _ in card.xids if xid in HARDWARE_XIDS]
    if card.new_uncorrected_errors:
        faults.append(("ecc", f"had {plural(card.new_uncorrected_errors, 'uncorrected ECC error')}"))
    if card.recovery_action in _RECOVERIES:
        faults.append(("recovery", f"{_RECOVERIES[card.recovery_action]}, says its driver"))
    return faults


def _finding(job: Job, cards: list[UsedCard], before: Finding | None) -> Finding:
    ranks, faults = ranks_on(cards), [faults_of(card.reading) for card in cards]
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
                    "recovery_action": card.reading.recovery_action,
                }
                for card in cards
            ],
        },
    )


DETECTOR = Detector(kinds={Kind.GPU_FAULT}, detect=detect)
