"""`duplicate_data` across steps, and its innocent twins, through the real hooks."""

import queue
import threading
from itertools import count, islice
from unittest import mock

import pytest
import torch
from support.fake_ranks import WIDTH, ddp, net, sgd
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from rankwatch.probe.checks import reuse, samples
from rankwatch.probe.checks.loaders import Loader
from rankwatch.schema.checks import Topic
from rankwatch.state import sample_copies

DATA = torch.randn(960, WIDTH, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _short_limits(monkeypatch):
    monkeypatch.setattr(reuse, "MIN_STEPS", 10)
    monkeypatch.setattr(sample_copies, "EXPECTED_OWN_PAIRS", 6)


def fed(batches_of, steps=24, wrapped=True):
    def script(rank):
        model = ddp() if wrapped else net()
        optimizer = sgd(model)
        for batch in islice(batches_of(rank.number), steps):
            rank.train(model, optimizer, batch)

    return script


def verdicts(findings):
    return [(finding.cause, finding.ranks) for finding in findings if finding.severity.value != "info"]


def shuffled(seed, size=960):
    return DATA[torch.randperm(size, generator=torch.Generator().manual_seed(seed))]


# Shards


def epochs(number, size, seed=0, epoch_of=lambda epoch: epoch):
    sampler = DistributedSampler(range(size), seed=seed)
    # Augmentation makes all samples differ.
    loader = DataLoader(
        range(size), 8, sampler=sampler, collate_fn=lambda at: DATA[at] + torch.randn(()) * (size > 99) * number
    )
    for epoch in count():
        sampler.set_epoch(epoch_of(epoch))
        yield from loader


@pytest.mark.parametrize(
    ("batches_of", "gpu"),
    [
        (lambda number: epochs(number, 960, seed=number), False),
        (lambda number: epochs(number, 128, epoch_of=lambda epoch: epoch * number), False),
        (lambda number: DataLoader(shuffled(number, 384)[number::2], 8), False),
        (lambda number: shuffled(number, 384)[number::2].split(8), True),
        (lambda number: DATA[40 * number :].split(8), False),
        (lambda number: DataLoader(DATA[number:], 8), False),
    ],
    ids=["seeds", "set_epoch on one rank", "split by hand", "no loader", "offsets", "offset by one sample"],
)
def test_shards_that_overlap(run, batches_of, gpu):
    assert verdicts(run(fed(batches_of), gpu=gpu)) == [("overlap", (0, 1))]


@pytest.mark.parametrize(
    "batches_of",
    [
        lambda number: epochs(number, 63),
        lambda number: (batch for epoch in count() for batch in shuffled(epoch, 96)[number::2].split(8)),
        lambda number: (batch for epoch in count() for batch in DATA[:192][(number + epoch) % 2 :: 2].split(8)),
        lambda number: (shuffled(step * 2 + number, 200)[:8] for step in count()),
    ],
    ids=["a small dataset", "the same with no loader", "shards that are swapped", "random draws"],
)
def test_samples_that_rightly_come_again(run, batches_of):
    assert verdicts(run(fed(batches_of, steps=30))) == []


@pytest.mark.parametrize("form", [lambda x: x, lambda x: [x[:, :1], x], lambda x: {"x": x.repeat(1, 100)}])
def test_a_batch_is_listed_alike_at_its_fetch_and_at_its_backward_pass(run, monkeypatch, form):
    def script(rank):
        model = net()
        optimizer = sgd(model)
        for _ in DataLoader(DATA[:288], 24, collate_fn=lambda rows: form(torch.stack(rows))):
            rank.train(model, optimizer, DATA[:2])

    listings = []
    for known in (2, 99):
        monkeypatch.setattr(samples, "KNOWN_BATCHES", known)
        run(script, ranks=1)
        listings.append([c for report in run.ranks[0].reports for c in report.checks if c.topic is Topic.SAMPLES])
    assert listings[0] == listings[1] and len({check.name for check in listings[0]}) == 12


def test_ranks_that_each_train_a_model_of_their_own_may_read_the_same_data(run):
    assert verdicts(run(fed(lambda number: DataLoader(shuffled(number, 200), 8), wrapped=False))) == []
    assert run.job.check_results.samples.between_ranks


# Workers


class Stream(IterableDataset):
    def __init__(self, splits, augments=False):
        self.splits, self.augments = splits, augments

    def __iter__(self):
        worker = get_worker_info()
        for row in DATA[worker.id :: 2] if self.splits else DATA:
            yield row + self.augments * torch.randn(()), row[0]


@pytest.mark.parametrize(
    ("stream", "found"), [(Stream(False), True), (Stream(False, augments=True), True), (Stream(True), False)]
)
def test_loader_workers(run, stream, found):
    script = fed(lambda _: (x for x, _ in DataLoader(stream, 8, num_workers=2)), steps=32, wrapped=False)
    assert verdicts(run(script, ranks=1)) == [("workers", (0,))] * found


@pytest.mark.parametrize("splits", [False, True])
def test_threads_that_make_the_batches(run, monkeypatch, splits):
    monkeypatch.setattr("multiprocessing.process._children", set())
    threads = []
    monkeypatch.setattr(samples, "threading", type("Threads", (), {"enumerate": lambda: threads}))

    def produce(ready, number, worker):
        for batch in DATA[number::2].split(8)[worker * splits :: 1 + splits]:
            ready.put(batch.clone())

    def batches_of(number):
        queues = queue.Queue(), queue.Queue()
        threads[:] = [threading.Thread(target=produce, args=(queues[at], number, at)) for at in range(2)]
        for thread in threads:
            thread.start()
            thread.join()
        return (queues[step % 2].get() for step in count())

    assert verdicts(run(fed(batches_of, steps=32))) == [("workers", (0, 1))] * (not splits)


# One batch


def first_batch_only(number):
    loader = DataLoader(DATA[number::2], 8)
    return (next(iter(loader)) for _ in count())


def fetched_and_ignored(number):
    loader = DataLoader(DATA[number::2], 8)
    first = next(iter(loader))
    return (first for _ in loader)


def fetched_once(number):
    return [next(iter(DataLoader(DATA[number::2], 8)))] * 99


def stuck_later(number):
    return [*DATA[number::2][:48].clone().split(8), *[shuffled(number)[:8].clone()] * 99]


def seeded_again(number):
    return (torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(number)) for _ in count())


