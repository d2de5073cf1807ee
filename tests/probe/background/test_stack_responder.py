"""What a rank on the simulated GPU answers in a hang."""

import json
import os
import pickle
from dataclasses import asdict

import pytest
import torch
import torch.distributed as dist
from support.jobs import wait_for
from support.training import CostlySGD, Layer, loader, train_step

from rankwatch.base.node_folder import NodeFolder
from rankwatch.probe.background.stack_responder import StackResponder
from rankwatch.schema.rank import BlindSpot, Group
from rankwatch.schema.stack_request import STACK_REQUEST_FILE, StackRequest


@pytest.fixture
def ask(tmp_path, monkeypatch):
    monkeypatch.setattr(StackResponder, "_register_signal", lambda _: None)

    def ask(watched):
        folder = NodeFolder(tmp_path)
        responder = StackResponder(watched.context, folder, watched.context.new_hook("inquiries"))
        folder.write(STACK_REQUEST_FILE, json.dumps(asdict(StackRequest(id="1", hung=True))).encode())
        responder.listen()

        def answer():
            found = json.loads(folder.read(f"{os.getpid()}.account"))
            return found["is_whole"] and found

        return wait_for(answer, "the whole answer")

    return ask


def train(watched, steps):
    model = Layer(0.002, 0.004, watched.device.spend)
    optimizer = CostlySGD(model.parameters(), 0.008, watched.device.spend)
    for batch in loader(steps, 0.0, watched.spend):
        train_step(model, optimizer, batch)


@pytest.mark.parametrize("steps", [0, 3])
def test_the_answer_makes_no_context_on_gpu_0(watch, ask, monkeypatch, steps):
    watched = watch(gpu=True, index=3)
    dumps = []

    def dump():  # It queries the events of the collectives.
        dumps.append(watched.device.use_from_this_thread())
        return pickle.dumps({})

    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace", dump, raising=False)
    train(watched, steps)
    assert ask(watched)["device_waits"] is (False if steps else None)
    assert (len(dumps), watched.device.misuses) == (1, [])


def test_the_recorder_of_nccl2_is_read(watch, ask, monkeypatch):
    entry = {
        "process_group": ("0", "default_pg"),
        "collective_seq_id": 7,
        "profiling_name": "nccl2:all_reduce",
        "state": "scheduled",
        "time_created_ns": 1,
    }

    def dump(backend="gloo"):
        return pickle.dumps({"entries": [entry] if backend == "nccl2" else []})

    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace", dump, raising=False)
    watched = watch(gpu=True)
    watched.context.update_info(groups=(Group("0@0", 2),))
    assert [(call["name"], call["sequence"]) for call in ask(watched)["flight"]["pending"]] == [("all_reduce", 7)]


def test_a_gpu_that_is_stuck_in_an_overlap_is_waiting(world, watch, ask):
    watched = watch(gpu=True, world_size=2, nccl=True, single_queue=True, meet=lambda _number, _at: None)
    train(watched, 3)
    watched.device.item()
    first, _second = (dist.all_reduce(torch.zeros(1), async_op=True) for _ in range(2))
    first.wait()
    assert ask(watched)["device_waits"] is True


def test_a_gpu_whose_kernels_wait_for_peers_is_not_called_stuck(watch, ask):
    watched = watch(gpu=True)
    train(watched, 3)
    watched.context.report_blind_spot(BlindSpot.KERNEL_WAITS)
    assert ask(watched)["device_waits"] is True
