"""Learns which ranks do the same work, and which share their batches."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

MAX_TRANSFERS = 4  # Later turns between sending and receiving only repeat these.


@dataclass
class Topology:
    """What the parallel wrappers, the optimizer and the first step's transfers have shown."""

    replicas: int | None = None  # The size of the largest data-parallel group.
    stage: int | None = None  # The first pipeline stage on this rank.
    shards: int = 1  # How many ranks share a batch. It is used when no data-parallel wrapper has set `replicas`.
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    transfers: list[str] = field(default_factory=list)
    sent_before_backward: bool | None = None  # None until the first backward pass.
    has_loss: bool = False  # Whether a backward pass has begun at a single number.

    def see_parameters(self, parameters: Sequence[torch.Tensor]) -> None:
        # A DTensor's shape is the whole tensor's, so its shards agree. Flat shards of FSDP1 and ZeRO don't, and
        # they are all one-dimensional.
        self.shapes = [tuple(parameter.shape) for parameter in parameters if parameter.dim() > 1]
        meshes = [getattr(parameter, "device_mesh", None) for parameter in parameters]
        self.shards = max((mesh.size() for mesh in meshes if mesh is not None), default=1)

    def see_transfer(self, operation: str) -> None:
        """Record the order of sends and receives. A pipeline's first stage is the one that begins by sending."""
        if len(self.transfers) < MAX_TRANSFERS and self.transfers[-1:] != [operation]:
            self.transfers.append(operation)

    def see_backward(self, gradient: torch.Tensor | None) -> None:
        """Record how a backward pass begins, given the gradient of its root.

        Under 1F1B the last stage receives and sends in the same order as a middle one. But it starts from a loss and
        not from a gradient that it received, and it does so before it has sent anything.
        """
        self.has_loss |= gradient is not None and gradient.numel() == 1
        if self.sent_before_backward is None:
            self.sent_before_backward = "send" in self.transfers

    def role(self, world_size: int) -> str:
        """A label that is the same on ranks that do the same work. It is empty in plain data parallelism."""
        if self.stage is not None:
            return f"stage {self.stage}"
        if self.replicas == world_size:
            return ""
        position = [*self.transfers, self.sent_before_backward, self.has_loss] if self.transfers else []
        digest = hashlib.sha256(repr((self.shapes, position)).encode()).hexdigest()[:6]
        return f"stage {digest}" if self.transfers else f"model {digest}"
