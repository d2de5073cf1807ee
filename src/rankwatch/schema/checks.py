"""Checks: what a rank says of itself so that it can be compared with other ranks. None holds a sample's data.

They are kept in a ring in the slot. A round is all the checks of one step, and its `COUNTS` comes last.
"""

import struct
from enum import IntEnum
from typing import Final

RING_CHECKS = 1024  # Eight of the largest rounds, and four at most pass between an agent's reports.
MAX_NAME_BYTES = 112
ENTRY = struct.Struct(f"4q5d{MAX_NAME_BYTES}s")  # The fields of `Check`, in order.
RING_DOUBLES = RING_CHECKS * ENTRY.size // 8


class CheckLive:
    """More of the slot's live fields."""

    WRITTEN: Final = 16  # Checks, since the start.
    NONFINITE_STEP: Final = 17  # With the next two, the fields of `Nonfinite`. 0 while losses are finite.
    NONFINITE_LASTS: Final = 18
    SCALED: Final = 19


class Topic(IntEnum):
    COUNTS = 0  # The values are in the order of `Count`. Ranks with the same key number their steps alike.
    BATCH = 1  # The key is the digest of a batch that trained.
    WEIGHT = 2  # The key stands for a parameter, and the values are in the order of `Weight`.
    EPOCH = 3  # The key is a shuffled loader's length. The values are digests of its first batches and of their labels.
    AVERAGED = 4  # The script averages its weights itself, so they may differ in between.


class Count:
    SYNCED_PASSES: Final = 0  # Backward passes that reduced gradients, since the start.
    UNUSED_BATCHES: Final = 1  # Training batches that no backward pass followed, since the start.
    CHANGES: Final = 2  # Steps that differed from the step before in either of those.
    CHANGED_AT: Final = 3  # The step at which the latest run of such steps began.
    PASSES: Final = 4  # Of any kind, in this step.


class Weight:
    SUM: Final = 0
    NORM: Final = 1
    ORIGIN: Final = 2  # A digest of how it began, where nothing says that it is replicated. Else 0.
    POSITION: Final = 3  # Among its optimizer's parameters.
