"""How many steps make a row of the hub's window, on which the agents and the hub must agree."""

import math

MAX_ROWS, MIN_ROWS = 512, 32  # Enough rows for every detector, even in the largest job.
MAX_CELLS = 1 << 17  # Ranks times rows. It bounds memory, and the time of one pass of the detectors.
WINDOW_SECONDS = 10.24  # The least training time that the window covers. No detector needs more than 10 s.
RECORDS_PER_SECOND = 65_536  # The most step records that the hub can process.
# The most steps in a row. Half of the slot's ring, so a row's record is read before it is overwritten.
MAX_STRIDE = 256


def window_rows(world_size: int) -> int:
    return min(max(MAX_CELLS // max(world_size, 1), MIN_ROWS), MAX_ROWS)


def stride_of(step_seconds: float, world_size: int) -> int:
    """The number of steps in a row. It is a power of two, so agents that choose differently still share some rows."""
    row_seconds = max(WINDOW_SECONDS / window_rows(world_size), world_size / RECORDS_PER_SECOND)
    steps = row_seconds / max(step_seconds, row_seconds / MAX_STRIDE)
    return 1 << max(math.ceil(math.log2(steps)), 0)
