"""Every phase has a planted cost. Rank 1's data is slower, so the others wait. Saves what each really took."""

import io
import sys
import time
from collections import Counter

import torch
import torch.distributed as dist
from support import training
from support.training import CostlySGD, Layer, loader, sleep
from torch.nn.parallel import DistributedDataParallel

import rankwatch

STEPS = 60


class SlowFile(io.BytesIO):
    def write(self, data):
        if not self.tell():
            sleep("checkpoint", 0.06)
        return super().write(data)


rankwatch.init()
rank = training.join()
model = torch.nn.Sequential(Layer(0.005, 0.010), Layer(0.005, 0.010))
if sys.argv[1] == "fsdp":
    from torch.distributed.fsdp import fully_shard

    for module in (*model, model):
        fully_shard(module)
else:
    model = DistributedDataParallel(model)
optimizer = CostlySGD(model.parameters(), 0.006)
ended = {}
first_layer = getattr(model, "module", model)[0]
first_layer.linear.register_full_backward_hook(lambda *_: ended.update(backward=time.monotonic()))
truth = Counter()
dist.barrier()  # Or the rank that imported sooner would wait for the other in its first step.
started = time.monotonic()
for step, batch in enumerate(loader(STEPS, 0.025 if rank == 1 else 0.005, seed=rank), 1):
    fetched = time.monotonic()
    loss = model(batch.requires_grad_()).sum()
    computed = time.monotonic()
    loss.backward()
    reduced = time.monotonic()
    truth.update(forward=computed - fetched, backward=ended["backward"] - computed, wait=reduced - ended["backward"])
    sleep("other", 0.008)
    optimizer.step()
    if step % 10 == 5:
        torch.save({"step": step}, SlowFile())
        with torch.no_grad():
            list(loader(3, 0.02, lambda _phase, seconds: sleep("eval", seconds)))
training.save(f"rank-{rank}", {"seconds": time.monotonic() - started, **training.slept, **truth})
training.hold("end")
dist.destroy_process_group()
