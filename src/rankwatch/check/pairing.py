"""Chooses which nodes all-reduce together in each round, and works out from the results which nodes are bad.

A bad pair has at least one bad node, and a good pair has none. So a node that has been in a good pair is cleared, and
the nodes of a bad pair are paired again with cleared ones.
"""

import math
from collections.abc import Collection, Iterable

from rankwatch.check.records import Pair, PairTest

ROUNDS = 3  # For any number of nodes. Each gets two partners, even with an odd number, where one sits out of a round.
PARTNERS = 2
# A pair is slow under this share of the usual bandwidth. Gloo's depends on the CPU, and varies more.
SLOW_SHARE = {"nccl": 0.7, "gloo": 0.5}


class Standing:
    """What the tests so far say of each node."""

    def __init__(self, tests: Iterable[PairTest], nodes: Collection[int], backend: str) -> None:
        """`nodes` are those that are still taking part. A test with any other node says nothing of its partner."""
        self.nodes = sorted(nodes)
        self.tests_of: dict[int, list[PairTest]] = {node: [] for node in self.nodes}
        self.tests = [test for test in tests if all(node in self.tests_of for node in test.nodes)]
        for test in self.tests:
            for node in test.nodes:
                self.tests_of[node].append(test)
        speeds = sorted(test.bus_bytes_per_second for test in self.tests if test.bus_bytes_per_second)
        # The upper quartile, since one bad node of three is in two pairs of three.
        self.usual_bytes_per_second = speeds[math.ceil(0.75 * (len(speeds) - 1))] if speeds else None
        self._least = SLOW_SHARE[backend] * (self.usual_bytes_per_second or 0.0)
        self.cleared = {node for test in self.tests if self.is_good(test) for node in test.nodes}

    def is_good(self, test: PairTest) -> bool:
        return test.error is None and test.is_correct and (test.bus_bytes_per_second or math.inf) >= self._least

    def partners(self, node: int) -> set[int]:
        return {other for test in self.tests_of[node] for other in test.nodes} - {node}

    def bad(self) -> list[int]:
        """The nodes that failed with every partner, of which at least one did well with another node."""
        return [node for node in self.nodes if node not in self.cleared and self.partners(node) & self.cleared]

    def next_pairs(self) -> list[Pair]:
        """The pairs of the next round. There are none once every node is cleared or has failed often enough."""
        if len(self.nodes) == 1:
            return [] if self.tests else [(self.nodes[0],)]
        tested = {node: len(self.tests_of[node]) for node in self.nodes}
        # Dicts keep their order, and lose an item in constant time.
        cleared = dict.fromkeys(sorted(self.cleared, key=lambda node: (tested[node], node)))
        doubtful = [
            node for node in self.nodes if node not in cleared and len(self.partners(node) & self.cleared) < PARTNERS
        ]
        doubtful.sort(key=lambda node: (len(self.partners(node) & self.cleared), tested[node]))
        pairs: list[Pair] = []
        unpaired = [node for node in doubtful if not self._pair(node, cleared, pairs)]
        # Then the rest among themselves. A node that has had one partner may only seem good, if all pairs were slow.
        rest = dict.fromkeys([*unpaired, *cleared])
        for node in list(rest):
            if node in rest and (node not in self.cleared or tested[node] < PARTNERS):
                del rest[node]
                self._pair(node, rest, pairs)
        return pairs

    def _pair(self, node: int, free: dict[int, None], pairs: list[Pair]) -> bool:
        """Pair a node with the first of the free ones that it hasn't met. Returns whether there was one."""
        met = self.partners(node)
        partner = next((other for other in free if other not in met), None)
        if partner is not None:
            del free[partner]
            pairs.append((min(node, partner), max(node, partner)))
        return partner is not None
