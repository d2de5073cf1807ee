"""Adds a stage's results to the evidence, and plans the next stage. Any rank can do this, with the same outcome."""

from collections.abc import Callable, Iterable, Sequence

from rankwatch.check.judging import verdict_of, working_nodes
from rankwatch.check.pairing import ROUNDS, Standing
from rankwatch.check.records import (
    Arrival,
    DeviceResult,
    Evidence,
    Node,
    Pair,
    PairResult,
    PairTest,
    Plan,
    Result,
)


def first_plan(
    evidence: Evidence, results: Iterable[Result], world_size: int, node_count: int, allocated: Callable[[], list[str]]
) -> Plan:
    """Add the ranks that have started to `evidence`, and plan the test of their devices.

    `allocated` gives the names of all nodes, if the scheduler knows them.
    """
    arrivals = {each.rank: each for each in results if isinstance(each, Arrival)}
    for each in arrivals.values():
        first = each.rank - each.local_rank
        evidence.nodes[each.node] = Node(name=each.name, ranks=tuple(range(first, first + each.local_world_size)))
    if absent := [number for number in range(node_count) if number not in evidence.nodes]:
        placed = {rank for node in evidence.nodes.values() for rank in node.ranks}
        ranks = [rank for rank in range(world_size) if rank not in placed]
        heard = {node.name for node in evidence.nodes.values()}
        names: Sequence[str | None] = [name for name in allocated() if name not in heard]
        names = names if len(names) == len(absent) else [None] * len(absent)
        for index, (number, name) in enumerate(zip(absent, names, strict=True)):
            own = ranks[index * len(ranks) // len(absent) : (index + 1) * len(ranks) // len(absent)]
            evidence.nodes[number] = Node(name=name, ranks=tuple(own))
    evidence.silent |= {rank: "start" for rank in range(world_size) if rank not in arrivals}
    return Plan(silent=frozenset(evidence.silent))


def next_plan(plan: Plan, evidence: Evidence, results: Iterable[Result]) -> Plan:
    """Add the results of `plan` to `evidence`, and plan the next round of all-reduces or give the verdict."""
    answers = {each.rank: each for each in results}
    stage = "all-reduce" if plan.pairs else "matrix product"
    expected = (rank for node in evidence.nodes.values() for rank in node.ranks if rank not in plan.silent)
    evidence.silent |= {rank: stage for rank in expected if rank not in answers}
    evidence.devices |= {rank: each for rank, each in answers.items() if isinstance(each, DeviceResult)}
    for pair in plan.pairs:
        own = [each for rank in plan.members(pair) if isinstance(each := answers.get(rank), PairResult)]
        evidence.tests.append(_test_of(pair, own))
    evidence.rounds += bool(plan.pairs)
    backend = "nccl" if evidence.has_gpus else "gloo"
    standing = Standing(evidence.tests, working_nodes(evidence), backend)
    silent = frozenset(evidence.silent)
    if evidence.rounds == ROUNDS or not (pairs := standing.next_pairs()):
        return Plan(silent=silent, verdict=verdict_of(evidence, standing, backend))
    spans = {node: (evidence.nodes[node].ranks[0], len(evidence.nodes[node].ranks)) for pair in pairs for node in pair}
    return Plan(silent=silent, pairs=tuple(pairs), spans=spans, backend=backend)


def _test_of(pair: Pair, results: list[PairResult]) -> PairTest:
    errors = [each.error for each in results if each.error]
    speeds = [each.bus_bytes_per_second for each in results if each.bus_bytes_per_second]
    return PairTest(
        nodes=pair,
        bus_bytes_per_second=min(speeds) if speeds and not errors else None,
        is_correct=all(each.is_correct for each in results),
        error=max(errors, key=len, default=None),  # The rank that failed first says more than those that timed out.
    )
