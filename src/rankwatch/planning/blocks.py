"""Applies a plan's segments to a model, and removes them. No module is wrapped or renamed."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from rankwatch.planning.errors import PlanError, layer
from rankwatch.planning.nested import uncompiled
from rankwatch.planning.replay import Call, call_plainly, thread


@dataclass(frozen=True)
class Block:
    """One call of a module in the forward pass."""

    name: str
    kind: str  # The module's class.
    turn: int = 0  # Which of the module's calls in a forward pass this is, from 0.
    turns: int = 1  # How often the module is called in a forward pass.
    copies_inputs: bool = False  # The model changes the inputs in place, so a copy must be kept.


Segment = tuple[Block, ...]  # Blocks that are recomputed together, from the first one's input.
_Role = tuple[Block, bool, bool]  # A block, whether it continues a segment, and whether it ends the segment.


def unwrap(model: object) -> nn.Module:
    """The model inside any DDP and `torch.compile` wrappers."""
    if not isinstance(model, nn.Module):
        raise PlanError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel):
        raise PlanError("nn.DataParallel copies the model for each step, and can't be planned. Use DDP.")
    inner = model.module if isinstance(model, DistributedDataParallel) else uncompiled(model)
    return model if inner is model else unwrap(inner)


def install(model: nn.Module, segments: tuple[Segment, ...]) -> None:
    modules = dict(_named_modules(model, "", set()))
    roles: dict[str, dict[int, _Role]] = defaultdict(dict)
    for segment in segments:
        for position, block in enumerate(segment):
            _check(block, modules.get(block.name))
            roles[block.name][block.turn] = block, position > 0, position == len(segment) - 1
    remove(model)
    for name, by_turn in roles.items():
        vars(modules[name])["_call_impl"] = _Recomputed(modules[name], by_turn)
    if any(block.turns > 1 for segment in segments for block in segment):
        model.register_forward_pre_hook(_restart_turns)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("_call_impl"), _Recomputed):
            del vars(module)["_call_impl"]
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _restart_turns]:
            del module._forward_pre_hooks[key]


class _Recomputed:
    """Replaces a module's `_call_impl`, so that recomputation includes the module's hooks, even ones added later."""

    def __init__(self, module: nn.Module, by_turn: dict[int, _Role]) -> None:
        self._module = module
        self._by_turn = by_turn
        self._turns = next(iter(by_turn.values()))[0].turns
        self.turn = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            # The compiler knows only torch's own checkpoint, which takes one block at a time.
            return checkpoint(lambda *given: call_plainly(self._module, *given, **kwargs), *args, use_reentrant=False)
        if thread.replaying:
            return call_plainly(self._module, *args, **kwargs)
        role = self._by_turn.get(self.turn)
        self.turn = (self.turn + 1) % self._turns
        if role is None or not torch.is_grad_enabled():
            return call_plainly(self._module, *args, **kwargs)
        block, continues, ends = role
        call = Call(block.name, self._module, continues=continues, copies_inputs=block.copies_inputs)
        return call.run(args, kwargs, ends_segment=ends)


def _restart_turns(model: nn.Module, _args: object) -> None:
    """Reset each module's count of calls before a forward pass, since the last one may have ended early."""
    if not torch.compiler.is_compiling():
        for module in model.modules():
            if isinstance(stand_in := vars(module).get("_call_impl"), _Recomputed):
                stand_in.turn = 0


def _named_modules(module: nn.Module, name: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """The modules by name, like `named_modules`, but without the `_orig_mod` level that `torch.compile` adds."""
    module = uncompiled(module)
    if module not in seen:
        seen.add(module)
        yield name, module
        for key, child in module.named_children():
            yield from _named_modules(child, f"{name}.{key}" if name else key, seen)


def _check(block: Block, module: nn.Module | None) -> None:
    # FSDP2 gives a module a subclass of its class.
    if module is None or block.kind not in [kind.__name__ for kind in type(module).__mro__]:
        raise PlanError(f"the plan is for another model: this one has no {layer(block.name, block.kind)}")
    if module._compiled_call_impl is not None:
        raise PlanError(f"{layer(block.name, block.kind)} is compiled in place. Apply the plan before `compile()`.")
