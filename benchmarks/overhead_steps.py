"""The training steps that overhead.py and gpu_step.py time.

Each builder returns the model, a function that trains on a batch, and one that makes a batch.
"""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss, scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

ALL_REDUCES = 500


def regression(model, width, device, before_update=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def train(x, y):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        before_update()
        optimizer.step()

    return model, train, lambda: (torch.randn(8, width, device=device), torch.randn(8, width, device=device))


def sharded(model, layers, device):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*layers, model):
        fully_shard(module, mesh=mesh)
    return model


def ddp(device):
    return regression(DistributedDataParallel(nn.Linear(8, 8, device=device)), 8, device)


def fsdp2(device):
    model = nn.Sequential(*(nn.Linear(32, 32, device=device) for _ in range(24)))
    return regression(sharded(model, list(model), device), 32, device)


def all_reduces(device, groups=1):
    for _ in range(groups - 1):
        dist.new_group()
    model, tensor = nn.Linear(8, 8, device=device), torch.zeros(8, device=device)

    def reduce():
        for _ in range(ALL_REDUCES):
            dist.all_reduce(tensor)
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)

    return regression(model, 8, device, reduce)


def many_tensors(device):
    class Branches(nn.ModuleList):
        def forward(self, x):
            return sum(branch(x) for branch in self) / len(self)

    model = Branches(nn.Linear(8, 8, device=device) for _ in range(2500))
    return regression(DistributedDataParallel(model), 8, device)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = width // 64
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        parts = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=2))
        x = x + self.out(scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, layers, width, words, positions):
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Parameter(torch.zeros(positions, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, words, bias=False)
        self.words.weight = self.head.weight

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.words(tokens) + self.positions)))


def gpt2(device, wrapper):
    """GPT-2 with 124 million parameters, in bfloat16. On a CPU it is a miniature, to show that the code runs."""
    on_gpu = device.type == "cuda"
    layers, width, words, positions = (12, 768, 50304, 1024) if on_gpu else (2, 64, 256, 32)
    model = Gpt(layers, width, words, positions).to(device)
    model = sharded(model, model.blocks, device) if wrapper == "fsdp2" else DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=on_gpu)
    if wrapper == "compile":
        model = torch.compile(model, backend="inductor" if on_gpu else "aot_eager")

    def train(tokens, targets):
        tokens, targets = (each.to(device, non_blocking=True) for each in (tokens, targets))
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            loss = cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def batch():
        text = torch.randint(words, (8, positions + 1))
        return tuple(part.pin_memory() if on_gpu else part for part in (text[:, :-1].clone(), text[:, 1:].clone()))

    return model, train, batch


STEPS = {
    "ddp": ddp,
    "fsdp2": fsdp2,
    "collectives": all_reduces,
    "groups": partial(all_reduces, groups=30),
    "tensors": many_tensors,
    **{f"gpt2-{wrapper}": partial(gpt2, wrapper=wrapper) for wrapper in ("ddp", "fsdp2", "compile")},
}
