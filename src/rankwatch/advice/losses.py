"""Divides the time that two kinds could both claim, so that one loss gets one piece of advice.

Throughout this package, a loss is time that the job loses, and not the model's loss.
"""

import math
import re

from rankwatch.advice.evidence import Evidence
from rankwatch.schema.script_facts import Activity, SampledLine
from rankwatch.state.critical_path import Part

# What advice aims to leave of a loss that can only be made rarer, as a share of the other time. It is under the 5% at
# which advice is given, so that following the advice ends it.
TOLERATED_SHARE = 0.04
MAX_RARER_PAUSES = 20  # Past this, a user would see too little of the model's progress, or lose too much in a crash.
FSDP_REDUCTION_SHARE = 1 / 3  # FSDP moves the same bytes three times in a pass: two gathers and one reduction.
OWN_CODE = (Activity.ASIDE, Activity.SCRIPT, Activity.SHUFFLING)
_READ_BACK = re.compile(r"\.(item|tolist|cpu|numpy|nonzero|synchronize)\(|\b(float|int|bool|print)\(|\.to\(.cpu")


def rarer_by(seconds: float, other_seconds: float, most: int) -> int:
    """How many times rarer a loss must be for it to be tolerable beside the rest of the run."""
    return min(max(math.ceil(seconds / max(TOLERATED_SHARE * other_seconds, 1e-9)), 1), most)


def compute_seconds(evidence: Evidence) -> float:
    return evidence.path.part(Part.PASSES).mean_seconds + evidence.path.part(Part.REST).mean_seconds


def shuffling_share(evidence: Evidence, part: Part) -> float:
    """The share of a part that the script spends shuffling between epochs. It is `epoch_start`'s.

    A part that is in most steps has none, since shuffling within a batch is an augmentation.
    """
    in_script = part is Part.SCRIPT or evidence.script.loader is None
    shuffling = evidence.sampled_seconds(Activity.SHUFFLING)
    if not (in_script and shuffling) or 2 * evidence.path.part(part).occurrences > evidence.path.rows:
        return 0.0
    rivals = OWN_CODE if part is Part.SCRIPT else (Activity.SHUFFLING, Activity.MAKING)
    return min(shuffling / evidence.sampled_seconds(*rivals), 1.0)


def script_seconds(evidence: Evidence) -> float:
    """The time between phases that training doesn't need. On a GPU, it counts only while the GPU has nothing to do."""
    seconds, totals = evidence.seconds(Part.SCRIPT), evidence.path.part(Part.SCRIPT)
    if evidence.on_gpus and totals.mean_seconds:
        seconds *= min(evidence.path.host_bound_script_seconds / totals.mean_seconds, 1.0)
    return max(seconds * (1 - shuffling_share(evidence, Part.SCRIPT)) - evidence.sampled_seconds(Activity.UPKEEP), 0.0)


def read_backs(evidence: Evidence) -> list[SampledLine]:
    """The sampled lines on which the host waits for the GPU, costliest first."""
    lines = evidence.lines(Activity.TRAINING, Activity.ASIDE, Activity.SCRIPT) if evidence.on_gpus else []
    return [line for line in lines if _READ_BACK.search(evidence.source(line.where))]


def blocked_seconds(evidence: Evidence) -> float:
    """How long the host waits in read-backs. Without them, it could get this far ahead of the GPU."""
    return evidence.path.seconds * sum(line.time_ratio for line in read_backs(evidence))


def hidden_script_seconds(evidence: Evidence) -> float:
    """The script's time that the GPU wouldn't notice if the host ran ahead. It is `host_sync`'s, and not `python`'s."""
    return min(script_seconds(evidence), blocked_seconds(evidence)) if evidence.recurs(Part.SCRIPT) else 0.0


def redundant_share(evidence: Evidence) -> float:
    """The share of the transfer time that reduces gradients for no step. It is `redundant_sync`'s."""
    script = evidence.script
    steps = script.accumulation
    if steps is None or steps.passes < 2:
        return 0.0
    # The last rank to arrive has the least early waiting, since the others' includes their wait for it.
    ratios = [each.accumulation.early_wait_ratio for each in evidence.scripts if each.accumulation]
    early = min((ratio for ratio in ratios if ratio is not None), default=None)
    if steps.synced_passes:
        share = steps.redundant_passes / steps.synced_passes * (1.0 if script.is_ddp else FSDP_REDUCTION_SHARE)
        return share if early is None else min(share, early)
    waits = evidence.lines(Activity.WAITING)  # With no wrapper, the script may reduce its gradients itself.
    return (early or 0.0) if waits and "grad" in evidence.source(waits[0].where) else 0.0
