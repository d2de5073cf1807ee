"""Runs a forward and a backward pass on fake tensors, and records each module's inputs, outputs and saved tensors."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import _disable_current_modes

from rankwatch.base.text import printable
from rankwatch.planning import blocks
from rankwatch.planning.conditions import version
from rankwatch.planning.errors import PlanError, layer
from rankwatch.planning.fakes import Fakes
from rankwatch.planning.meter import NEEDS_VALUES, NEVER, Meter, Storage
from rankwatch.planning.nested import tensors_in
from rankwatch.planning.replay import call_plainly

_LISTED_SHAPES = 4  # More would not fit on the error's line.


@dataclass(eq=False)
class Visit:
    """One call of a module. Times are counted in operators run."""

    name: str
    kind: str
    turn: int
    start: int
    end: int = NEVER
    inputs: list[tuple[Storage, int]] = field(default_factory=list)  # With a number that stands for the tensor.
    outputs: dict[int, Storage] = field(default_factory=dict)
    children: list[Visit] = field(default_factory=list)


@dataclass(eq=False)
class Save:
    """A tensor that autograd saved for the backward pass, with when it was saved and released."""

    storage: Storage
    at: int
    released: int = NEVER


@dataclass(frozen=True)
class Trace:
    root: Visit
    turns: dict[str, int]
    saves: list[Save]
    meter: Meter
    backward_start: int
    has_cache: bool


def record(fakes: Fakes) -> Trace:
    """Trace one step. Saved tensors are freed at once, so the trace shows how long each would live if recomputed."""
    recorder = _Recorder(fakes)
    for name, module in fakes.model.named_modules():
        vars(module)["_call_impl"] = partial(recorder.visit, name, module)
    with _faking(fakes, recorder.meter):
        with saved_tensors_hooks(recorder.pack, recorder.unpack):
            output = _forward(fakes)
        backward_start = recorder.meter.now
        recorder.is_forward = False
        _backward(output)
    has_cache = getattr(output, "past_key_values", None) is not None
    return Trace(recorder.top.children[0], recorder.turns, recorder.saves, recorder.meter, backward_start, has_cache)


def peak_bytes(fakes: Fakes, segments: tuple[blocks.Segment, ...]) -> int:
    """The peak memory of a fake step with the segments applied. It runs the same code as real training."""
    blocks.install(fakes.model, segments)
    meter = Meter(fakes.tensors)
    with _faking(fakes, meter):
        _backward(_forward(fakes))
    return meter.peak_bytes


class _Stub:
    """Replaces a saved tensor. It keeps only the shape, strides, dtype and device, from which a fake is remade."""

    def __init__(self, tensor: Tensor, save: Save, meter: Meter) -> None:
        self.remake = partial(
            torch.empty_strided, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        self._save = save
        self._meter = meter

    def __del__(self) -> None:
        self._save.released = self._meter.now


class _Recorder:
    def __init__(self, fakes: Fakes) -> None:
        self.meter = Meter(fakes.tensors)
        self.top = Visit("", "", 0, 0)
        self.turns: dict[str, int] = {}
        self.saves: list[Save] = []
        self.is_forward = True
        self._mode = fakes.mode
        self._stack = [self.top]
        self._numbers: dict[tuple[int, int], tuple[weakref.ref[Tensor], int]] = {}
        self._count = 0

    def visit(self, name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_forward:  # The model's own checkpointing is running the module again.
            return call_plainly(module, *args, **kwargs)
        visit = Visit(name, type(module).__name__, self.turns.get(name, 0), self.meter.now)
        self.turns[name] = visit.turn + 1
        visit.inputs = [(self.meter.storage(tensor), self._number(tensor)) for tensor in tensors_in((args, kwargs))]
        self._stack[-1].children.append(visit)
        self._stack.append(visit)
        try:
            result = call_plainly(module, *args, **kwargs)
        except PlanError:
            raise
        except Exception as error:
            raise PlanError(_explain(visit, module, tensors_in((args, kwargs)), error)) from error
        finally:
            self._stack.pop()
            visit.end = self.meter.now
        visit.outputs = {self._number(tensor): self.meter.storage(tensor) for tensor in tensors_in(result)}
        return result

    def pack(self, tensor: Tensor) -> _Stub | Tensor:
        if tensor.layout != torch.strided:
            return tensor
        # An operator saves its inputs before it runs and its outputs after. Either way the time is within its module.
        current = self._stack[-1]
        at = max(self.meter.now - 1, current.children[-1].end if current.children else current.start)
        self.saves.append(Save(self.meter.storage(tensor), at))
        return _Stub(tensor, self.saves[-1], self.meter)

    def unpack(self, stub: _Stub | Tensor) -> Tensor:
        if isinstance(stub, Tensor):
            return stub
        with _disable_current_modes(), self._mode:
            tensor: Tensor = stub.remake()
        self.meter.storage(tensor)  # The original's memory is counted already.
        return tensor

    def _number(self, tensor: Tensor) -> int:
        """A number that identifies a tensor for as long as it lives and is not changed in place."""
        key = id(tensor), version(tensor)
        if key not in self._numbers or self._numbers[key][0]() is not tensor:
            self._count += 1
            self._numbers[key] = weakref.ref(tensor), self._count
        return self._numbers[key][1]


@contextmanager
def _faking(fakes: Fakes, meter: Meter) -> Iterator[None]:
    log = logging.getLogger("torch._subclasses.fake_tensor")  # It would print a traceback for each bad input.
    with ExitStack() as stack:
        stack.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True
        devices = {tensor.device for tensor in fakes.tensors if tensor.is_cuda and torch.cuda.is_initialized()}
        stack.enter_context(torch.random.fork_rng(devices))
        torch.default_generator.manual_seed(0)  # A model that skips layers at random skips the same in each run.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.clear_autocast_cache)
        with fakes.mode, meter:
            yield


def _forward(fakes: Fakes) -> Any:
    output = fakes.model(*fakes.args, **fakes.kwargs)
    torch.clear_autocast_cache()
    return output


def _backward(output: Any) -> None:
    """Run the backward pass from the model's loss, or if it returns none, from one as large as cross entropy."""
    tensors = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    if not tensors:
        raise PlanError("no output of the model needs a gradient, so it has no backward pass to plan")
    losses = [tensor for tensor in tensors if tensor.dim() == 0]
    cached = set(map(id, tensors_in(getattr(output, "past_key_values", None))))
    try:
        with torch.autocast(tensors[0].device.type, enabled=False):
            roots = [tensor.real.log_softmax(-1).mean() for tensor in losses or tensors if id(tensor) not in cached]
            torch.autograd.backward(roots)
    except Exception as error:
        raise PlanError(f"the backward pass failed on fake tensors: {_first_line(error)}") from error


def _explain(visit: Visit, module: nn.Module, inputs: list[Tensor], error: Exception) -> str:
    where = printable(layer(visit.name, visit.kind))
    shapes = ", ".join(map(_shape, inputs[:_LISTED_SHAPES])) + ", …" * (len(inputs) > _LISTED_SHAPES)
    if isinstance(error, NEEDS_VALUES):
        return f"{where} depends on a tensor's values ({error.func}), and a plan is made from shapes alone"
    weight = module._parameters.get("weight")
    has = f", with a weight of {_shape(weight)}," if weight is not None else ""
    return f"{where}{has} can't take {shapes or 'these inputs'}: {_first_line(error)}"


def _shape(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _first_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0]) or type(error).__name__
