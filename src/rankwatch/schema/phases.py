"""What a rank can be doing."""

from enum import Enum


class Phase(str, Enum):
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    WAIT = "wait"
    EVAL = "eval"
    CHECKPOINT = "checkpoint"
    OTHER = "other"
    STARTUP = "startup"
    EXIT = "exit"


PHASES = tuple(Phase)
STEP_PHASES = PHASES[: PHASES.index(Phase.STARTUP)]
OWN_PHASES = (Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER, Phase.OTHER)

# What a rank can be waiting in. The slot holds an index into this, and 0 means that it isn't waiting.
OPERATIONS = (
    "",
    "a collective",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "gather",
    "gradient reduction",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "init_process_group",
)
