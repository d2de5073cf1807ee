"""Collects the ranks' consistency checks by step, and keeps the results that the consistency detectors need.

A round is the checks that all ranks made at one step: their counts, and fingerprints of batches and weights.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from rankwatch.schema.checks import LISTING_RANKS, Count, Reduction, Topic, Weight
from rankwatch.schema.finding import Finding, Kind
from rankwatch.schema.report import Check
from rankwatch.state.sample_copies import SampleCopies

MAX_PENDING = 32  # The most rounds to keep while some rank has yet to report them.
MAX_IN_ROUND = 256  # The most checks from one rank in a round. A probe writes fewer.
KEPT_ROUNDS = 8  # More than any detector looks back.
MAX_PARAMETERS = 4096  # Parameters to track, which bounds memory in a large model.
MAX_LOADERS = 8  # For each rank.
LISTED_SIDES = 3  # Keeps a finding's line short.
# As a share of a parameter's norm. Kernels that sum in a different order leave float32 replicas closer than this.
TOLERANCE = 1e-5

ByRank = dict[int, Check]


@dataclass(frozen=True)
class Round:
    step: int
    at: float
    cohorts: list[ByRank]  # Each cohort has the counts of the ranks with one data-parallel group and one role.
    batches: ByRank


@dataclass(frozen=True)
class Divergence:
    """A parameter that differed between its replicas each time that it was compared."""

    name: str
    position: int
    inferred: bool  # Neither DDP nor a DTensor says that the parameter is replicated.
    first_step: int
    last_step: int
    ranks: tuple[int, ...]  # All ranks that hold the parameter.
    odd_ranks: tuple[int, ...]  # Those that differ from a majority, if there is one.
    gap_ratio: float
    reduction: Reduction = Reduction.REDUCED
    sides: tuple[tuple[int, ...], ...] = ()  # The first few sets of ranks with equal values, if the group is too small.


@dataclass(frozen=True)
class Epoch:
    check: Check
    repeats_since: int | None  # The step at which this order was first repeated, or None if it is no repeat.


@dataclass
class _Replicas:
    """One parameter's fingerprints, grouped by value. In a healthy job all are equal, so this stays small."""

    name: str
    copies: dict[tuple[float, ...], list[int]] = field(default_factory=dict)  # The ranks, by their check's values.


@dataclass
class _Pending:
    taken: Counter[int] = field(default_factory=Counter)  # How many checks, by rank.
    ended: set[int] = field(default_factory=set)  # The ranks that have sent the round's last check.
    cohorts: dict[tuple[int, str], ByRank] = field(default_factory=dict)
    batches: ByRank = field(default_factory=dict)
    weights: dict[tuple[int, int], _Replicas] = field(default_factory=dict)

    def add(self, rank: int, role: str, check: Check) -> None:
        if rank in self.ended or (taken := self.taken[rank]) >= MAX_IN_ROUND:
            return
        self.taken[rank] = taken + 1
        if check.topic is Topic.WEIGHT:
            # A check with no group is compared on all ranks that do the same work.
            if (replicas := self.weights.get(key := (check.group or hash(role), check.key))) is None:
                replicas = self.weights[key] = _Replicas(check.name)
            replicas.copies.setdefault(check.values, []).append(rank)
        elif check.topic is Topic.BATCH:
            self.batches[rank] = check
        elif all(map(math.isfinite, check.values)):
            self.cohorts.setdefault((check.group, role), {})[rank] = check
            self.ended.add(rank)


