import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from rankwatch import benchmark
from rankwatch.base.errors import InputError
from rankwatch.planning import timing


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(timing, "perf_counter", Clock())
    return timing.perf_counter


def loader_of(clock, seconds):
    def collate(rows):
        clock.now += seconds
        return {"x": torch.ones(len(rows), 3), "labels": torch.tensor(rows)}

    return DataLoader(range(12), batch_size=4, collate_fn=collate)


def test_rates_leave_out_warm_up_and_span_epochs(clock):
    firsts = []

    def step(batch):
        clock.now += 0.04 if firsts else 30
        firsts.append(int(batch.pop("labels")[0]))

    result = benchmark(step, loader_of(clock, 0.01), steps=5, warmup=1)
    assert firsts == [0] * 6 + [0, 4, 8] * 2
    assert result.fixed_samples_per_second == pytest.approx(100)
    assert result.loader_samples_per_second == pytest.approx(80)
    assert "would gain 25%. A step waits 10 ms for its batch." in str(result)


def test_a_fast_loader_is_said_to_cost_nothing(clock):
    def step(_batch):
        clock.now += 1

    result = benchmark(step, loader_of(clock, 0.001), steps=2, warmup=0, samples=lambda batch: 7)
    assert result.fixed_samples_per_second == pytest.approx(7)
    assert "would gain under 5%" in str(result)


def test_each_feed_has_its_own_peak():
    sizes = iter([2**27, 1])
    result = benchmark(lambda _: torch.ones(next(sizes), dtype=torch.uint8), [torch.ones(2)], steps=1, warmup=0)
    assert result.fixed_peak_bytes - result.loader_peak_bytes == pytest.approx(2**27, rel=0.1)


@pytest.mark.parametrize(
    ("loader", "options", "words"),
    [
        ([], {}, "the loader gave no batches"),
        (iter([torch.ones(2)] * 3), {}, "the loader ran out of batches"),
        ([3], {}, "how many samples a batch of type int holds"),
        ([3], {"samples": lambda batch: None}, r"samples\(batch\) must be a whole number"),
        ([torch.ones(2)], {"steps": 0}, "steps must be a whole number, at least 1, not 0"),
        ([torch.ones(2)], {"warmup": 0.5}, "warmup must be a whole number"),
        ([torch.ones(2)], {"replicas": 2}, "replicas is 2, but the job has 1 rank"),
    ],
)
def test_bad_input_is_named(loader, options, words):
    with pytest.raises(InputError, match=words):
        benchmark(lambda batch: None, loader, **options)


def test_the_process_group_is_never_the_last_owner_of_the_gathered_tensors(monkeypatch):
    """Gloo's thread would need the GIL to free them, which aborts a process that is already exiting."""
    sent, all_gather = [], dist.all_gather

    def gather(received, tensor, **options):
        sent.append(weakref.ref(work := all_gather(received, tensor, **options)))
        return work

    monkeypatch.setattr(dist, "all_gather", gather)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        result = benchmark(lambda _: None, [torch.zeros(3)], steps=2, warmup=0)
    finally:
        dist.destroy_process_group()
    assert result.fixed_samples_per_second * result.fixed_step_seconds == pytest.approx(3)
    assert [work() is not None for work in sent] == [True, True]
