"""Groups the job's ranks into peers (ranks that do the same work), and counts shared batches once."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from rankwatch.schema.rank import BlindSpot, RankInfo
from rankwatch.schema.symptoms import Symptom
from rankwatch.state.rank_record import RankRecord
from rankwatch.state.window import Floats

_WAITING_HOOKS = {"backward", "collectives", "kernel_waits"}
_KEEP_OWN_WORK = {BlindSpot.SINGLE_QUEUE, BlindSpot.UNTIMED_STEPS}  # With these, waiting never counts as own work.


def trains(info: RankInfo) -> bool:
    """Whether a rank has stepped an optimizer, or has shown in another way that it isn't one of inference."""
    return bool(info.rate_labels or info.withdrawn_steps)


class PeerGroups:
    def __init__(self, records: list[RankRecord], world_size: int, layout: dict[str, int]) -> None:
        self.rank_records = records  # The ranks of the current attempt, in order.
        self._world_size = world_size
        self.layout = layout if math.prod(layout.values()) == world_size else {}  # The user's, if it fits.
        self.blind_spots = {spot for record in records for spot in record.info.blind_spots}
        self.broken_hooks = {name for record in records for name in record.info.broken_hooks}
        self.profiled_steps = {steps for record in records for steps in record.info.profiled_steps}
        # Whether the job's steps are batches of inference. Its ranks then need not wait for each other.
        infos = [record.info for record in records]
        self.infers = any(info.infers for info in infos) and not any(map(trains, infos))
        self.agents = {record.agent for record in records}
        self.sees_waiting = self.blind_spots <= _KEEP_OWN_WORK and _WAITING_HOOKS.isdisjoint(self.broken_hooks)
        stride = self.stride_of("pp")
        self._peers: dict[str, list[RankRecord]] = {}
        for record in records:
            role = f"stage {record.rank // stride % layout.get('pp', 1)}" if self.layout else record.info.role
            self._peers.setdefault(role, []).append(record)
        self.peers = {role: [record.rank for record in own] for role, own in self._peers.items()}  # By role.
        self.indices = {role: np.array(ranks, np.intp) for role, ranks in self.peers.items()}

    @cached_property
    def symptoms(self) -> dict[int, tuple[Symptom, ...]]:
        """The faults that ranks have found by themselves, by rank."""
        return {record.rank: record.info.symptoms for record in self.rank_records if record.info.symptoms}

    @cached_property
    def by_node(self) -> dict[str, list[RankRecord]]:
        nodes: dict[str, list[RankRecord]] = {}
        for record in self.rank_records:
            nodes.setdefault(record.node, []).append(record)
        return nodes

    def stride_of(self, dimension: str) -> int:
        """How many ranks apart neighbours along a dimension of the user's layout are."""
        names = list(self.layout)
        return math.prod(self.layout[name] for name in names[names.index(dimension) + 1 :]) if dimension in names else 1

    def is_profiled(self, first_step: int, last_step: int) -> bool:
        return any(first <= last_step and first_step <= last for first, last in self.profiled_steps)

    def count_once(self, amount: Callable[[RankRecord], float | None]) -> float | None:
        """Add up an amount of samples or tokens over the job, once however many ranks share a batch."""
        by_rank = np.zeros(self._world_size)
        by_rank[[record.rank for record in self.rank_records]] = [amount(record) or 0.0 for record in self.rank_records]
        return self.count_by_rank(by_rank) or None

    def count_by_rank(self, by_rank: Floats) -> float:
        """Like `count_once`, for an array of amounts by rank in which 0 means unknown."""
        return float(self.count_by_row(by_rank[None])[0])

    def count_by_row(self, table: Floats) -> Floats:
        """`count_by_rank` for each row of a table of row by rank."""
        most = np.zeros(len(table))  # Every stage of a pipeline sees the same samples, or none.
        for role, records in self._peers.items():
            amounts = table.take(self.indices[role], axis=1)
            known = np.maximum((amounts != 0).sum(axis=1), 1)
            learned = records[0].info.replicas or max(len(records) / records[0].info.shards, 1)
            replicas = self.layout.get("dp", 1) if self.layout else learned
            most = np.fmax(most, amounts.sum(axis=1, dtype=np.float64) * np.minimum(replicas, known) / known)
        return most
