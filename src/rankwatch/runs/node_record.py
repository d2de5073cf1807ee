"""Ranks nodes by their record as culprits, over all the runs in a folder."""

import math
import re
import signal
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

from rankwatch.runs.launches import Launch
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.history import NodeSummary
from rankwatch.schema.phases import Phase

HALF_LIFE_SECONDS = 14 * 86400.0  # A run counts half after two weeks, by when a bad node has often been repaired.
MIN_FAULTY_RUNS = 2  # One run's faults may all have one cause in that run.
MIN_SCORE = 0.15  # A node that spoils fewer than about one run in seven costs less than doing without it.
MAX_CHANCE = 0.1  # That any of the nodes has this record, if all are equally sound.
# What is assumed of the other nodes before their runs are counted: as if this many runs had had this many faults.
PRIOR_RUNS, PRIOR_FAULTS = 5.0, 0.1

_HARDWARE_KINDS = (Kind.GPU_FAULT, Kind.GPU_THROTTLED, Kind.NODE_LOST, Kind.SLOW_LINK)
_CODE_CAUSES = ("more_work", "gc", "compiling", "gil")  # Of a straggler.
_HARDWARE_ERROR = re.compile(
    r"uncorrectable (ECC|NVLink) error|unspecified launch failure|launch timed out|CUDA unknown error"
    r"|system not yet initialized|busy or unavailable|CUDA driver initialization failed|Input/output error"
    r"|Stale file handle"
)


def blamed_nodes(finding: Finding, nodes: int, world_size: int) -> tuple[str, ...]:
    """The nodes that a finding counts against, in a job of this size. There are none if the script can explain it."""
    if finding.severity is Severity.INFO or len(finding.nodes) > max(nodes / 2, 1):
        return ()
    if finding.kind is Kind.STRAGGLER:
        # Rank 0 is the one that logs. If its neighbours on the node keep up, that is what it is slow at.
        is_logging = finding.ranks == (0,) and finding.phase is Phase.OTHER and world_size > nodes
        return () if is_logging or finding.cause in _CODE_CAUSES else finding.nodes
    if finding.cause == "oom":  # Under Kubernetes that is a `node_lost`, since the agent is killed too.
        return ()
    is_signalled = finding.kind is Kind.RANK_LOST and finding.cause == "signal" and nodes > 1
    is_killed = is_signalled and finding.evidence.get("signal") in (signal.SIGKILL, signal.SIGBUS)
    return finding.nodes if _is_hardware(finding) or is_killed else ()


def rank_nodes(runs: Sequence[Sequence[Launch]]) -> list[NodeSummary]:
    """Every node that these runs used, worst first. The launches must have their findings."""
    records: dict[str, _Record] = defaultdict(_Record)
    newest = max((launch.attempts[-1].ended_at for run in runs for launch in run), default=0.0)
    faults: list[_Fault] = []
    for number, run in enumerate(runs):
        for launch in run:
            last = launch.attempts[-1]
            for node in launch.record.nodes:
                records[node].used[number] = _weight(newest - last.ended_at)
            for finding in launch.findings:
                for node in blamed_nodes(finding, len(launch.record.nodes), last.world_size):
                    records[node].used.setdefault(number, _weight(newest - last.ended_at))
                    records[node].kinds[finding.kind.value] += 1
                    faults.append(_Fault(number, node, finding, min(finding.opened_at or newest, last.ended_at)))
    for fault in _without_those_of_the_code(faults, records):
        record = records[fault.node]
        record.faulty[fault.run] = max(record.faulty.get(fault.run, 0.0), _weight(newest - fault.at))
        record.last_fault_at = max(record.last_fault_at or fault.at, fault.at)
        record.has_hardware_fault |= _is_hardware(fault.finding)
    all_runs, all_faults = sum(each.use for each in records.values()), sum(each.blame for each in records.values())
    summaries = []
    for node, record in records.items():
        used, faulty = len(record.used), len(record.faulty)
        # The extra run in the divisor keeps a node with one faulty run of one below a node with three of three.
        score = record.blame / (record.use + 1)
        usual = (all_faults - record.blame + PRIOR_FAULTS) / (all_runs - record.use + PRIOR_RUNS)
        can_tell = record.has_hardware_fault or len(records) > 1  # Otherwise no other node has done better.
        stands_out = faulty >= MIN_FAULTY_RUNS and score >= MIN_SCORE and can_tell
        summaries.append(
            NodeSummary(
                node=node,
                runs=used,
                findings=record.kinds.total(),
                suspect=stands_out and record.chance(usual) * len(records) < MAX_CHANCE,
                faulty_runs=faulty,
                score=round(score, 4),
                last_fault_at=record.last_fault_at,
                kinds=dict(record.kinds.most_common()),
            )
        )
    return sorted(summaries, key=lambda each: (not each.suspect, -each.score, -each.findings, each.node))


