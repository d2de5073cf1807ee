"""Lines up the ranks' checks by step, and keeps what the detectors of disagreement need of them."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from rankwatch.schema.checks import Check, Count, Topic, Weight
from rankwatch.schema.finding import Finding, Kind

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
class _Pending:
    checks: dict[int, list[Check]] = field(default_factory=dict)
    roles: dict[int, str] = field(default_factory=dict)  # Of the ranks whose round has ended.


class Ledger:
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

    def note(self, open_findings: Iterable[Finding]) -> None:
        self.kinds_found.update(finding.kind for finding in open_findings)

    def add(self, rank: int, role: str, checks: Sequence[Check], now: float) -> None:
        for check in checks:
            if check.topic is Topic.EPOCH:
                self._add_epoch(rank, check)
            elif check.topic is Topic.AVERAGED:
                self.averaged = True
                self.splits.clear()
            elif check.step > self._step:
                pending = self._pending.setdefault(check.step, _Pending())
                own = pending.checks.setdefault(rank, [])
                if rank not in pending.roles and len(own) < MAX_IN_ROUND:
                    own.append(check)
                    if check.topic is Topic.COUNTS and all(map(math.isfinite, check.values)):
                        pending.roles[rank] = role
                if len(pending.roles) == self._world_size:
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
        cohorts: dict[tuple[int, str], ByRank] = {}
        weights: dict[tuple[int, int], ByRank] = {}
        batches: ByRank = {}
        for rank, checks in sorted(pending.checks.items()):
            for check in checks:
                if check.topic is Topic.COUNTS:
                    cohorts.setdefault((check.group, pending.roles[rank]), {})[rank] = check
                elif check.topic is Topic.BATCH:
                    batches[rank] = check
                else:
                    weights.setdefault((check.group, check.key), {})[rank] = check
        # Where ranks number their steps differently, nothing of one step's can be compared.
        alike = [cohort for cohort in cohorts.values() if len({check.key for check in cohort.values()}) == 1]
        self.rounds.append(Round(step, now, alike, batches))
        if batches:
            holders = Counter(check.key for check in batches.values())
            shared = (rank for rank, check in batches.items() if holders[check.key] > 1)
            self.shared_since = {rank: self.shared_since.get(rank, step) for rank in shared}
        in_phase = {rank for cohort in alike if is_in_phase(cohort) for rank in cohort}
        for key, replicas in weights.items():
            if len(replicas) > 1 and replicas.keys() <= in_phase and not self.averaged:
                self._compare(key, step, replicas)

    def _compare(self, key: tuple[int, int], step: int, replicas: ByRank) -> None:
        first = next(iter(replicas.values()))
        figures = {rank: (check.values[Weight.SUM], check.values[Weight.NORM]) for rank, check in replicas.items()}
        began_equal = len({check.values[Weight.ORIGIN] for check in replicas.values()}) == 1
        if not began_equal or not all(math.isfinite(sum(check.values)) for check in replicas.values()):
            return
        if len(self.compared) < MAX_SPLITS:
            self.compared.add(first.name)
        copies = Counter(figures.values())
        # Replicas that differ by rounding have no commonest copy, and then the middle one stands for them.
        usual, count = copies.most_common(1)[0]
        usual = usual if count > 1 else sorted(copies)[len(copies) // 2]
        scale = max(norm for _, norm in copies) or 1.0
        gaps = {rank: max(abs(own[0] - usual[0]), abs(own[1] - usual[1])) / scale for rank, own in figures.items()}
        odd = tuple(rank for rank, gap in gaps.items() if gap > TOLERANCE)
        if not odd:
            self.healed_at = step if self.splits.pop(key, None) else self.healed_at
        elif (known := self.splits.get(key)) or len(self.splits) < MAX_SPLITS:
            split = Split(
                name=first.name,
                position=int(first.values[Weight.POSITION]),
                inferred=bool(first.values[Weight.ORIGIN]),
                first_step=step,
                last_step=step,
                ranks=tuple(replicas),
                odd_ranks=odd if 2 * len(odd) < len(replicas) else (),
                gap_ratio=max(gaps.values()),
            )
            self.splits[key] = replace(split, first_step=known.first_step) if known else split


def is_in_phase(cohort: ByRank) -> bool:
    """Whether the ranks have reduced gradients equally often, so that a step's number is the same moment for all."""
    return len({check.values[Count.SYNCED_PASSES] for check in cohort.values()}) == 1
