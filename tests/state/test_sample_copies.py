"""Seeded ways to divide a dataset between ranks or workers, right and wrong, as the hub sees them."""

import random
from itertools import count, islice

import pytest
from support.reports import job_of, rank

from rankwatch.detectors.consistency import duplicate_data
from rankwatch.detectors.detector import UNDECIDED
from rankwatch.schema.checks import LISTED_SAMPLES, MAX_NAME_BYTES, Order, Topic, pack_hashes, unpack_hashes
from rankwatch.schema.report import Check
from rankwatch.state.sample_copies import SampleCopies

BATCHES = 120  # Of each reader.


def shuffled(size, *seed):
    return random.Random(repr(seed)).sample(range(size), size)


# Each gives one epoch of one reader's samples.
RIGHT = {
    "reshuffled": lambda size, seed, epoch, reader, readers: shuffled(size, seed, epoch)[reader::readers],
    "fixed shards": lambda size, seed, epoch, reader, readers: range(reader, size, readers),
    "swapped shards": lambda size, seed, epoch, reader, readers: range((reader + epoch) % readers, size, readers),
    "with replacement": lambda size, seed, epoch, reader, readers: random.Random(repr((seed, epoch, reader))).choices(
        range(size), k=size // readers
    ),
    "copies in the data": lambda size, seed, epoch, reader, readers: [
        index % (size * 2 // 3) for index in shuffled(size, seed, epoch)[reader::readers]
    ],
}
WRONG = {
    "own seeds": lambda size, seed, epoch, reader, readers: shuffled(size, seed, epoch, reader)[reader::readers],
    "not split": lambda size, seed, epoch, reader, readers: shuffled(size, seed, epoch, reader),
    "half a shard apart": lambda size, seed, epoch, reader, readers: [
        reader * size // readers // 2 + index for index in shuffled(size // readers, seed, epoch, reader)
    ],
}


def judge(division, seed, *, as_workers, least_batches):
    draw = random.Random(seed)
    readers, batch = draw.choice([2, 3, 4]), draw.choice([8, 16, 20])
    size, has_epochs = readers * batch * draw.randint(least_batches, 80), draw.random() < 0.5 and not as_workers

    def batches(reader):
        step = 1
        for epoch in count():
            own, began = list(division(size, seed, epoch, reader, readers)), step
            for at in range(0, len(own), batch):
                yield began if has_epochs else 1, own[at : at + batch]
                step += 1

    copies, numbers = SampleCopies(), count(1)
    order = Order.EPOCHS if has_epochs else Order.STREAM
    for step, row in enumerate(islice(zip(*map(batches, range(readers)), strict=False), BATCHES), 1):
        for reader, (began, own) in enumerate(row):
            workers = (reader, readers) if as_workers else (0, 0)
            check = Check(Topic.SAMPLES, step, 1, next(numbers), (began, order, *workers, 1.0), pack_hashes([0, *own]))
            for _ in range(1 + (draw.random() < 0.1)):  # A report whose reply was lost comes again.
                copies.add(0 if as_workers else reader, check)
        if step % 8 == 0 and not as_workers:
            copies.complete(step, {})
    found = [copied for _, copied in copies.between_workers.values()] + list(copies.between_ranks.values())
    return [copied.readers for copied in found], tuple(range(readers))


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_division_is_never_reported(name):
    for seed in range(16):
        assert judge(RIGHT[name], seed, as_workers=seed % 2 == 1, least_batches=1)[0] == [], seed


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_division_names_all_who_take_part(name):
    for seed in range(12):
        found, readers = judge(WRONG[name], seed, as_workers=seed % 2 == 1, least_batches=30)
        assert found == [readers], seed


@pytest.mark.parametrize(("collectives", "found"), [(80, ["overlap"]), (3, [])])
def test_ranks_with_no_wrapper_are_one_model_if_they_meet_in_every_step(collectives, found):
    def report(number):
        names = {
            step: pack_hashes([0, *range(4 * number + 8 * step, 4 * number + 8 * step + 8)]) for step in range(1, 80)
        }
        checks = [
            Check(Topic.SAMPLES, step, 0, step, (1, Order.STREAM, 0, 0, 1.0), name) for step, name in names.items()
        ]
        return rank(number, 2, steps=80, sequences=(collectives,), checks=(*checks, Check(Topic.COUNTS, 80, 0, 1)))

    verdicts = duplicate_data.detect(job_of(report(0), report(1)), [])
    assert [finding.cause for finding in ([] if verdicts is UNDECIDED else verdicts)] == found


def test_a_rank_with_a_shard_of_its_own_and_ranks_that_share_each_batch_are_not_named():
    copies = SampleCopies()
    for step in range(1, 80):
        for number, start in enumerate((0, 4, 10**6, 10**6)):
            name = pack_hashes([0, *range(start + 8 * step, start + 8 * step + 8)])
            copies.add(number, Check(Topic.SAMPLES, step, 1, step, (1, Order.STREAM, 0, 0, 1.0), name))
    copies.complete(80, {})
    assert [copied.readers for copied in copies.between_ranks.values()] == [(0, 1)]


def test_short_epochs_whose_last_batches_are_filled_up_from_their_first_are_no_overlap():
    copies, ranks, batch, steps = SampleCopies(), 8, 16, 5
    for epoch in range(40):
        order = shuffled(ranks * batch * (steps - 1) + batch + 5, epoch) * 2
        for at in range(ranks * steps):
            step, values = epoch * steps + at // ranks + 1, (epoch * steps + 1, Order.EPOCHS, 0, 0, 1.0)
            name = pack_hashes([0, *order[at * batch : (at + 1) * batch]])
            copies.add(at % ranks, Check(Topic.SAMPLES, step, 1, step, values, name))
    copies.complete(40 * steps, {})
    assert copies.between_ranks == {}


def test_a_full_listing_fits_in_a_name():
    hashes = [2**32 - 1 - at for at in range(LISTED_SAMPLES + 1)]
    assert len(pack_hashes(hashes)) <= MAX_NAME_BYTES and unpack_hashes(pack_hashes(hashes)) == hashes
