"""Explains why some ranks are slower than others, or than they were."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from rankwatch.base.text import duration
from rankwatch.detectors.hardware.cards import COOLING_ADVICE, throttling
from rankwatch.detectors.speed.host_time import host_bound_column
from rankwatch.detectors.speed.loaders import PINNED_ADVICE, shared_cores
from rankwatch.detectors.speed.shift import Shift
from rankwatch.detectors.speed.source_line import ON_DEVICE, line_search_evidence
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.quantiles import median
from rankwatch.state.step_times import StepTimes, lower_median
from rankwatch.state.window import Floats

NEARLY_ALL = 0.8  # If one phase has this share of the excess, the summary names only that phase.
MIN_EXPLAINED_SHARE = 0.5  # A cause must account for this much of the excess.

_BY_CAUSE = {
    "gc": "Call gc.freeze() after set-up, or turn the collector off and run it on all ranks in the same step.",
    "compiling": "Run with TORCH_LOGS=recompiles to see which guard fails, and mark that dimension dynamic.",
    "cpu_starved": "Give it more cores: look for other processes, too many workers or threads, and a CPU quota.",
    "gpu_throttled": COOLING_ADVICE,
    "more_work": "Even out the batches, by packing them or by bucketing samples by length across the ranks.",
}
_BY_PHASE = {
    Phase.DATA: "Look at the storage and the loader's workers, and at whether these samples are costlier to decode.",
    Phase.GENERATE: "Compare its rollouts' lengths with a peer's, and look at any generation server that it calls.",
    Phase.OTHER: "Look at what runs between steps, such as logging, and do it less often or on another thread.",
}
CREEP_ADVICE = (
    "Look for something that grows with every step and is gone through in each: a metric that is never reset, a list "
    "of past results, hooks that are added again and again, or a graph that is kept."
)
_ON_DEVICE = "Compare that GPU's clock and power with another's, and look for other processes on it."
_LOWER_BOUND = "note", "the cost may be higher: Python limits this job, and the peers' hosts may be held to this pace"
_OTHERWISE = "Look for a slow path that this code has started to take, and at the load on that node."

Excess = Callable[[Floats], float]  # How much more of a quantity the slow ranks have in a step than the reference.


@dataclass(frozen=True)
class Explanation:
    phase: Phase
    excess_seconds: float  # The extra time per step in that phase.
    total_seconds: float  # The extra time per step in all phases.
    cause: str | None
    advice: str
    details: tuple[tuple[str, str], ...]
    evidence: dict[str, Any] = field(default_factory=dict)

    def amount(self, than: str = "") -> str:
        if self.excess_seconds >= NEARLY_ALL * self.total_seconds:
            return f"{duration(self.excess_seconds)} more in {self.phase.value}{than}"
        return f"{duration(self.total_seconds)} more{than}, {duration(self.excess_seconds)} of it in {self.phase.value}"


def explain_rise(job: Job, shift: Shift, peer: int | None) -> Explanation:
    """Explain why the ranks whose own work rose are slower than they were."""
    why = explain(job, shift.ranks, peer, shift.excess, step_times=shift.step_times)
    if shift.creeps and "lead" in why.evidence:  # Recent samples hold most of the rise already.
        return replace(why, evidence=why.evidence | {"lead": why.evidence["lead"] | {"far_past": True}})
    return why


def explain(
    job: Job,
    slow: tuple[int, ...],
    peer: int | None,
    excess: Excess,
    shared: Mapping[Phase, float] | None = None,
    step_times: StepTimes | None = None,
) -> Explanation:
    """Find the phase in which the `slow` ranks lose most time, the cause if one is known, and the advice.

    `peer` is a healthy rank to compare with, if there is one. `shared` is host time in the excess that the peers spend
    too. `step_times` is what `excess` applies to, if that isn't the job's window.
    """
    step_times = step_times or job.step_times
    by_phase = {phase: excess(step_times.phase(phase)) - (shared or {}).get(phase, 0.0) for phase in OWN_PHASES}
    phase, total = max(by_phase, key=by_phase.__getitem__), sum(by_phase.values())
    on_device = job.ranks[slow[0]].info.gpu_uuid is not None and (
        excess(step_times.column(host_bound_column(phase))) < MIN_EXPLAINED_SHARE * by_phase[phase]
    )
    cause, reason = _cause(job, step_times, slow, peer, phase, excess, total, on_device=on_device) or (None, None)
    pinned = shared_cores(job, slow[0]) if phase is Phase.DATA and cause in (None, "cpu_starved") else None
    if pinned:
        cause, reason = "cpu_starved", pinned
    advice = _BY_CAUSE.get(cause or "") or (_ON_DEVICE if on_device else _BY_PHASE.get(phase, _OTHERWISE))
    evidence: dict[str, Any] = {"excess_seconds": {phase.value: seconds for phase, seconds in by_phase.items()}}
    # Look for a source line, unless the rank lacks CPU or its GPU is slow: then every line is slow.
    if not on_device and (pinned or cause not in ("cpu_starved", "gpu_throttled")):
        evidence |= line_search_evidence(slow[0], peer, by_phase[phase])
    # The peers' host time in the slow phase may include being blocked on a full launch queue, which is no shared work.
    notes = (_LOWER_BOUND,) if shared and shared.get(phase, 0.0) > by_phase[phase] else ()
    return Explanation(
        phase,
        by_phase[phase],
        total,
        cause,
        PINNED_ADVICE if pinned else advice,
        ((("cause", reason),) if reason else ()) + ((ON_DEVICE,) if on_device else ()) + notes,
        evidence | {"on_device": on_device},
    )


def _cause(
    job: Job,
    step_times: StepTimes,
    slow: tuple[int, ...],
    peer: int | None,
    phase: Phase,
    excess: Excess,
    total: float,
    *,
    on_device: bool,
) -> tuple[str, str] | None:
    """The first known cause that explains enough of the `total` excess, with its description."""
    needed = MIN_EXPLAINED_SHARE * total
    for cause, index, what in (
        ("compiling", Column.COMPILE_SECONDS, "compiling"),
        ("gc", Column.GC_SECONDS, "garbage collection"),
    ):
        if (seconds := excess(step_times.column(index))) >= needed:
            return cause, f"{what}, for {duration(seconds)} more in a step"
    if usual := float(lower_median(step_times.work.mean(axis=1))):
        more = excess(step_times.work) / usual
        # Attention's cost grows with the square of the length.
        if ((1 + more) ** 2 - 1) * float(median(step_times.own)) >= needed:
            return "more_work", f"its batches are {more:.0%} larger"
    if on_device or not job.ranks[slow[0]].info.gpu_uuid:
        throttled = [card for rank in slow if (card := job.card_of(job.ranks[rank])) and card.slowed_by]
        if len(throttled) > MIN_EXPLAINED_SHARE * len(slow):
            return "gpu_throttled", f"GPU {throttled[0].index} is {throttling(throttled[0])}"
    starved = _cpu_starved_ratio(job, slow[0], phase)
    if (
        not on_device
        and (starved - _cpu_starved_ratio(job, peer, phase)) * float(step_times.seconds[-8:].mean()) >= needed
    ):
        return "cpu_starved", f"it is ready to run and gets no CPU for {starved:.0%} of the time"
    return None


def _cpu_starved_ratio(job: Job, rank: int | None, phase: Phase) -> float:
    """The share of time that a rank is runnable but gets no CPU. In the data phase its loader workers count too."""
    if rank is None:
        return 0.0
    report = job.ranks[rank].report
    usages = (report.trainer, report.workers if phase is Phase.DATA else None)
    return max(usage.starved_ratio or 0.0 if usage else 0.0 for usage in usages)
