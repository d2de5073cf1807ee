"""Copies a model and its inputs onto fake tensors, which have shapes and no data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.parameter import is_lazy

from rankwatch.planning import blocks
from rankwatch.planning.errors import PlanError, layer
from rankwatch.planning.nested import replace_tensors, tensors_in

_REAL_BYTES = 64 << 20  # Holds the token ids and masks of millions of tokens, and is no burden on any device.


@dataclass(frozen=True)
class Fakes:
    mode: FakeTensorMode
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]  # Every tensor that exists before the forward pass.

    def fresh(self) -> "Fakes":
        """A copy to run, since a forward pass may change the model and its inputs."""
        tensors: list[Tensor] = []

        def renew(tensor: Tensor) -> Tensor:
            tensors.append(tensor if isinstance(tensor, nn.Parameter) else tensor.clone())
            return tensors[-1]

        model, args, kwargs = replace_tensors((self.model, self.args, self.kwargs), renew, modules=True)
        return Fakes(self.mode, model, args, kwargs, tensors)


def stays_real(tensor: Tensor) -> bool:
    """Whether a tensor keeps its values in the fake run.

    Models branch on masks, lengths, counters and single random numbers, so integer tensors and scalars stay real.
    """
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.dim() == 0 and not tensor.requires_grad
    return tensor.layout == torch.strided and tensor.untyped_storage().nbytes() <= _REAL_BYTES


def make_fakes(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Fakes:
    _refuse_unfit(model)
    mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    given = [*tensors_in((args, kwargs)), *model.parameters()]
    device = next((tensor.device for tensor in given if not tensor.is_meta), torch.device("cpu"))
    tensors: list[Tensor] = []

    def convert(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise PlanError("sparse and nested tensors can't be planned")
        if stays_real(tensor) and not tensor.is_meta and not isinstance(tensor, FakeTensor):
            twin = tensor.detach().clone()
        else:
            place = device if tensor.is_meta else tensor.device
            with mode:
                twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=place)
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, tensor.requires_grad)
            if twin.requires_grad:
                twin.grad = torch.empty_like(twin)  # So that gradients aren't counted as activations.
        else:
            twin.requires_grad_(tensor.requires_grad)
        tensors.append(twin)
        return twin

    model, args, kwargs = replace_tensors((model, args, kwargs), convert, modules=True)
    blocks.remove(model)
    for module in model.modules():
        vars(module).pop("_compiled_call_impl", None)
    return Fakes(mode, model, args, kwargs, tensors)


def _refuse_unfit(model: nn.Module) -> None:
    """Raise `PlanError` if the model has a TorchScript, lazy or sharded module."""
    for name, module in model.named_modules():
        weights = list(module.parameters(recurse=False))
        if isinstance(module, torch.jit.ScriptModule):
            reason = "is TorchScript. Plan the Python model."
        elif any(map(is_lazy, weights)):
            reason = "is lazy, and has no shapes yet. Run the model once first."
        elif any(hasattr(weight, "placements") or hasattr(weight, "_is_flat_param") for weight in weights):
            reason = "is sharded. Plan the model before sharding it, on the meta device if it is too large."
        else:
            continue
        raise PlanError(f"{layer(name, type(module).__name__)} {reason}")
