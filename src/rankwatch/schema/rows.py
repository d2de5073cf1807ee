"""How many steps make a row of the hub's window, on which the agents and the hub must agree."""

import math

MAX_ROWS, MIN_ROWS = 512, 32
MAX_CELLS = 1 << 17  # Ranks times rows. It bounds memory, and the time of one pass of the detectors.
WINDOW_SECONDS = 10.24  # Of training, at least. No detector needs more than 10.
RECORDS_PER_SECOND = 65_536  # The hub can take no more.
MAX_STRIDE = 256


def window_rows(world_size: int) -> int:
    return min(max(MAX_CELLS // max(world_size, 1), MIN_ROWS), MAX_ROWS)


def stride_of(step_seconds: float, world_size: int) -> int:
    """The steps in a row. It is a power of two, so that agents which choose differently still share some rows."""
    row_seconds = max(WINDOW_SECONDS / window_rows(world_size), world_size / RECORDS_PER_SECOND)
    steps = row_seconds / max(step_seconds, row_seconds / MAX_STRIDE)
    return 1 << max(math.ceil(math.log2(steps)), 0)
