"""The job that `rankwatch demo` runs: a small transformer that learns to continue arithmetic sequences."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import rankwatch

VOCABULARY, LENGTH, WIDTH, BATCH = 64, 32, 64, 16
HEALTHY_SECONDS, FAULTY_SECONDS = 4.0, 14.0
SLOW_RANK = 1


class Sequences(Dataset[torch.Tensor]):
    read_seconds = 0.0

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        if self.read_seconds:
            time.sleep(self.read_seconds)  # Slow storage.
        return (index + (1 + index // VOCABULARY % 7) * torch.arange(LENGTH + 1)) % VOCABULARY


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.position = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=tokens.device)
        logits: torch.Tensor = self.head(self.layers(self.embedding(tokens) + self.position, mask, is_causal=True))
        return logits


def main() -> None:
    rankwatch.init(run=time.strftime("demo-%Y%m%d-%H%M%S"))
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if gpus > 1 else "gloo")  # NCCL refuses two ranks on one GPU.
    model = DistributedDataParallel(LanguageModel().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = Sequences()
    started_at, told = time.monotonic(), 0
    for step, tokens in enumerate(DataLoader(data, BATCH, sampler=DistributedSampler(data)), 1):
        tokens = tokens.to(device)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1:
            started_at = time.monotonic()
        clock = torch.tensor(time.monotonic() - started_at, device=device)
        dist.broadcast(clock, 0)  # Both ranks must stop at the same step.
        seconds = clock.item()
        if rank == 0 and seconds >= 4 * told:
            told += 1
            print(f"step {step:4}  loss {loss.item():.3f}", flush=True)
        if rank == SLOW_RANK and seconds > HEALTHY_SECONDS and not data.read_seconds:
            data.read_seconds = max(seconds / step / BATCH, 0.001)
            print(f"step {step:4}  rank {rank} starts to read its data slowly", flush=True)
        if seconds > HEALTHY_SECONDS + FAULTY_SECONDS:
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
