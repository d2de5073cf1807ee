"""A Conformer-style speech encoder with a CTC loss, profiled by layer. The model has no annotation.

torchrun --standalone --nproc-per-node=2 examples/conformer.py
rankwatch profile --steps 20                 # while it runs
rankwatch profile --show --filter self_attn  # during or after it
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import rankwatch

MELS, SYMBOLS, HEADS, KERNEL = 80, 32, 4, 15


class Utterances(Dataset):
    """Random data in the shape of log-mel frames, each with a transcript."""

    def __init__(self, count, frames):
        self.count, self.frames = count, frames

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        random = torch.Generator().manual_seed(index)
        transcript = torch.randint(1, SYMBOLS, (self.frames // 16,), generator=random)
        return torch.randn(self.frames, MELS, generator=random), transcript


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.down(nn.functional.silu(self.up(self.norm(x))))


class Convolution(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.gate = nn.Conv1d(width, 2 * width, 1)
        self.depthwise = nn.Conv1d(width, width, KERNEL, padding="same", groups=width)
        self.batch_norm = nn.BatchNorm1d(width)
        self.mix = nn.Conv1d(width, width, 1)

    def forward(self, x):
        x = nn.functional.glu(self.gate(self.norm(x).transpose(1, 2)), dim=1)
        return self.mix(nn.functional.silu(self.batch_norm(self.depthwise(x)))).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.feed_in = FeedForward(width)
        self.attn_norm = nn.LayerNorm(width)
        self.self_attn = nn.MultiheadAttention(width, HEADS, batch_first=True)
        self.conv = Convolution(width)
        self.feed_out = FeedForward(width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        x = x + self.feed_in(x) / 2
        normed = self.attn_norm(x)
        x = x + self.self_attn(normed, normed, normed, need_weights=False)[0]
        x = x + self.conv(x)
        return self.norm(x + self.feed_out(x) / 2)


class Encoder(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.subsample = nn.Conv1d(MELS, width, 4, stride=4)
        self.layers = nn.ModuleList(Block(width) for _ in range(layers))

    def forward(self, frames):
        x = self.subsample(frames.transpose(1, 2)).transpose(1, 2)
        for layer in self.layers:
            x = layer(x)
        return x


class Recogniser(nn.Module):
    def __init__(self, layers, width):
        super().__init__()
        self.encoder, self.head = Encoder(layers, width), nn.Linear(width, SYMBOLS)

    def forward(self, frames):
        return self.head(self.encoder(frames)).log_softmax(dim=-1)


@rankwatch.section("ctc_loss")
def ctc_loss(scores, transcripts):
    size, frames, _ = scores.shape
    return nn.functional.ctc_loss(scores.transpose(0, 1), transcripts, [frames] * size, [transcripts.shape[1]] * size)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("steps", 300), ("layers", 12), ("width", 64), ("frames", 128), ("batch", 4)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    rankwatch.init(profile_every=100)

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")

    data = Utterances(options.steps * options.batch * dist.get_world_size(), options.frames)
    loader = DataLoader(data, batch_size=options.batch, sampler=DistributedSampler(data))
    model = DistributedDataParallel(Recogniser(options.layers, options.width).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step, (frames, transcripts) in enumerate(loader, 1):
        loss = ctc_loss(model(frames.to(device)), transcripts.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 50 == 0 and dist.get_rank() == 0:
            print(f"step {step}  loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
