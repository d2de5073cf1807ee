"""What the ranks of a check tell each other through the store. A node is known by torchrun's number for it."""

from msgspec import Struct, field

from rankwatch.schema.finding import Finding
from rankwatch.schema.report import GpuReading

Pair = tuple[int, ...]  # The nodes that all-reduce together: two, or one if there is no other.


class Arrival(Struct, frozen=True, kw_only=True, tag=True):
    rank: int
    node: int
    name: str  # The node's.
    local_rank: int
    local_world_size: int


class DeviceResult(Struct, frozen=True, kw_only=True, tag=True):
    rank: int
    model: str = ""  # Ranks with the same model are peers.
    is_gpu: bool = False
    flops: float = 0.0  # Of a matrix product, in a second.
    is_correct: bool = True
    reading: GpuReading | None = None  # NVML's, under load.
    error: str | None = None


class PairResult(Struct, frozen=True, kw_only=True, tag=True):
    rank: int
    bus_bytes_per_second: float | None = None  # None if it failed, or there was no other rank.
    is_correct: bool = True
    error: str | None = None


Result = Arrival | DeviceResult | PairResult


class PairTest(Struct, frozen=True, kw_only=True):
    """The results of all of a pair's ranks, as one."""

    nodes: Pair
    bus_bytes_per_second: float | None = None
    is_correct: bool = True
    error: str | None = None


class Node(Struct, frozen=True, kw_only=True):
    name: str | None  # None if none of its ranks arrived.
    ranks: tuple[int, ...]


class Evidence(Struct, kw_only=True):
    """All that the check has learned so far."""

    nodes: dict[int, Node] = field(default_factory=dict)
    silent: dict[int, str] = field(default_factory=dict)  # By rank, the stage in which it stopped answering.
    devices: dict[int, DeviceResult] = field(default_factory=dict)  # By rank.
    tests: list[PairTest] = field(default_factory=list)
    rounds: int = 0

    @property
    def has_gpus(self) -> bool:
        return any(device.is_gpu for device in self.devices.values())


class Verdict(Struct, frozen=True, kw_only=True):
    findings: tuple[Finding, ...]
    exclude: tuple[str, ...] = ()
    heading: str = ""
    rows: tuple[tuple[str, str], ...] = ()  # What was measured, for the console.
    pairs: tuple[dict[str, object], ...] = ()  # The same, for the file.


class Plan(Struct, frozen=True, kw_only=True):
    """What the ranks do next. With no pairs and no verdict, they test their devices."""

    silent: frozenset[int]  # The ranks that have been given up. All others are to answer.
    evidence_key: str = ""
    first_name: str | None = None  # Of rank 0's node, which has the store.
    pairs: tuple[Pair, ...] = ()
    # Each node's first rank and its number of ranks. Every rank reads a plan, so it doesn't list them all.
    spans: dict[int, tuple[int, int]] = field(default_factory=dict)
    backend: str = "gloo"
    verdict: Verdict | None = None

    def members(self, pair: Pair) -> tuple[int, ...]:
        return tuple(rank for first, count in map(self.spans.__getitem__, pair) for rank in range(first, first + count))
