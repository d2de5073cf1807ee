"""`setup_mismatch`: ranks differ in their version of torch, their driver or their model of GPU."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.job import Job

RanksByValue = dict[str, list[int]]  # Values are in the order of their lowest rank.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.SETUP_MISMATCH, open_findings)
    if len(job.rank_records) < job.world_size:  # The minority is known only once every rank has reported.
        return UNDECIDED
    mismatches = {component: groups for component, groups in _group_ranks(job).items() if len(groups) > 1}
    if not mismatches:
        return [] if all(record.info.device for record in job.rank_records) else UNDECIDED
    culprits: set[int] = set()
    descriptions = []
    for component, groups in mismatches.items():
        usual, *odd = sorted(groups, key=lambda value: -len(groups[value]))
        culprits.update(rank for value in odd for rank in groups[value])
        more = f", among {len(groups)} kinds in all" * (len(odd) > 1)
        descriptions.append(f"{_have(groups[odd[0]])} {component} {odd[0]}, and {_have(groups[usual])} {usual}{more}")
    ranks = tuple(sorted(culprits))
    return [
        Finding(
            kind=Kind.SETUP_MISMATCH,
            severity=Severity.WARNING,
            ranks=ranks,
            step=before.step if before else 1,
            summary=descriptions[0],
            advice="Give every node the same image and hardware, or exclude the odd ones. "
            "If the mix is meant, add setup_mismatch to RANKWATCH_IGNORE.",
            details=(("culprit", locate(job, ranks)), *(("also", text) for text in descriptions[1:])),
            evidence={component.lower(): groups for component, groups in mismatches.items()},
        )
    ]


def _have(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} {verb(tuple(ranks), 'has', 'have')}"


def _group_ranks(job: Job) -> dict[str, RanksByValue]:
    """Group the ranks by torch version, by driver version and by GPU model."""
    groups: dict[str, RanksByValue] = {"torch": {}, "driver": {}, "GPU": {}}
    for record in job.rank_records:
        if record.info.setup and record.info.setup.torch:
            groups["torch"].setdefault(record.info.setup.torch, []).append(record.rank)
    alike = len({(card.driver, card.name) for node in job.nodes.values() for card in node.report.gpus}) <= 1
    if alike or not all(record.info.device for record in job.rank_records):
        return groups
    for record in job.rank_records:
        if card := job.card_of(record):
            for component, value in (("driver", card.driver), ("GPU", card.name)):
                if value:
                    groups[component].setdefault(value, []).append(record.rank)
    return groups


DETECTOR = Detector(kinds={Kind.SETUP_MISMATCH}, detect=detect)
