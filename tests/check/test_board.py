"""Ranks agree on the next stage through a real store, whichever of them is missing."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from rankwatch.base.errors import InputError
from rankwatch.check import board
from rankwatch.check.launch import Launch
from rankwatch.check.records import Arrival
from rankwatch.check.stages import first_plan

RANKS = 3


def arrive(port, rank, timeout_seconds):
    numbers = {"RANK": rank, "GROUP_RANK": rank, "WORLD_SIZE": RANKS, "GROUP_WORLD_SIZE": RANKS, "MASTER_PORT": port}
    environ = {name: str(value) for name, value in (numbers | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}).items()}
    launch = Launch.of(environ | {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": "True"})
    arrival = Arrival(rank=rank, node=rank, name=f"n{rank}", local_rank=0, local_world_size=1)
    own = board.Board(launch, timeout_seconds)
    return own.exchange(arrival, None, lambda known, new: first_plan(known, new, RANKS, RANKS, list))


def test_the_others_go_on_without_rank_0_and_it_follows_if_it_comes_late():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    with ThreadPoolExecutor() as threads:
        plans = list(threads.map(lambda rank: arrive(store.port, rank, 1.0), (1, 2)))
    assert plans[0].silent == {0}
    assert plans[0] == plans[1] == arrive(store.port, 0, 60.0)


def test_it_says_how_to_start_it():
    with pytest.raises(InputError, match="start the check with torchrun"):
        Launch.of({})
