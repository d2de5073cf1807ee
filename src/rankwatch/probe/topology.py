"""Learns which ranks do the same work, and which share their batches."""

import hashlib
from dataclasses import dataclass

import torch


@dataclass
class Topology:
    """What the parallel wrappers have shown of themselves."""

    replicas: int | None = None  # The largest data-parallel group.
    stage: int | None = None  # The first pipeline stage on this rank.

    def role(self, optimizer: torch.optim.Optimizer, world_size: int) -> str:
        if self.stage is not None:
            return f"stage {self.stage}"
        if self.replicas == world_size:
            return ""
        # A DTensor's shape is the whole tensor's, so its shards agree. Flat shards of FSDP1 and ZeRO don't, and
        # they are all one-dimensional.
        shapes = [tuple(parameter.shape) for parameter in _parameters(optimizer) if parameter.dim() > 1]
        return "model " + hashlib.sha256(repr(shapes).encode()).hexdigest()[:8]

    def shards(self, optimizer: torch.optim.Optimizer) -> int:
        """How many ranks share a batch, where no data-parallel wrapper says how many don't."""
        meshes = [getattr(parameter, "device_mesh", None) for parameter in _parameters(optimizer)]
        return max((mesh.size() for mesh in meshes if mesh is not None), default=1)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
