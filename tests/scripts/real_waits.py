"""Trains on NCCL with one GPU for each rank, and waits for other ranks in the way that its argument names."""

import os
import statistics
import sys
import time
from itertools import pairwise

import torch
import torch.distributed as dist
from support import training

import rankwatch

STEPS, TOKENS, EXPERTS = 40, 128, 8

mode = sys.argv[1]
rankwatch.init(ignore="not_learning")
gpu = 1 if mode == "stuck on GPU 1" else int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(gpu)
dist.init_process_group("nccl", device_id=torch.device("cuda", gpu))
rank = dist.get_rank()
spin = training.gpu_spinner()
torch.manual_seed(0)
model = training.Layer(0.020, 0.040, spin).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)  # No gradient is reduced, so the weights must not move.
batch = torch.randn(training.BATCH, training.WIDTH, device="cuda")
small, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
if mode == "asynchronous":
    large = torch.zeros(2**29, device="cuda")
elif mode == "symmetric memory":
    import torch.distributed._symmetric_memory as symmetric_memory

    shared = symmetric_memory.empty(1024, device="cuda")
    handle = symmetric_memory.rendezvous(shared, dist.group.WORLD)
elif mode == "deep_ep":
    import deep_ep

    buffer = deep_ep.Buffer(dist.group.WORLD, 2**28)
    tokens = torch.zeros(TOKENS, 4096, dtype=torch.bfloat16, device="cuda")
    choices = torch.rand(TOKENS, EXPERTS, device="cuda").topk(2).indices


def communicate():
    if mode == "side stream":  # As ZeRO-3 gathers. One rank has nothing to transfer, so a kernel stands for that.
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_reduce(small, async_op=True).wait()
            spin("wait", 0.030)
        with rankwatch.section("layer"):
            spin("forward", 0.020)
        torch.cuda.current_stream().wait_stream(side)
    elif mode == "asynchronous":  # As a tensor-parallel layer's backward pass.
        for _ in range(8):
            work = dist.all_reduce(large, async_op=True)
            spin("forward", 0.010)
            work.wait()
    elif mode == "many":
        for _ in range(5000):
            dist.all_reduce(small)
    elif mode == "symmetric memory":
        handle.barrier()
    elif mode == "deep_ep":
        by_rank, _, by_expert, is_in_rank, _ = buffer.get_dispatch_layout(choices, EXPERTS)
        buffer.dispatch(
            tokens, num_tokens_per_rank=by_rank, is_token_in_rank=is_in_rank, num_tokens_per_expert=by_expert
        )


late_seconds = 0.050 if mode in ("symmetric memory", "deep_ep") and rank == 1 else 0.0
ends = []
for _ in training.loader(3 * STEPS if mode == "deep_ep" else STEPS, late_seconds, seed=rank):
    communicate()
    training.train_step(model, optimizer, batch).item()
    ends.append(time.monotonic())
training.save(f"seconds-{rank}", statistics.median(b - a for a, b in pairwise(ends)))
if mode == "stuck on GPU 1":
    for _ in training.loader(1):
        spin("forward", 3600)
        training.train_step(model, optimizer, batch)
    training.hold("look")
    training.save("contexts", [torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
    training.hold("end")
dist.destroy_process_group()
