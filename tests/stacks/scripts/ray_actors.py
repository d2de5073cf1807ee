"""Two plain Ray actors that train with DDP, and that the driver kills one after the other once they are done."""

import tempfile
import time

import ray


@ray.remote
class Trainer:
    def train(self, rank, store):
        import torch

        torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        for _ in range(50):
            time.sleep(0.05)
            self.model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


with tempfile.TemporaryDirectory() as folder:
    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=80_000_000, _temp_dir=folder)
    actors = [Trainer.remote() for _ in range(2)]
    ray.get([actor.train.remote(rank, f"file://{folder}/store") for rank, actor in enumerate(actors)])
    ray.kill(actors[0])
    time.sleep(0.5)
    ray.shutdown()