@pytest.mark.parametrize(
    ("batches_of", "gpu"),
    [
        (first_batch_only, False),
        (fetched_and_ignored, True),
        (fetched_once, False),
        (stuck_later, False),
        (seeded_again, False),
    ],
)
def test_one_batch_in_every_step(run, batches_of, gpu):
    assert verdicts(run(fed(batches_of), gpu=gpu)) == [("stale_batch", (0, 1))]


def test_one_batch_in_a_job_of_one_process(run):
    (finding,) = run(fed(first_batch_only, wrapped=False), ranks=1)
    assert finding.cause == "stale_batch" and "next(iter(loader))" in finding.advice


@pytest.mark.parametrize(
    "batches_of",
    [
        lambda number: [shuffled(number)[:8].clone()] * 99,
        lambda number: (batch for _ in count() for batch in DataLoader(DATA[number:16:2], 8)),
        lambda number: (batch for _ in count() for batch in DataLoader(DATA[number:32:2], 8)),
        lambda number: (batch for batch in DataLoader(DATA[number::2], 8) for _ in range(8)),
        lambda _: DataLoader(torch.ones(400, WIDTH), 8),
    ],
    ids=["a benchmark", "a dataset of one batch", "of two", "several updates on each", "a placeholder"],
)
def test_batches_that_are_rightly_used_again(run, batches_of):
    assert verdicts(run(fed(batches_of))) == []


@pytest.mark.parametrize(("batches", "steps", "found"), [(4, 200, False), (1, 28, True)])
def test_a_loop_with_three_passes_for_each_batch_and_a_round_in_every_eighth_step(batches, steps, found):
    symptoms, outbox = mock.Mock(), mock.Mock(fetch=lambda tensors, then: then([each.clone() for each in tensors]))
    check = reuse.Reuse(outbox, symptoms, lambda: None)
    for step in range(1, steps):
        check.passes = check.passes if step % 8 else 2
        for batch in (DATA.split(8)[step % batches], None, None):
            if check.passes > 0:
                check.see(step, batch, [], Loader(), 1)
    assert symptoms.add.called == found


def test_the_hooks_are_asked_for_batches_only_at_the_start_and_in_rounds(watch):
    watched, model, wanted = watch(), net(), []
    optimizer = sgd(model)
    for batch in DataLoader(torch.randn(300, WIDTH), 1):
        watched.time.sleep(0.001)
        model(batch).sum().backward()
        optimizer.step()
        wanted.append(watched.context.checks.data.wanted)
    assert all(wanted[: samples.QUICK_BATCHES - 1]) and sum(wanted[samples.QUICK_BATCHES :]) == 4
