"""Reads the loss, the gradient norm and logged values, without waiting for the device.

A value on a GPU is copied to the host in the background, and written once a later call finds the copy complete.
"""

from collections.abc import Callable
from numbers import Real
from threading import get_ident
from typing import Any

import torch

from rankwatch.probe import cuda
from rankwatch.probe.checks.fingerprints import local_part
from rankwatch.probe.checks.outbox import Outbox, is_readable
from rankwatch.probe.context import HookContext
from rankwatch.probe.figures.step_loss import Factors, Pass, calling_site, loss_of
from rankwatch.probe.figures.writer import FigureWriter
from rankwatch.probe.timing.buckets import DATA, OPTIMIZER
from rankwatch.probe.timing.strides import next_multiple, stride_for
from rankwatch.schema.figures import BUILT_IN, GRADIENT_NORM, LOSS, MAX_NAME_BYTES, MAX_VALUES

# Short steps are read only this often, since a reading takes some hundred microseconds.
SHORT_STEP_SECONDS, SHORT_STEPS_APART_SECONDS = 0.02, 0.25
RANK_STEPS_PER_SECOND = 4096  # A larger job reads fewer steps, so that the hub's work stays the same.
STEPS_PER_STRIDE = 16  # The stride is at most the steps so far over this, so that a short run has a whole curve.
MAX_PASSES = 1024  # A script with more passes in a step has no steps that the probe can see.
_LOSS, _GRADIENT_NORM = BUILT_IN.index(LOSS), BUILT_IN.index(GRADIENT_NORM)


