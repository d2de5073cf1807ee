"""Faults that a rank can see by itself, with no other rank to compare with."""

from enum import Enum

from rankwatch.base.records import Record


class Cause(str, Enum):
    """Each value is the `cause` of a finding."""

    ZERO_RATE = "zero_rate"
    SKIPPED_STEPS = "skipped_steps"
    STALE_OPTIMIZER = "stale_optimizer"
    STALE_BATCH = "stale_batch"


class Symptom(Record, kw_only=True):
    """It is a part of the rank's description for as long as the fault lasts, so no field changes meanwhile."""

    cause: Cause
    since_step: int  # The first step at which the rank saw it.
    found_step: int  # The step by which it had lasted long enough.
    optimizer: str = ""  # The name of its class.
    count: int = 0  # Updates that were skipped, or parameters that get gradients and no update.
    parameter: str = ""  # One of those parameters.
    is_partial: bool = False  # Other weights do change.
    rate: float = 0.0
    highest_rate: float = 0.0  # Of the whole attempt.
    loss_scale: float | None = None  # None without a `GradScaler`.
    in_loader: bool = False  # The loader itself gives the same batch, and not only the loop.
