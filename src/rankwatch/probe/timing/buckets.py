"""The buckets that the clock charges time to.

The first buckets are the phases, in the order of `PHASES`. The rest hold time whose phase is only known later. For
example, work on a batch is `forward` if a backward pass follows, and `eval` if none does.
"""

from rankwatch.schema.phases import PHASES, STEP_PHASES, Phase

# The phases that hooks refer to. One that only `section()` sets needs no line here.
DATA = PHASES.index(Phase.DATA)
GENERATE = PHASES.index(Phase.GENERATE)
FORWARD = PHASES.index(Phase.FORWARD)
BACKWARD = PHASES.index(Phase.BACKWARD)
OPTIMIZER = PHASES.index(Phase.OPTIMIZER)
WAIT = PHASES.index(Phase.WAIT)
OVERLAP = PHASES.index(Phase.OVERLAP)
EVAL = PHASES.index(Phase.EVAL)
CHECKPOINT = PHASES.index(Phase.CHECKPOINT)
OTHER = PHASES.index(Phase.OTHER)
STARTUP = PHASES.index(Phase.STARTUP)
EXIT = PHASES.index(Phase.EXIT)
FETCH = len(PHASES)  # Fetching the current batch.
WORK = FETCH + 1  # Working on the current batch.
GAP = WORK + 1  # There is no current batch. This becomes `forward` if a backward pass comes next, and else `other`.
MAKING = GAP + 1  # In the script's statements that make a batch. This becomes `data` when the step ends.
ROLLOUT = MAKING + 1  # Generating text. This becomes `generate` if the current batch trains, and else `eval`.
MAX_PARKED = 8  # Few steps use more loaders. Any more share the last one's buckets.
PARKED_ROLLOUT = ROLLOUT + 1  # The first of a ROLLOUT bucket for each pair below.
# From here on, a FETCH and a WORK bucket for each loader whose batches no backward pass has followed yet.
PARKED = PARKED_ROLLOUT + MAX_PARKED
COUNT = PARKED + 2 * MAX_PARKED

STEP_PHASE_COUNT = len(STEP_PHASES)
# The phase that a rank shows while a bucket fills.
SHOWN_AS = (*range(len(PHASES)), DATA, FORWARD, OTHER, DATA, GENERATE)
