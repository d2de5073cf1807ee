"""Brings small tensors to the host without waiting for the device, and writes checks to the slot."""

from collections import deque
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

import torch

from rankwatch.probe import cuda
from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.checks import ENTRY, MAX_NAME_BYTES, RING_CHECKS, CheckLive, Topic
from rankwatch.schema.slot import CHECKS_AT

MAX_IN_FLIGHT = 1024  # A launch queue holds about as many kernels, so no more copies can be pending.
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def digest(*parts: object) -> int:
    """A hash of the parts. It is never 0, and is small enough for a double to hold exactly."""
    hashed = blake2b(digest_size=6)
    for part in parts:
        hashed.update(part if isinstance(part, bytes) else repr(part).encode())
    return int.from_bytes(hashed.digest(), "little") + 1


def is_readable(tensor: Any) -> bool:
    """Whether it is an ordinary dense tensor on the CPU or a CUDA device, which `Outbox.fetch` can copy."""
    if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return bool(tensor.is_cpu or tensor.is_cuda) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


class Outbox:
    def __init__(self, slot: SlotWriter) -> None:
        self._slot = slot
        self.in_flight: deque[tuple[list[Any], list[torch.Tensor], Callable[[list[torch.Tensor]], object]]] = deque()

    def fetch(self, tensors: Sequence[torch.Tensor], then: Callable[[list[torch.Tensor]], object]) -> None:
        """Call `then` with copies on the host: now, or from `poll`, and always in the order of asking."""
        if len(self.in_flight) >= MAX_IN_FLIGHT:
            return
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        events = []
        for index in {cuda.index_of(tensor) for tensor in tensors}:
            if index is not None:
                events.append(cuda.new_event(timing=False))
                events[-1].record(cuda.current_stream(index))
        self.in_flight.append((events, copies, then))
        if not events:
            self.poll()

    def poll(self) -> None:
        """Deliver the completed copies. Only the training thread may call this, and not during graph capture."""
        while self.in_flight and all(event.query() for event in self.in_flight[0][0]):
            _, copies, then = self.in_flight.popleft()
            then(copies)

    def write(self, topic: Topic, step: int, group: int, key: int, *values: float, name: str = "") -> None:
        """Append one check to the slot's ring, for the agent to send on."""
        live = self._slot.live
        written = int(live[CheckLive.WRITTEN])
        at = 8 * CHECKS_AT + written % RING_CHECKS * ENTRY.size
        text = name.encode(errors="replace")[-MAX_NAME_BYTES:]  # Parameters' names differ most at their ends.
        ENTRY.pack_into(live, at, topic, step, group, key, *(*values, 0.0, 0.0, 0.0, 0.0, 0.0)[:5], text)
        live[CheckLive.WRITTEN] = written + 1
