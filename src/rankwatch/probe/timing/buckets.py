"""Where time is put as it passes.

The first buckets are the phases. The rest hold time whose phase only the future tells: what follows a batch
is `forward` if a backward pass comes of it, and `eval` if none does.
"""

from rankwatch.schema.phases import PHASES

DATA, FORWARD, BACKWARD, OPTIMIZER, WAIT, EVAL, CHECKPOINT, OTHER, STARTUP, EXIT = range(len(PHASES))
FETCH = EXIT + 1  # Fetching the batch in hand.
WORK = FETCH + 1  # Working on the batch in hand.
GAP = WORK + 1  # No batch in hand: `forward` if a backward pass comes next, else `other`.
PARKED = GAP + 1  # A FETCH and a WORK for each source of batches that no backward pass has claimed.
MAX_PARKED = 8  # Sources within one step. Any more share the last pair.
COUNT = PARKED + 2 * MAX_PARKED

STEP_PHASE_COUNT = STARTUP
# The phase that a rank shows while a bucket fills.
SHOWN_AS = (*range(len(PHASES)), DATA, FORWARD, OTHER)
