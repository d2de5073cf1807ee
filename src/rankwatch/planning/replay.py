"""Runs a block without keeping its activations, and runs it again when the backward pass needs one.

`torch.utils.checkpoint` takes one function, so it can't span blocks that the model's own loop calls. It also updates
batch norm's statistics twice. Here each call is recorded instead. If a call's input is the previous call's output, only
that fact is kept, and not the tensor. References point only backwards, from autograd's graph to a call and from there
to the previous call, so memory is freed as the backward pass proceeds.
"""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from rankwatch.planning.conditions import Conditions, version
from rankwatch.planning.nested import replace_tensors, tensors_in


class _ThreadState(threading.local):
    replaying = False
    open_call: Call | None = None  # The last call, while its segment has more to come.


thread = _ThreadState()


class _Filled(Exception):
    """Raised to end a replay early, once the last needed activation is recomputed."""


@dataclass(frozen=True, eq=False)
class _Input:
    """One input of a call: either a kept tensor, or a position among the previous call's outputs."""

    kept: Tensor | None = None
    version: int = 0
    requires_grad: bool = False
    position: int = 0


class _Activation:
    """What autograd holds in place of a saved tensor."""

    __slots__ = ("__weakref__", "call", "form", "tensor")

    def __init__(self, call: Call, tensor: Tensor) -> None:
        self.call = call
        self.form = _form(tensor)
        self.tensor: Tensor | None = None

    def get(self) -> Tensor:
        if self.tensor is None:
            self.call.replay()
        assert self.tensor is not None
        return self.tensor


def call_plainly(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module without recomputation. Its hooks run, since FSDP gathers the weights in a hook."""
    return type(module)._call_impl(module, *args, **kwargs)


class Call:
    """One recorded call of a block, which can be run again."""

    def __init__(self, name: str, module: nn.Module, *, continues: bool, copies_inputs: bool) -> None:
        self._name = name
        self._module = module
        self._copies_inputs = copies_inputs
        last, thread.open_call = thread.open_call, None
        self._before = last if continues and last is not None and last._weights_are_in_place() else None
        self._activations: list[weakref.ref[_Activation]] = []
        self._outputs: list[tuple[weakref.ref[Tensor], int]] = []
        self._weights: list[tuple[nn.Module, str, int]] = []

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, ends_segment: bool) -> Any:
        tensors: list[Tensor] = []
        linked = False

        def note(tensor: Tensor) -> _Input:
            nonlocal linked
            tensors.append(tensor)
            noted = self._note_input(tensor)
            linked |= noted.kept is None
            return noted

        self._arguments = replace_tensors((args, kwargs), note)
        if not linked:
            self._before = None
        self._conditions = Conditions(self._module, tensors)
        tensors.clear()
        with saved_tensors_hooks(self._pack, _Activation.get):
            result = call_plainly(self._module, *args, **kwargs)
        self._conditions.drop_unused()
        if not ends_segment:
            self._stay_open(result)
        return result

    def _stay_open(self, result: Any) -> None:
        self._outputs = [(weakref.ref(tensor), version(tensor)) for tensor in tensors_in(result)]
        self._weights = [
            (module, name, id(weight))
            for module in self._module.modules()
            for name, weight in module._parameters.items()
        ]
        thread.open_call = self

    def replay(self) -> None:
        """Fill the activations of this call, and of those before it in its segment."""
        outer, thread.replaying = thread.replaying, True
        try:
            outputs: list[Tensor] = []
            for call in reversed(self._segment()):
                outputs = call._run_again(outputs, is_last=call is self)
        finally:
            thread.replaying = outer

    def _segment(self) -> list[Call]:
        calls = [self]
        while (before := calls[-1]._before) is not None:
            calls.append(before)
        return calls

    def _weights_are_in_place(self) -> bool:
        """Whether the segment's modules still have the weights that they ran with.

        They don't once an enclosing FSDP unit has ended, since it gathers them again only for its own backward pass.
        """
        return all(
            id(module._parameters.get(name)) == weight
            for call in self._segment()
            for module, name, weight in call._weights
        )

    def _note_input(self, tensor: Tensor) -> _Input:
        for position, (output, output_version) in enumerate(self._before._outputs if self._before else ()):
            if output() is tensor and version(tensor) == output_version:
                return _Input(position=position)
        kept = tensor.detach().clone() if self._copies_inputs else tensor.detach()
        return _Input(kept, version(kept), tensor.requires_grad)

    def _pack(self, tensor: Tensor) -> _Activation:
        activation = _Activation(self, tensor)
        self._activations.append(weakref.ref(activation))
        return activation

    def _run_again(self, outputs_before: list[Tensor], is_last: bool) -> list[Tensor]:
        filled = 0

        def restore(noted: _Input) -> Tensor:
            if noted.kept is None:
                return outputs_before[noted.position]
            if version(noted.kept) != noted.version:
                raise self._failure("its input was changed in place, which it wasn't when the plan was made")
            tensor = noted.kept.detach().requires_grad_(noted.requires_grad)
            return tensor.clone() if self._copies_inputs else tensor

        def fill(tensor: Tensor) -> Tensor:
            nonlocal filled
            if filled == len(self._activations):
                raise self._failure("it saved more tensors the second time")
            tensor = tensor.detach()
            if (activation := self._activations[filled]()) is not None:
                if activation.form != _form(tensor):
                    raise self._failure(f"it saved {activation.form} the first time, and {_form(tensor)} the second")
                activation.tensor = tensor
            filled += 1
            if is_last and filled == len(self._activations):
                raise _Filled
            return tensor

        outputs = []
        with torch.enable_grad(), self._conditions.restored(), suppress(_Filled):
            args, kwargs = replace_tensors(self._arguments, restore, of=_Input)
            outputs_before.clear()
            with saved_tensors_hooks(fill, lambda tensor: tensor):
                outputs = tensors_in(call_plainly(self._module, *args, **kwargs))
        if filled < len(self._activations):
            raise self._failure("it saved fewer tensors the second time")
        return outputs

    def _failure(self, reason: str) -> RuntimeError:
        return RuntimeError(f"rankwatch can't recompute {self._name} ({type(self._module).__name__}): {reason}")


def _form(tensor: Tensor) -> tuple[object, ...]:
    return (tensor.dtype,) if tensor.is_nested else (tensor.dtype, *tensor.shape)
