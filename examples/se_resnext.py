"""Benchmarks an SE-ResNeXt under DDP: fed by its loader and by one fixed batch, without and with a recompute plan.

torchrun --standalone --nproc-per-node=2 examples/se_resnext.py
torchrun --standalone --nproc-per-node=8 examples/se_resnext.py --depth 152 --image 224 --batch 64 --steps 50
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import rankwatch

BLOCKS_BY_DEPTH = {14: (1, 1, 1, 1), 26: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
CLASSES = 1000
GROUPS = 32
SQUEEZE = 16


def convolve(inputs, outputs, kernel, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [convolution, nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    """A ResNeXt bottleneck with squeeze-and-excitation, which scales channels by their means over the image."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        inner = outputs // 2
        self.bottleneck = nn.Sequential(
            *convolve(inputs, inner, 1),
            nn.ReLU(inplace=True),
            *convolve(inner, inner, 3, stride, GROUPS),
            nn.ReLU(inplace=True),
            *convolve(inner, outputs, 1),
        )
        self.excite = nn.Sequential(
            nn.Linear(outputs, outputs // SQUEEZE), nn.ReLU(), nn.Linear(outputs // SQUEEZE, outputs), nn.Sigmoid()
        )
        self.shortcut = nn.Identity() if inputs == outputs else nn.Sequential(*convolve(inputs, outputs, 1, stride))

    def forward(self, x):
        y = self.bottleneck(x)
        return functional.relu(y * self.excite(y.mean((2, 3)))[:, :, None, None] + self.shortcut(x))


class SEResNeXt(nn.Module):
    def __init__(self, depth, width):
        super().__init__()
        self.stem = nn.Sequential(*convolve(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        self.stages = nn.Sequential()
        inputs = width
        for stage, blocks in enumerate(BLOCKS_BY_DEPTH[depth]):
            outputs = 4 * width << stage
            rest = (Block(outputs, outputs, 1) for _ in range(blocks - 1))
            self.stages.append(nn.Sequential(Block(inputs, outputs, 2 if stage else 1), *rest))
            inputs = outputs
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(inputs, CLASSES))

    def forward(self, images):
        return self.head(self.stages(self.stem(images)).mean((2, 3)))


class Photos(Dataset):
    """Random images of a photo's size, scaled down. Making them stands in for reading and decoding files."""

    def __init__(self, side):
        self.side = side

    def __len__(self):
        return 1_000_000

    def __getitem__(self, index):
        photo = torch.rand(1, 3, 375, 500, generator=torch.Generator().manual_seed(index))
        return functional.interpolate(photo, self.side, mode="bilinear", antialias=True)[0], index % CLASSES


def read_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--depth", type=int, choices=BLOCKS_BY_DEPTH, default=50)
    parser.add_argument("--width", type=int, choices=(16, 32, 64), default=64, help="the stem's channels")
    parser.add_argument("--image", type=int, default=96, help="an image's side, in pixels")
    parser.add_argument("--batch", type=int, default=8, help="images for each rank")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--budget", type=float, help="MiB of activations (default: the least)")
    if "LOCAL_RANK" not in os.environ:
        parser.parse_args()
        parser.error("launch this with torchrun")
    return parser.parse_args()


def main():
    options = read_options()
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    photos = Photos(options.image)
    loader = DataLoader(photos, options.batch, sampler=DistributedSampler(photos), num_workers=options.workers)
    model = DistributedDataParallel(SEResNeXt(options.depth, options.width).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(batch):
        images, labels = (tensor.to(device) for tensor in batch)
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def show(title, result):
        if dist.get_rank() == 0:
            print(f"{title}: {result}\n", flush=True)

    images = torch.empty(options.batch, 3, options.image, options.image, device=device)
    plan = rankwatch.plan_recompute(model, images, budget=options.budget and options.budget * 2**20)
    show("Plan", plan)
    show("Without the plan", rankwatch.benchmark(step, loader, steps=options.steps, warmup=options.warmup))
    plan.apply(model)
    show("With the plan", rankwatch.benchmark(step, loader, steps=options.steps, warmup=options.warmup))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
