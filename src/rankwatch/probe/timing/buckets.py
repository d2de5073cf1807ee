"""Where time is put as it passes.

The first buckets are the phases. The rest hold time whose phase only the future tells: what follows a batch
is `forward` if a backward pass comes of it, and `eval` if none does.
"""

from rankwatch.schema.phases import PHASES, STEP_PHASES, Phase

# The phases that hooks refer to. One that only `section()` sets needs no line here.
DATA = PHASES.index(Phase.DATA)
FORWARD = PHASES.index(Phase.FORWARD)
BACKWARD = PHASES.index(Phase.BACKWARD)
OPTIMIZER = PHASES.index(Phase.OPTIMIZER)
WAIT = PHASES.index(Phase.WAIT)
EVAL = PHASES.index(Phase.EVAL)
CHECKPOINT = PHASES.index(Phase.CHECKPOINT)
OTHER = PHASES.index(Phase.OTHER)
STARTUP = PHASES.index(Phase.STARTUP)
EXIT = PHASES.index(Phase.EXIT)
FETCH = len(PHASES)  # Fetching the batch in hand.
WORK = FETCH + 1  # Working on the batch in hand.
GAP = WORK + 1  # No batch in hand: `forward` if a backward pass comes next, else `other`.
PARKED = GAP + 1  # A FETCH and a WORK for each source of batches that no backward pass has claimed.
MAX_PARKED = 8  # Sources within one step. Any more share the last pair.
COUNT = PARKED + 2 * MAX_PARKED

STEP_PHASE_COUNT = len(STEP_PHASES)
# The phase that a rank shows while a bucket fills.
SHOWN_AS = (*range(len(PHASES)), DATA, FORWARD, OTHER)
