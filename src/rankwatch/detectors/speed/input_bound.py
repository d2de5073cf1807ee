"""`input_bound`: every rank spends over a quarter of each step waiting for data."""

from collections.abc import Sequence

from rankwatch.base.text import duration
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.speed.loaders import PINNED_ADVICE, shared_cores
from rankwatch.detectors.speed.source_line import keep_line, line_search_evidence
from rankwatch.detectors.words import cost
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.phases import Phase
from rankwatch.state.job import Job
from rankwatch.state.step_times import blocks

SHARE, STILL_OPEN_SHARE = 0.25, 0.20  # Of the step, to open a finding and to keep it open. The gap avoids flapping.
MIN_ROWS, MIN_SECONDS = 16, 10.0  # Longer than `slowdown` needs, so that it reports first if loading used to be fast.
GROWING_RATIO = 1.5  # A wait that grows by this much within the window is a `slowdown` that creeps.
_ADVICE = (
    "Make the batches ahead of time, in more DataLoader workers or a prefetch thread, and move the data to faster "
    "storage or preprocess it once."
)


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    step_times = job.step_times
    before = first_of(Kind.INPUT_BOUND, open_findings)
    rows = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    has_slowdown = any(each.kind is Kind.SLOWDOWN and each.phase is Phase.DATA for each in open_findings)
    if len(step_times) < rows or has_slowdown:
        return UNDECIDED
    data, seconds = step_times.phase(Phase.DATA)[:, -rows:], step_times.seconds[-rows:]
    suspect = 0
    has_straggler = any(each.kind is Kind.STRAGGLER and each.phase is Phase.DATA for each in open_findings)
    if equal_loaders := job.attempt.loader_loads.were_equal and not has_straggler:
        # The ranks whose loaders are ahead wait just as long, for the rank whose loader is behind.
        suspect, data = int(data.sum(axis=1).argmax()), data.max(axis=0, keepdims=True)
    if data[0].sum() < STILL_OPEN_SHARE * seconds.sum():
        return []
    pairs = zip(blocks(data), blocks(seconds), strict=True)
    shares = [fetching.sum(axis=1).min() / max(stepping.sum(), 1e-9) for fetching, stepping in pairs]
    if min(shares) <= SHARE:
        return UNDECIDED if max(shares) > STILL_OPEN_SHARE else []
    waits = [float(block.mean()) for block in blocks(data)]
    if before is None and waits == sorted(waits) and waits[-1] > GROWING_RATIO * waits[0]:
        return UNDECIDED
    lost = float(data.mean(axis=1).min())
    ratio = step_times.ratio(lost, rows)
    pinned = shared_cores(job, int(step_times.ranks[suspect]))
    verdict = Finding(
        kind=Kind.INPUT_BOUND,
        severity=Severity.WARNING,
        phase=Phase.DATA,
        cause="cpu_starved" if pinned else None,
        step=before.step if before else int(step_times.step[-rows]),
        slowdown_ratio=ratio,
        summary=f"every rank waits {duration(lost)} for data, which is {1 - 1 / ratio:.0%} of every step",
        advice=PINNED_ADVICE if pinned else _ADVICE,
        details=(cost(float(seconds.mean()), ratio), *([("cause", pinned)] if pinned else ())),
        evidence=line_search_evidence(int(step_times.ranks[suspect]), None, lost, against_past=False)
        | ({"equal_loaders": True} if equal_loaders else {}),
    )
    return [keep_line(before, verdict)]


DETECTOR = Detector(kinds={Kind.INPUT_BOUND}, detect=detect)