class CheckResults:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._pending: dict[int, _Pending] = {}
        self._step = 0
        self.rounds: deque[Round] = deque(maxlen=KEPT_ROUNDS)
        self.diverged: dict[tuple[int, int], Divergence] = {}
        self.compared: set[str] = set()  # The names of the parameters that have been compared.
        self.healed_at = 0  # The last step at which a parameter that had differed was equal again.
        self.averaged = False  # The script averages its weights, so replicas may differ in between.
        # By rank: the step since which another rank has had the same batch in every round.
        self.shared_since: dict[int, int] = {}
        self.epochs: dict[int, dict[int, Epoch]] = {}  # The latest, by rank and loader.
        self.samples = SampleCopies()
        # The kinds found in this attempt. Some faults leave the weights diverged after they end.
        self.kinds_found: set[Kind] = set()

    def note(self, found: Iterable[Finding]) -> None:
        self.kinds_found.update(finding.kind for finding in found)

    def add(self, rank: int, role: str, checks: Sequence[Check], now: float) -> None:
        for check in checks:
            if check.topic is Topic.EPOCH:
                self._add_epoch(rank, check)
            elif check.topic is Topic.SAMPLES:
                self.samples.add(rank, check)
            elif check.topic is Topic.AVERAGED:
                self.averaged = True
                self.diverged.clear()
            elif check.step > self._step:
                if (pending := self._pending.get(check.step)) is None:
                    pending = self._pending[check.step] = _Pending()
                pending.add(rank, role, check)
                if len(pending.ended) == self._world_size:
                    self._complete(check.step, pending, now)
                elif len(self._pending) > MAX_PENDING:
                    del self._pending[min(self._pending)]

    def _add_epoch(self, rank: int, check: Check) -> None:
        own = self.epochs.setdefault(rank, {})
        last = own.get(check.key)
        if last is not None and last.check.step >= check.step:
            return
        repeats = last is not None and any(a and a == b for a, b in zip(check.values, last.check.values, strict=True))
        own.pop(check.key, None)
        own[check.key] = Epoch(check, (last.repeats_since or check.step) if last and repeats else None)
        if len(own) > MAX_LOADERS:
            del own[next(iter(own))]

    def _complete(self, step: int, pending: _Pending, now: float) -> None:
        self._step = step
        self._pending = {later: rest for later, rest in self._pending.items() if later > step}
        cohorts = sorted((_in_order(cohort) for cohort in pending.cohorts.values()), key=min)
        batches = _in_order(pending.batches)
        # Drop cohorts whose ranks number their steps differently, since their checks can't be compared.
        alike = [cohort for cohort in cohorts if len({check.key for check in cohort.values()}) == 1]
        self.rounds.append(Round(step, now, alike, batches))
        listing = range(LISTING_RANKS)
        self.samples.complete(
            step, {r: role for (_, role), own in pending.cohorts.items() for r in listing if r in own}
        )
        if batches:
            holders = Counter(check.key for check in batches.values())
            shared = (rank for rank, check in batches.items() if holders[check.key] > 1)
            self.shared_since = {rank: self.shared_since.get(rank, step) for rank in shared}
        in_phase = {rank for cohort in alike if is_in_phase(cohort) for rank in cohort}
        for key, replicas in pending.weights.items():
            ranks = set().union(*replicas.copies.values())
            spans_groups = next(iter(replicas.copies))[Weight.REDUCTION] == Reduction.SMALL_GROUP
            # Ranks that share a batch hold parts of one model, which may have begun equal.
            if spans_groups and len({batches[rank].key for rank in ranks if rank in batches}) < len(ranks):
                continue
            if len(ranks) > 1 and ranks <= in_phase and not self.averaged:
                self._compare(key, step, replicas, ranks)

    def _compare(self, key: tuple[int, int], step: int, replicas: _Replicas, ranks: set[int]) -> None:
        """Compare one parameter's replicas, and record or clear its divergence."""
        copies = dict(sorted(replicas.copies.items(), key=lambda copy: min(copy[1])))
        first = next(iter(copies))
        began_equal = len({values[Weight.ORIGIN] for values in copies}) == 1
        if not began_equal or not all(math.isfinite(sum(values)) for values in copies):
            return
        if len(self.compared) < MAX_PARAMETERS:
            self.compared.add(replicas.name)
        # The reference is the most common fingerprint. If all differ, as by rounding, it is the median one.
        usual = max(copies, key=lambda values: len({*copies[values]})) if len(copies) > 1 else first
        usual = usual if len(copies) < len(ranks) else sorted(copies)[len(copies) // 2]
        scale = max(values[Weight.NORM] for values in copies) or 1.0
        gaps = {own: max(abs(own[at] - usual[at]) for at in (Weight.SUM, Weight.NORM)) / scale for own in copies}
        odd = tuple(sorted({rank for own, gap in gaps.items() if gap > TOLERANCE for rank in copies[own]}))
        if not odd:
            self.healed_at = step if self.diverged.pop(key, None) else self.healed_at
        elif (known := self.diverged.get(key)) or len(self.diverged) < MAX_PARAMETERS:
            reduction = Reduction(int(first[Weight.REDUCTION]) or bool(first[Weight.ORIGIN]) * Reduction.OUTSIDE)
            divergence = Divergence(
                name=replicas.name,
                position=int(first[Weight.POSITION]),
                inferred=reduction not in (Reduction.REDUCED, Reduction.FROZEN_AT_WRAPPING),
                first_step=step,
                last_step=step,
                ranks=tuple(sorted(ranks)),
                odd_ranks=odd if 2 * len(odd) < len(ranks) and reduction is not Reduction.SMALL_GROUP else (),
                gap_ratio=max(gaps.values()),
                reduction=reduction,
                sides=tuple(
                    tuple(sorted(set(own)))
                    for own in islice(copies.values(), LISTED_SIDES if reduction is Reduction.SMALL_GROUP else 0)
                ),
            )
            self.diverged[key] = replace(divergence, first_step=known.first_step) if known else divergence


def _in_order(checks: ByRank) -> ByRank:
    return {rank: checks[rank] for rank in sorted(checks)}


def is_in_phase(cohort: ByRank) -> bool:
    """Whether the ranks have reduced gradients equally often, so that a step number means the same point for all."""
    return len({check.values[Count.SYNCED_PASSES] for check in cohort.values()}) == 1
