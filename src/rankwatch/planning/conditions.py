"""Saves and restores the state that a block's result depends on: random state, autocast, train mode and buffers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_CPU = torch.device("cpu")
_last_random_states: dict[torch.device, bytes] = {}


class Conditions:
    """The state just before a block runs.

    With it the block can run again, to the same result and with no side effect.
    """

    def __init__(self, block: nn.Module, inputs: list[Tensor]) -> None:
        self._modes = [(module, module.training) for module in block.modules()]
        devices = {_CPU, *(tensor.device for tensor in inputs), *(weight.device for weight in block.parameters())}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {device.type for device in devices}
            if torch.amp.is_autocast_available(kind)
        ]
        self._random = {device: _random_state(device) for device in devices if _has_generator(device)}
        self._buffers = [
            (module, name, buffer, version(buffer), buffer.detach().clone())
            for module, _ in self._modes
            for name, buffer in module._buffers.items()
            if buffer is not None
        ]

    def drop_unused(self) -> None:
        """Free the copies of buffers that are constant. Call it once the block has run."""
        # Batch norm's kernels and `.data` change a buffer without raising its version. So only large tables of whole
        # numbers, such as masks and quantized weights, are trusted to be constant.
        self._buffers = [
            (module, name, buffer, before, old)
            for module, name, buffer, before, old in self._buffers
            if buffer.is_floating_point()
            or buffer.dim() <= 1
            or version(buffer) != before
            or module._buffers.get(name) is not buffer
        ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the saved state in place for the `with` block, and the current state back afterwards."""
        with ExitStack() as stack:
            for module, training in self._modes:
                stack.callback(_refill, vars(module), dict(vars(module)))
                stack.callback(_refill, module._buffers, dict(module._buffers))
                vars(module)["training"] = training
            for module, name, _, _, old in self._buffers:
                module._buffers[name] = old.clone()
            for device, state in self._random.items():
                stack.callback(_set_random_state, device, _random_state(device))
                _set_random_state(device, state)
            for kind, dtype, enabled in self._autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield


def version(tensor: Tensor) -> int:
    """The tensor's version counter, which rises with each in-place change."""
    return 0 if tensor.is_inference() else int(tensor._version)


def _refill(attributes: dict[str, Any], old: dict[str, Any]) -> None:
    attributes.update(old)
    for name in attributes.keys() - old.keys():
        del attributes[name]


def _has_generator(device: torch.device) -> bool:
    """Whether the device's random state can be read without creating a context, as on a GPU with only fake tensors."""
    return device == _CPU or getattr(getattr(torch, device.type, None), "is_initialized", bool)()


def _random_state(device: torch.device) -> bytes:
    """The device's random state. An unchanged state is shared between blocks, since the CPU's takes 5 kB."""
    with torch._C._DisableTorchDispatch():
        tensor = torch.get_rng_state() if device == _CPU else torch.get_device_module(device).get_rng_state(device)
        state = tensor.numpy().tobytes()
    if _last_random_states.get(device) != state:
        _last_random_states[device] = state
        return state
    return _last_random_states[device]


def _set_random_state(device: torch.device, state: bytes) -> None:
    with torch._C._DisableTorchDispatch():
        tensor = torch.frombuffer(bytearray(state), dtype=torch.uint8)
        if device == _CPU:
            torch.set_rng_state(tensor)
        else:
            torch.get_device_module(device).set_rng_state(tensor, device)
