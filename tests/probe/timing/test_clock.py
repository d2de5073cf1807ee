from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing.buckets import DATA, FETCH, OTHER
from rankwatch.probe.timing.clock import COMPILE_SECONDS, GC_SECONDS, Clock
from rankwatch.schema.slot import Column, record_at


def test_collecting_and_compiling_during_startup_are_not_in_the_first_step():
    clock = Clock(SlotWriter())
    clock.counts[GC_SECONDS] = clock.counts[COMPILE_SECONDS] = 5.0
    for _ in range(2):
        clock.end_gap(FETCH, DATA, OTHER)
        clock.counts[GC_SECONDS] += 0.25
    clock.publish(1, [])
    record = clock.slot.live[record_at(1) :]
    assert (record[Column.GC_SECONDS], record[Column.COMPILE_SECONDS]) == (0.5, 0.0)
