"""Whole checks of made-up allocations, through the real planning and judging."""

import random

import pytest
from msgspec.structs import replace

from rankwatch.check.pairing import ROUNDS
from rankwatch.check.records import Arrival, DeviceResult, Evidence, PairResult
from rankwatch.check.stages import first_plan, next_plan
from rankwatch.schema.report import GpuReading

BANDWIDTH, FLOPS = 180e9, 650e12


class Allocation:
    """Healthy GPUs differ by up to 8%, and healthy pairs by up to 15%."""

    def __init__(self, nodes, ranks=2, seed=0):
        self.nodes, self.ranks, self.random = nodes, ranks, random.Random(seed)
        self.links = {}  # By node: its share of the usual bandwidth, "fails" or "corrupts".
        self.silent_from = {}  # By node: the stage from which on it doesn't answer.
        self.devices = {}  # By rank: changes to its result.
        self.rounds = []

    def check(self, allocated=()):
        evidence, world_size = Evidence(), self.nodes * self.ranks
        arrivals = [
            Arrival(rank=rank, node=node, name=f"n{node}", local_rank=rank % self.ranks, local_world_size=self.ranks)
            for rank, node in self._answering(0)
        ]
        plan, stage = first_plan(evidence, arrivals, world_size, self.nodes, lambda: list(allocated)), 1
        while plan.verdict is None:
            pair_of = {node: pair for pair in plan.pairs for node in pair}
            assert len(pair_of) == sum(map(len, plan.pairs))  # No node is in two pairs.
            self.rounds += [plan.pairs] * bool(plan.pairs)
            results = [
                self._pair(rank, pair_of.get(node), stage) if plan.pairs else self._device(rank)
                for rank, node in self._answering(stage)
            ]
            plan, stage = next_plan(plan, evidence, results), stage + 1
        return plan.verdict

    def _answering(self, stage):
        nodes = (node for node in range(self.nodes) if stage < self.silent_from.get(node, stage + 1))
        return [(node * self.ranks + local, node) for node in nodes for local in range(self.ranks)]

    def _device(self, rank):
        healthy = DeviceResult(rank=rank, model="H100", is_gpu=True, flops=FLOPS * self.random.uniform(0.92, 1))
        return replace(healthy, **self.devices.get(rank, {}))

    def _pair(self, rank, pair, stage):
        if pair is None:
            return PairResult(rank=rank)
        links = [self.links.get(node, 1.0) for node in pair]
        if "fails" in links or any(stage >= self.silent_from.get(node, stage + 1) for node in pair):
            return PairResult(rank=rank, error="no result within 15 s")
        speed = BANDWIDTH * self.random.uniform(0.85, 1) * min(1.0 if link == "corrupts" else link for link in links)
        return PairResult(rank=rank, bus_bytes_per_second=speed, is_correct="corrupts" not in links)


def kinds(verdict):
    return [(finding.kind.value, finding.cause, finding.nodes, finding.ranks) for finding in verdict.findings]


@pytest.mark.parametrize("nodes", [*range(1, 12), 64, 2047])
def test_a_healthy_allocation_passes_and_every_node_meets_two_others(nodes):
    allocation = Allocation(nodes, seed=nodes)
    assert allocation.check().findings == ()
    assert 1 <= len(allocation.rounds) <= ROUNDS
    partners = {node: set() for node in range(nodes)}
    for pair in (pair for pairs in allocation.rounds for pair in pairs):
        for node in pair:
            partners[node] |= set(pair) - {node}
    assert min(map(len, partners.values())) >= min(nodes - 1, 2)


@pytest.mark.parametrize("fault", [0.01, 0.5, "fails", "corrupts"])
def test_one_bad_node_is_named_alone_wherever_it_is(fault):
    for nodes in range(3, 10):
        for bad in range(nodes):
            allocation = Allocation(nodes, seed=bad)
            allocation.links[bad] = fault
            kind = ("gpu_fault", "wrong_sum") if fault == "corrupts" else ("slow_link", None)
            assert kinds(allocation.check()) == [(*kind, (f"n{bad}",), (2 * bad, 2 * bad + 1))], (nodes, bad)


def test_any_mix_of_faults_on_a_fifth_of_the_nodes_is_excluded_exactly():
    for seed in range(150):
        chance = random.Random(seed)
        allocation = Allocation(chance.randint(5, 40), chance.choice([1, 2]), seed)
        bad = chance.sample(range(allocation.nodes), chance.randint(1, allocation.nodes // 5))
        for node in bad:
            fault = chance.choice([0.05, 0.5, "fails", "corrupts", "hangs", "computes slowly"])
            if fault == "hangs":
                allocation.silent_from[node] = chance.randint(1, 3)
            elif fault == "computes slowly":
                allocation.devices[node * allocation.ranks] = {"flops": 0.6 * FLOPS}
            else:
                allocation.links[node] = fault
        assert set(allocation.check().exclude) == {f"n{node}" for node in bad}, seed
        assert len(allocation.rounds) <= ROUNDS


def test_equally_slow_nodes_pass_and_a_failure_of_all_names_nobody():
    allocation = Allocation(6)
    allocation.links = dict.fromkeys(range(6), 0.01)
    assert allocation.check().findings == ()
    for nodes in (2, 6):
        allocation = Allocation(nodes)
        allocation.links = dict.fromkeys(range(nodes), "fails")
        verdict = allocation.check()
        assert (kinds(verdict), verdict.exclude) == ([("slow_link", None, (), ())], ())


@pytest.mark.parametrize(("allocated", "names"), [((), ()), (("n0", "n1", "n2", "n3"), ("n0",))])
def test_a_node_that_never_starts_is_named_by_the_scheduler_or_by_its_ranks(allocated, names):
    allocation = Allocation(4)
    allocation.silent_from[0] = 0
    assert kinds(allocation.check(allocated)) == [("hang", None, names, (0, 1))]


def card(**fields):
    return {"reading": GpuReading(index=1, uuid="a", **{"pcie_width": 16} | fields)}


@pytest.mark.parametrize(
    ("device", "kind", "cause"),
    [
        ({"flops": 0.7 * FLOPS}, "straggler", "matmul"),
        ({"is_correct": False}, "gpu_fault", "wrong_product"),
        ({"error": "CUDA error", "flops": 0.0}, "gpu_fault", "error"),
        ({"is_gpu": False, "model": "a CPU core"}, "gpu_fault", "lost"),
        (card(new_uncorrected_errors=1), "gpu_fault", "ecc"),
        (card(recovery_action="reset"), "gpu_fault", "recovery"),
        (card(slowed_by=("heat",)), "gpu_throttled", "heat"),
        (card(pcie_width=8), "straggler", "pcie"),
    ],
)
def test_a_bad_gpu(device, kind, cause):
    allocation = Allocation(3)
    allocation.devices = dict.fromkeys(range(6), card()) | {3: device}
    assert kinds(allocation.check()) == [(kind, cause, ("n1",), (3,))]


def test_gpus_of_another_model_are_no_peers():
    allocation = Allocation(3)
    allocation.devices = {rank: {"model": "A100", "flops": 0.4 * FLOPS} for rank in (2, 3)}
    assert allocation.check().findings == ()
