from types import SimpleNamespace

import pytest
from support.reports import rank

from rankwatch.agent.collectors.processes import Held
from rankwatch.agent.collectors.rank_memory import MemoryWatch
from rankwatch.schema.hardware import Holder
from rankwatch.schema.slot import Live

RATE = 10**7


@pytest.mark.parametrize(("node_rate", "rates"), [(RATE, {Holder.TRAINER: RATE}), (0, {})], ids=["kept", "only read"])
def test_shared_memory_grows_only_if_the_nodes_does(node_rate, rates):
    processes = SimpleNamespace(held=None)
    watch = MemoryWatch(processes, [0.0] * Live.SIZE)
    for now in range(1, 20):
        processes.held = Held(now, 10**9, 0, shared_bytes=RATE * now, node_shared_bytes=10**10 + node_rate * now)
        memory = watch.observe(rank(0, 1, steps=now), None, None)
    assert {holder: round(growth.bytes_per_second) for holder, growth in memory.growth} == rates


def test_growth_is_found_after_the_steps_of_an_evaluation_are_withdrawn():
    processes = SimpleNamespace(held=Held(0, 10**9, 0))
    watch = MemoryWatch(processes, [0.0] * Live.SIZE)
    watch.observe(rank(0, 1, steps=1000), None, None)
    for now in range(1, 20):
        processes.held = Held(now, 10**9 + RATE * now, 0)
        memory = watch.observe(rank(0, 1, steps=now), None, None)
    assert {holder: round(growth.bytes_per_second) for holder, growth in memory.growth} == {Holder.TRAINER: RATE}