class Figures:
    """The figures of one process. A fork replaces it."""

    def __init__(self, context: HookContext) -> None:
        self._context, self._timeline = context, context.timeline
        self._writer, self._outbox, self._factors = FigureWriter(context.slot), Outbox(context.slot), Factors()
        self._passes: list[Pass] = []
        self._optimizer_seconds = 0.0  # The rank's total, as of the last pass.
        self._scaler: Any = None  # The `GradScaler` that has scaled a loss since the last pass.
        self._norm: Any = None
        self._is_pipeline = False
        self._read_step, self._read_at = 0, 0.0

    @property
    def is_due(self) -> bool:
        """Whether the step under way is one whose loss and gradient norm are read."""
        return self._timeline.steps + 1 >= self._timeline.figures_at

    def see_backward(self, loss: Any) -> None:
        if not self._is_pipeline:
            self._see_loss(loss)

    def see_pipeline_loss(self, loss: Any) -> None:
        """Take a micro-batch's loss from the schedule, since zero-bubble schedules never call `backward` on it."""
        self._is_pipeline = True
        if self.is_due and getattr(loss, "grad_fn", None) is not None:
            self._see_loss(loss)

    def see_scaling(self, scaler: Any) -> None:
        if self.is_due and scaler.is_enabled():
            self._scaler = scaler

    def see_scaler_update(self) -> None:
        """Make the next pass start afresh. If the scaler skipped the optimizer, the step has not ended."""
        self._optimizer_seconds = -1.0

    def see_norm(self, norm: Any) -> None:
        if self.is_due and not cuda.is_capturing():
            self._norm = norm

    def end_step(self) -> None:
        """Write the figures of a step that was due, and choose the next one."""
        step, passes, norm, writer = self._timeline.steps, self._passes, _scalar(self._norm, whole=True), self._writer
        self._passes, self._norm = [], None
        self.poll()

        def write_loss() -> None:
            if (loss := loss_of(passes)) is not None:
                writer.write(_LOSS, step, loss)

        if 0 < len(passes) < MAX_PASSES:
            self._read([], write_loss)
        if norm is not None:
            self._read([norm], lambda value: writer.write(_GRADIENT_NORM, step, value))
        self._choose_next(step, self._timeline.clock.at)

    def log(self, numbers: dict[str, Any]) -> None:
        timeline, writer = self._timeline, self._writer
        # After the optimizer, and until work on the next batch begins, a value belongs to the step that has just ended.
        step = timeline.steps + (timeline.passed_backward or timeline.batches.source is not None)
        for name, value in numbers.items():
            if value is None or (index := writer.indices.get(name) or self._add_name(name)) is None:
                continue
            if type(value) is float:
                writer.write(index, step, value)
            elif (problem := self._log_other(index, step, value)) is not None:
                self._context.say_once(f"bad-value-{index}", f"rankwatch.log() ignores {name}, which is {problem}.")
        if self._outbox.in_flight:
            self.poll()

    def poll(self) -> None:
        """Write the values whose copies have arrived."""
        if self._outbox.in_flight and get_ident() == self._timeline.thread and not cuda.is_capturing():
            self._outbox.poll()

    def _see_loss(self, root: Any) -> None:
        scaler, self._scaler = self._scaler, None
        if (loss := _scalar(root)) is None or cuda.is_capturing():
            return
        seconds = self._timeline.clock.seconds
        if seconds[OPTIMIZER] != self._optimizer_seconds:  # The earlier passes were for another optimizer.
            self._optimizer_seconds, self._passes = seconds[OPTIMIZER], []
        if len(self._passes) == MAX_PASSES:
            return
        this = Pass(calling_site(), seconds[DATA])
        self._passes.append(this)
        scale = _scalar(getattr(scaler, "_scale", None))
        self._factors.read(root, this, by_grad_scaler=scale is not None)

        def take(value: float, scaled_by: float = this.scale) -> None:
            this.value, this.scale = value, scaled_by

        self.poll()
        # Both are read at once, because scripts all-reduce the loss in place, and the scaler changes its scale so.
        self._read([loss] if scale is None else [loss, scale], take)

    def _read(self, tensors: list[torch.Tensor], then: Callable[..., object]) -> None:
        """Call `then` with the tensors' values, after every earlier read is complete."""
        if not self._outbox.in_flight and all(cuda.index_of(tensor) is None for tensor in tensors):
            then(*map(_value, tensors))
        else:
            self._outbox.fetch([tensor.detach() for tensor in tensors], lambda copies: then(*map(_value, copies)))

    def _choose_next(self, step: int, at: float) -> None:
        step_seconds = (at - self._read_at) / max(step - self._read_step, 1)
        seconds = SHORT_STEPS_APART_SECONDS if step_seconds < SHORT_STEP_SECONDS else 0.0
        seconds = max(seconds, self._context.info.world_size / RANK_STEPS_PER_SECOND)
        stride = stride_for(seconds, step_seconds, step / STEPS_PER_STRIDE)
        self._read_step, self._read_at, self._writer.stride = step, at, stride
        self._timeline.figures_at = next_multiple(step, stride)

    def _add_name(self, name: str) -> int | None:
        if not (name and name.isprintable()) or len(name.encode()) > MAX_NAME_BYTES:
            problem = f"a name must be 1 to {MAX_NAME_BYTES} bytes of printable text"
            self._context.say_once("bad-value-name", f"rankwatch.log() ignores {name[:40]!r}: {problem}.")
            return None
        if (index := self._writer.add_name(name)) is None:
            problem = f"rankwatch.log() takes at most {MAX_VALUES} names"
            self._context.say_once("many-values", f"{problem}, so it ignores {name} and any later new one.")
        return index

    def _log_other(self, index: int, step: int, value: Any) -> str | None:
        """Log a value that isn't a float. Returns what is wrong with it, if it can't be logged."""
        write = self._writer.write
        if not isinstance(value, torch.Tensor):
            if hasattr(value, "__array_interface__") and getattr(value, "size", None) == 1:
                value = value.item()
            if not isinstance(value, Real) or (isinstance(value, int) and value.bit_length() > 1023):
                return f"a {type(value).__name__} that is not one real number"
            write(index, step, float(value))
        elif (tensor := _scalar(value)) is None:
            return f"not a dense tensor of one real number (its shape is {list(value.shape)}, on {value.device})"
        elif cuda.index_of(tensor) is None:
            write(index, step, _value(tensor))
        elif not self._timeline.is_training_flow():
            return "a GPU tensor that was passed from another thread than the one that trains"
        elif not cuda.is_capturing():
            self._read([tensor], lambda read: write(index, step, read))
        return None


def _scalar(tensor: Any, *, whole: bool = False) -> Any:
    """The plain tensor that holds this one's single real number, or None. A DTensor gives this rank's part.

    With `whole`, a DTensor gives None if a collective would be needed to complete it.
    """
    if tensor is None or (whole and not all(place.is_replicate() for place in getattr(tensor, "placements", ()))):
        return None
    tensor = local_part(tensor)
    return tensor if is_readable(tensor) and tensor.numel() == 1 and not tensor.is_complex() else None


def _value(tensor: torch.Tensor) -> float:
    """The number in a tensor on the host. Unlike `item`, `tolist` shows in no profile, and counts as no read-back."""
    value: Any = tensor.tolist()
    while type(value) is list:
        value = value[0]
    return float(value)
