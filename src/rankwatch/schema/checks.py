"""Checks are digests and counts that a rank writes so that the hub can compare it with other ranks.

No check holds a sample's data. They are kept in a ring buffer in the slot. A round is all the checks of one step, and
its `COUNTS` check is written last.
"""

import struct
from enum import IntEnum
from typing import Final

RING_CHECKS = 1024  # Holds eight of the largest rounds. At most four pass between an agent's reports.
MAX_NAME_BYTES = 112  # Of a parameter's name. Few are longer, and it keeps an entry a whole number of doubles.
ENTRY = struct.Struct(f"4q5d{MAX_NAME_BYTES}s")  # The fields of `Check`, in order.
RING_DOUBLES = RING_CHECKS * ENTRY.size // 8


class CheckLive:
    """Indices of the slot's live fields that belong to the checks. They continue `slot.Live`."""

    WRITTEN: Final = 16  # The number of checks written since the start.
    NONFINITE_STEP: Final = 17  # This and the next two are the fields of `Nonfinite`. 0 while losses are finite.
    NONFINITE_LASTS: Final = 18
    SCALED: Final = 19


class Topic(IntEnum):
    COUNTS = 0  # The values are in the order of `Count`. Ranks with the same key number their steps alike.
    BATCH = 1  # The key is the digest of a batch that trained.
    WEIGHT = 2  # The key stands for a parameter, and the values are in the order of `Weight`.
    EPOCH = 3  # The key is a shuffled loader's length. The values are digests of its first batches and of their labels.
    AVERAGED = 4  # The script averages its weights itself, so they may differ in between.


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
