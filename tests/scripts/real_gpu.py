"""Trains on GPU 0 with kernels of known length, in the way that its argument names."""

import sys

import torch
import torch.distributed as dist
from support import training
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import rankwatch

mode = sys.argv[1]
rankwatch.init()
assert not torch.cuda.is_initialized(), "init() made a CUDA context"
torch.cuda.set_device(0)
dist.init_process_group("gloo" if mode == "gloo" else "nccl")
spin = training.gpu_spinner()
# Two processes take turns on one GPU, so with gloo the cost is on the host.
model = training.Layer(0.020, 0.040, training.sleep if mode == "gloo" else spin).cuda()
batch = torch.randn(training.BATCH, training.WIDTH, device="cuda")
if mode != "inference":
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.5, device="cuda"), capturable=True)

if mode == "graph":
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            training.train_step(model, optimizer, batch)
    torch.cuda.current_stream().wait_stream(side)
    optimizer.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        training.train_step(model, optimizer, batch)
    for _ in range(47):
        graph.replay()
        rankwatch.step()
elif mode == "engine":  # As Megatron does: a direct call of the engine, with a nested pass on autograd's thread.
    for _ in training.loader(50, 0.080):
        output = checkpoint(model, batch.requires_grad_(), use_reentrant=True)
        training.run_engine(output, torch.ones_like(output))
        optimizer.step()
        torch.cuda.synchronize()
elif mode == "in-backward":
    for parameter in model.parameters():
        own = torch.optim.SGD([parameter], lr=0.1)
        parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
    for _ in range(50):
        model(batch).sum().backward()
elif mode == "inference":
    with torch.inference_mode():
        for _ in training.loader(50):
            model(batch)
elif mode == "no-sync":
    training.train_step(model, optimizer, batch)
    torch.cuda.set_sync_debug_mode("error")
    for _ in range(49):
        training.train_step(model, optimizer, batch)
    torch.cuda.set_sync_debug_mode("default")
else:
    model = DistributedDataParallel(model)
    for _ in training.loader(150 if mode == "gloo" else 50, 0.030 * dist.get_rank(), seed=dist.get_rank()):
        training.train_step(model, optimizer, batch)
torch.cuda.synchronize()
training.save("uuid", str(torch.cuda.get_device_properties(0).uuid))
training.hold("end")
dist.destroy_process_group()
