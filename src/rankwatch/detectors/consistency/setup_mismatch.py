"""`setup_mismatch`: ranks differ in their version of torch, their driver or their model of GPU."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.job import Job

Camps = dict[str, list[int]]  # The ranks that have each value, in the order of their lowest.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.SETUP_MISMATCH, open_findings)
    if len(job.rank_records) < job.world_size:  # Only the whole job shows who is in the minority.
        return UNDECIDED
    splits = {part: camps for part, camps in _camps(job).items() if len(camps) > 1}
    if not splits:
        return [] if all(record.info.device for record in job.rank_records) else UNDECIDED
    culprits: set[int] = set()
    told = []
    for part, camps in splits.items():
        usual, *odd = sorted(camps, key=lambda value: -len(camps[value]))
        culprits.update(rank for value in odd for rank in camps[value])
        more = f", among {len(camps)} kinds in all" * (len(odd) > 1)
        told.append(f"{_have(camps[odd[0]])} {part} {odd[0]}, and {_have(camps[usual])} {usual}{more}")
    ranks = tuple(sorted(culprits))
    return [
        Finding(
            kind=Kind.SETUP_MISMATCH,
            severity=Severity.WARNING,
            ranks=ranks,
            step=before.step if before else 1,
            summary=told[0],
            advice="Give every node the same image and hardware, or exclude the odd ones. "
            "If the mix is meant, add setup_mismatch to RANKWATCH_IGNORE.",
            details=(("culprit", locate(job, ranks)), *(("also", text) for text in told[1:])),
            evidence={part.lower(): camps for part, camps in splits.items()},
        )
    ]


def _have(ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} {verb(tuple(ranks), 'has', 'have')}"


def _camps(job: Job) -> dict[str, Camps]:
    camps: dict[str, Camps] = {"torch": {}, "driver": {}, "GPU": {}}
    for record in job.rank_records:
        if record.info.setup and record.info.setup.torch:
            camps["torch"].setdefault(record.info.setup.torch, []).append(record.rank)
    alike = len({(card.driver, card.name) for node in job.nodes.values() for card in node.report.gpus}) <= 1
    if alike or not all(record.info.device for record in job.rank_records):
        return camps
    for record in job.rank_records:
        if card := job.card_of(record):
            for part, value in (("driver", card.driver), ("GPU", card.name)):
                if value:
                    camps[part].setdefault(value, []).append(record.rank)
    return camps


DETECTOR = Detector(kinds={Kind.SETUP_MISMATCH}, detect=detect)