@dataclass
class _Record:
    used: dict[int, float] = field(default_factory=dict)  # The weight of each run, by its number.
    faulty: dict[int, float] = field(default_factory=dict)
    kinds: Counter[str] = field(default_factory=Counter)
    last_fault_at: float | None = None
    has_hardware_fault: bool = False

    @property
    def use(self) -> float:
        return sum(self.used.values())

    @property
    def blame(self) -> float:
        return sum(min(weight, self.used[run]) for run, weight in self.faulty.items())

    def chance(self, rate: float) -> float:
        """The chance of this record or a worse one at this rate of faults. Clean runs before the faults count less."""
        faults = len(self.faulty)
        return _at_least(faults, min(len(self.used), round(faults * self.use / self.blame)), rate)


@dataclass(frozen=True)
class _Fault:
    run: int
    node: str
    finding: Finding
    at: float


def _weight(age_seconds: float) -> float:
    return math.pow(0.5, max(age_seconds, 0.0) / HALF_LIFE_SECONDS)


def _is_hardware(finding: Finding) -> bool:
    if finding.kind is Kind.RANK_LOST:
        return bool(_HARDWARE_ERROR.search(str(finding.evidence.get("error"))))
    if finding.kind is Kind.STRAGGLER:
        return finding.cause == "gpu_throttled" or finding.evidence.get("on_device") is True
    return finding.kind in _HARDWARE_KINDS or (finding.kind is Kind.HANG and finding.cause == "device")


def _without_those_of_the_code(faults: Iterable[_Fault], records: dict[str, _Record]) -> list[_Fault]:
    """Drop the faults that follow a rank and a line of the script from node to node.

    That shows in runs in which the node took part, and the same rank was slow on the same line on another node.
    """
    kept: list[_Fault] = []
    alike: dict[object, dict[str, list[_Fault]]] = defaultdict(lambda: defaultdict(list))
    for fault in faults:
        finding = fault.finding
        if finding.where is None or _is_hardware(finding):
            kept.append(fault)
        else:
            key = finding.kind, finding.ranks, PurePath(finding.where.file).name, finding.where.line
            alike[key][fault.node].append(fault)
    for by_node in alike.values():
        runs = {fault.run for own in by_node.values() for fault in own}
        for node, own in by_node.items():
            here = {fault.run for fault in own}
            kept += own if len(here) > len((runs - here) & records[node].used.keys()) else []
    return kept


def _at_least(faults: int, runs: int, rate: float) -> float:
    """The chance of this many faulty runs or more, at this rate: the tail of the binomial distribution."""
    whole, hit, miss = math.lgamma(runs + 1), math.log(rate), math.log1p(-rate)
    return sum(
        math.exp(whole - math.lgamma(count + 1) - math.lgamma(runs - count + 1) + count * hit + (runs - count) * miss)
        for count in range(faults, runs + 1)
    )
