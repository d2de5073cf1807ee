"""Lines up the ranks' checks by step, and keeps what the detectors of disagreement need of them."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from rankwatch.schema.checks import Count, Topic, Weight
from rankwatch.schema.finding import Finding, Kind
from rankwatch.schema.report import Check

MAX_PENDING = 32  # Rounds that some rank has yet to report.
MAX_IN_ROUND = 256  # Of one rank's checks. A probe writes fewer.
KEPT_ROUNDS = 8
MAX_SPLITS = 4096
MAX_LOADERS = 8  # For each rank.
# Of a parameter's norm. Kernels that add in another order leave float32 replicas less far apart than this.
TOLERANCE = 1e-5

ByRank = dict[int, Check]


@dataclass(frozen=True)
class Round:
    step: int
    at: float
    cohorts: list[ByRank]  # The counts of ranks that are in one data-parallel group and do the same work.
    batches: ByRank


@dataclass(frozen=True)
class Split:
    """A parameter that differed between its replicas each time that it was compared."""

    name: str
    position: int
    inferred: bool
    first_step: int
    last_step: int
    ranks: tuple[int, ...]  # All that hold it.
    odd_ranks: tuple[int, ...]  # Those that differ from a majority, if there is one.
    gap_ratio: float


@dataclass(frozen=True)
class Epoch:
    check: Check
    repeats_since: int | None  # The step at which the first epoch in a row that repeated this order began.


@dataclass
class _Replicas:
    """One parameter's fingerprints. Those of a healthy job are all one copy, so it keeps little for each rank."""

    name: str
    copies: dict[tuple[float, ...], list[int]] = field(default_factory=dict)  # The ranks, by their check's values.


@dataclass
class _Pending:
    taken: Counter[int] = field(default_factory=Counter)  # How many checks, by rank.
    ended: set[int] = field(default_factory=set)  # The ranks whose round has.
    cohorts: dict[tuple[int, str], ByRank] = field(default_factory=dict)
    batches: ByRank = field(default_factory=dict)
    weights: dict[tuple[int, int], _Replicas] = field(default_factory=dict)

    def add(self, rank: int, role: str, check: Check) -> None:
        if rank in self.ended or (taken := self.taken[rank]) >= MAX_IN_ROUND:
            return
        self.taken[rank] = taken + 1
        if check.topic is Topic.WEIGHT:
            if (replicas := self.weights.get(key := (check.group, check.key))) is None:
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
        self.splits: dict[tuple[int, int], Split] = {}
        self.compared: set[str] = set()  # The parameters that have been, by name.
        self.healed_at = 0  # The last step at which a parameter that had differed was equal again.
        self.averaged = False
        self.shared_since: dict[int, int] = {}  # By rank: since which step some other rank has always had its batch.
        self.epochs: dict[int, dict[int, Epoch]] = {}  # The latest, by rank and loader.
        self.kinds_found: set[Kind] = set()  # In this attempt. Some leave weights apart after they are mended.

    def note(self, found: Iterable[Finding]) -> None:
        self.kinds_found.update(finding.kind for finding in found)

    def add(self, rank: int, role: str, checks: Sequence[Check], now: float) -> None:
        for check in checks:
            if check.topic is Topic.EPOCH:
                self._add_epoch(rank, check)
            elif check.topic is Topic.AVERAGED:
                self.averaged = True
                self.splits.clear()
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
        # Where ranks number their steps differently, nothing of one step's can be compared.
        alike = [cohort for cohort in cohorts if len({check.key for check in cohort.values()}) == 1]
        self.rounds.append(Round(step, now, alike, batches))
        if batches:
            holders = Counter(check.key for check in batches.values())
            shared = (rank for rank, check in batches.items() if holders[check.key] > 1)
            self.shared_since = {rank: self.shared_since.get(rank, step) for rank in shared}
        in_phase = {rank for cohort in alike if is_in_phase(cohort) for rank in cohort}
        for key, replicas in pending.weights.items():
            ranks = set().union(*replicas.copies.values())
            if len(ranks) > 1 and ranks <= in_phase and not self.averaged:
                self._compare(key, step, replicas, ranks)

    def _compare(self, key: tuple[int, int], step: int, replicas: _Replicas, ranks: set[int]) -> None:
        copies = dict(sorted(replicas.copies.items(), key=lambda copy: min(copy[1])))
        first = next(iter(copies))
        began_equal = len({values[Weight.ORIGIN] for values in copies}) == 1
        if not began_equal or not all(math.isfinite(sum(values)) for values in copies):
            return
        if len(self.compared) < MAX_SPLITS:
            self.compared.add(replicas.name)
        # Replicas that differ by rounding have no commonest copy, and then the middle one stands for them.
        usual = max(copies, key=lambda values: len({*copies[values]})) if len(copies) > 1 else first
        usual = usual if len(copies) < len(ranks) else sorted(copies)[len(copies) // 2]
        scale = max(values[Weight.NORM] for values in copies) or 1.0
        gaps = {own: max(abs(own[at] - usual[at]) for at in (Weight.SUM, Weight.NORM)) / scale for own in copies}
        odd = tuple(sorted({rank for own, gap in gaps.items() if gap > TOLERANCE for rank in copies[own]}))
        if not odd:
            self.healed_at = step if self.splits.pop(key, None) else self.healed_at
        elif (known := self.splits.get(key)) or len(self.splits) < MAX_SPLITS:
            split = Split(
                name=replicas.name,
                position=int(first[Weight.POSITION]),
                inferred=bool(first[Weight.ORIGIN]),
                first_step=step,
                last_step=step,
                ranks=tuple(sorted(ranks)),
                odd_ranks=odd if 2 * len(odd) < len(ranks) else (),
                gap_ratio=max(gaps.values()),
            )
            self.splits[key] = replace(split, first_step=known.first_step) if known else split


def _in_order(checks: ByRank) -> ByRank:
    return {rank: checks[rank] for rank in sorted(checks)}


def is_in_phase(cohort: ByRank) -> bool:
    """Whether the ranks have reduced gradients equally often, so that a step's number is the same moment for all."""
    return len({check.values[Count.SYNCED_PASSES] for check in cohort.values()}) == 1
