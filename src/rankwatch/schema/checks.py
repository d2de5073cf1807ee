"""Checks are digests and counts that a rank writes so that the hub can compare it with other ranks.

No check holds a sample's data. They are kept in a ring buffer in the slot. A round is all the checks of one step, and
its `COUNTS` check is written last.
"""

import struct
from base64 import b64decode, b64encode
from enum import IntEnum
from typing import Final

RING_CHECKS = 1024  # Holds eight of the largest rounds. At most four pass between an agent's reports.
MAX_NAME_BYTES = 112  # Of a parameter's name. Few are longer, and it keeps an entry a whole number of doubles.
ENTRY = struct.Struct(f"4q5d{MAX_NAME_BYTES}s")  # The fields of `Check`, in order.
RING_DOUBLES = RING_CHECKS * ENTRY.size // 8
# The first ranks list the samples of this many batches. Ranks that divide their data wrongly all do so alike.
LISTING_RANKS, LISTED_BATCHES = 16, 512
LISTED_SAMPLES = 20  # Of each batch. With one more hash for its labels, they fill a name.
UNKNOWN_WORKER = -1


class CheckLive:
    """Indices of the slot's live fields that belong to the checks. They continue `slot.Live`."""

    WRITTEN: Final = 16  # The number of checks written since the start.
    NONFINITE_STEP: Final = 17  # This and the next two are the fields of `Nonfinite`. 0 while losses are finite.
    NONFINITE_LASTS: Final = 18
    SCALED: Final = 19


class Topic(IntEnum):
    COUNTS = 0  # The values are in the order of `Count`. Ranks with the same key number their steps alike.
    BATCH = 1  # The key is the digest of a batch that trained. The values are in the order of `Shard`, or all 0.
    WEIGHT = 2  # The key stands for a parameter, and the values are in the order of `Weight`.
    EPOCH = 3  # The key is a shuffled loader's length. The values are digests of its first batches and of their labels.
    AVERAGED = 4  # The script averages its weights itself, so they may differ in between.
    # The key counts these checks, and the values are in the order of `Listing`. The name packs a hash of the batch's
    # labels, or 0, and then one of each sample.
    SAMPLES = 10


class Count:
    """Indices into the values of a `COUNTS` check."""

    SYNCED_PASSES: Final = 0  # Backward passes that reduced gradients, since the start.
    UNUSED_BATCHES: Final = 1  # Training batches that no backward pass followed, since the start.
    CHANGES: Final = 2  # Steps whose number of synced passes or unused batches differed from the step before.
    CHANGED_AT: Final = 3  # The step at which the latest series of changed steps began.
    PASSES: Final = 4  # Backward passes in this step, synced or not.


class Weight:
    """Indices into the values of a `WEIGHT` check."""

    SUM: Final = 0
    NORM: Final = 1
    ORIGIN: Final = 2  # A digest of its initial value, if nothing else shows that it is replicated. Otherwise 0.
    POSITION: Final = 3  # Its index among its optimizer's parameters.
    REDUCTION: Final = 4


class Reduction(IntEnum):
    """Whether a parameter's gradients are averaged over the ranks that it is compared on, and if not, why."""

    REDUCED = 0
    OUTSIDE = 1  # It is in no wrapper.
    FROZEN_AT_WRAPPING = 2
    ADDED_AFTER_WRAPPING = 3
    SMALL_GROUP = 4  # They are averaged over some of those ranks only.


class Shard:
    """Indices into the values of a `BATCH` check, which describe a `DistributedSampler` that shuffles."""

    SAMPLES: Final = 0
    REPLICAS: Final = 1
    REPLICA: Final = 2
    SEED: Final = 3  # A digest of its seed plus its epoch.


class Listing:
    """Indices into the values of a `SAMPLES` check."""

    PASS_STEP: Final = 0  # The step at which this pass over the loader began.
    ORDER: Final = 1
    WORKER: Final = 2  # The one that made the batch.
    WORKERS: Final = 3
    SHARE: Final = 4  # Of the batch's samples, that which is listed.


class Order(IntEnum):
    STREAM = 0  # Nothing shows where an epoch ends.
    EPOCHS = 1  # Each pass is one epoch.
    RANDOM_EPOCHS = 2  # The same, and the sampler draws from the whole dataset.


def pack_hashes(hashes: list[int]) -> str:
    return b64encode(struct.pack(f"<{len(hashes)}I", *hashes)).decode()


def unpack_hashes(text: str) -> list[int]:
    return [value for (value,) in struct.iter_unpack("<I", b64decode(text))]
