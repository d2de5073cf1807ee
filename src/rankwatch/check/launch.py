"""Reads this rank's place in the allocation from the variables that torchrun sets."""

import os
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from rankwatch.base.errors import InputError
from rankwatch.schema.settings import read_settings

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_PORT")
SCONTROL_SECONDS = 2.0  # It only expands a list, and asks no server.


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node: int
    node_count: int
    store_port: int
    store_host: str
    hosts_store: bool  # Usually rank 0's torchrun does, and not the rank.
    prefix: str  # Of this check's keys in the store.
    name: str
    gpus: tuple[str, ...]

    @classmethod
    def of(cls, environ: Mapping[str, str]) -> "Launch":
        if not (all(environ.get(name, "").isdecimal() for name in _NUMBERS) and environ.get("MASTER_ADDR")):
            raise InputError("start the check with torchrun, as in: torchrun --nproc-per-node=gpu -m rankwatch.check")
        rank, world_size, local_rank, local_world_size, node, node_count, port = (int(environ[n]) for n in _NUMBERS)
        settings = read_settings({}, environ)
        return cls(
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            local_world_size=local_world_size,
            node=node,
            node_count=node_count,
            store_port=port,
            store_host=environ["MASTER_ADDR"],
            hosts_store=rank == 0 and environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            prefix=f"rankwatch/check/{environ.get('TORCHELASTIC_RUN_ID')}/{environ.get('TORCHELASTIC_RESTART_COUNT')}",
            name=settings.node or environ.get("SLURMD_NODENAME") or socket.gethostname(),
            gpus=settings.gpus,
        )

    def connect(self, timeout_seconds: float, *, may_host: bool = False) -> dist.Store:
        store = dist.TCPStore(
            self.store_host,
            self.store_port,
            is_master=may_host and self.hosts_store,
            timeout=timedelta(seconds=timeout_seconds),
            wait_for_workers=False,
        )
        return dist.PrefixStore(self.prefix, store)


def allocated_nodes() -> list[str]:
    """The names of the Slurm step's nodes, by which one that never answered can be named. Empty without Slurm."""
    if not (listed := os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")):
        return []
    command = ["scontrol", "show", "hostnames", listed]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=SCONTROL_SECONDS).stdout.split()
    except (OSError, subprocess.TimeoutExpired):
        return []
