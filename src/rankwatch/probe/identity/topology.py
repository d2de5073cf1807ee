"""Learns which ranks do the same work, and which share their batches."""

import hashlib
from dataclasses import dataclass, field

import torch

MAX_TRANSFERS = 4  # Enough to tell a pipeline's first, middle and last stages apart.


@dataclass
class Topology:
    """What the parallel wrappers, the optimizer and the first step's transfers have shown."""

    replicas: int | None = None  # The size of the largest data-parallel group.
    stage: int | None = None  # The first pipeline stage on this rank.
    shards: int = 1  # How many ranks share a batch. It is used when no data-parallel wrapper has set `replicas`.
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    transfers: list[str] = field(default_factory=list)

    def see_parameters(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # A DTensor's shape is the whole tensor's, so its shards agree. Flat shards of FSDP1 and ZeRO don't, and
        # they are all one-dimensional.
        self.shapes = [tuple(parameter.shape) for parameter in parameters if parameter.dim() > 1]
        meshes = [getattr(parameter, "device_mesh", None) for parameter in parameters]
        self.shards = max((mesh.size() for mesh in meshes if mesh is not None), default=1)

    def see_transfer(self, operation: str) -> None:
        """Record the order of sends and receives, which tells the stages of a hand-written pipeline apart.

        The first stage begins by sending. A middle stage and the last differ in how they alternate.
        """
        if len(self.transfers) < MAX_TRANSFERS and self.transfers[-1:] != [operation]:
            self.transfers.append(operation)

    def role(self, world_size: int) -> str:
        """A label that is the same on ranks that do the same work. It is empty in plain data parallelism."""
        if self.stage is not None:
            return f"stage {self.stage}"
        if self.replicas == world_size:
            return ""
        digest = hashlib.sha256(repr((self.shapes, self.transfers)).encode()).hexdigest()[:6]
        return f"stage {digest}" if self.transfers else f"model {digest}"
