"""The job that `rankwatch demo` runs: a small transformer that learns to continue arithmetic sequences."""

import itertools
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import rankwatch

VOCABULARY, LENGTH, WIDTH, BATCH = 64, 32, 64, 16
FAULTY_RANK = 1
HEALTHY_SECONDS = 4.0
KEPT_CRASH_SECONDS = 30.0  # Under --keep, the crash comes late enough to leave time to open the page.
# The least time to run on after the fault begins.
LEAST_SECONDS = {"straggler": 14.0, "healthy": 8.0, "advice": 12.0, "advice-taken": 8.0}
MOST_SECONDS = 90.0  # The job ends this long after the fault begins, even with no verdict.
AFTERMATH_SECONDS = 2.0  # How long the job runs on after its verdict.
LEAK_BYTES = 2 << 30  # Leaked over `MOST_SECONDS`, but never more than a quarter of the free memory.
STORIES = {
    "straggler": "starts to read its data slowly",
    "hang": "waits for a lock that nobody releases",
    "crash": "meets a corrupt sample",
    "lr-mismatch": "halves its learning rate, and tells nobody",
    "leak": "starts to keep all that it reads",
}
FOLDER = Path(__file__).parent
# The two wastes of `advice`. Reading takes too little of a step to be the finding `input_bound`.
READ_SECONDS, POST_SECONDS = 0.0007, 0.025
POST_EVERY_STEPS = {"advice": 1, "advice-taken": 50}


class Sequences(Dataset[torch.Tensor]):
    def __init__(self) -> None:
        self.read_seconds = 0.0
        self.corrupt = False
        self.lock = threading.Lock()

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        self.lock.acquire()  # Shared with a thread that refreshes the index.
        self.lock.release()
        if self.corrupt:
            (FOLDER / "crashed").touch()
            raise ValueError(f"sample {index} has a bad checksum")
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


class Schedule:
    """Decides when the fault begins and when the job ends."""

    def __init__(self, fault: str, mode: str, parent: str) -> None:
        self.fault, self._keep, self._parent = fault, mode == "keep", int(parent)
        self.onset_seconds = KEPT_CRASH_SECONDS if self._keep and fault == "crash" else HEALTHY_SECONDS
        self.started_at = time.monotonic()
        self._verdict_seconds = float("inf")

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started_at

    def is_over(self) -> bool:
        if (FOLDER / "stop").exists() or not psutil.pid_exists(self._parent):
            return True
        faulty = self.seconds - self.onset_seconds
        if self.fault not in STORIES or (FOLDER / "verdict").exists():
            self._verdict_seconds = min(self._verdict_seconds, faulty)
        enough = max(LEAST_SECONDS.get(self.fault, 0.0), self._verdict_seconds + AFTERMATH_SECONDS)
        return not self._keep and faulty > min(enough, MOST_SECONDS)

    def release_at_the_end(self, lock: threading.Lock) -> None:
        while not self.is_over():
            time.sleep(0.2)
        lock.release()


def plant(schedule: Schedule, data: Sequences, optimizer: torch.optim.Optimizer, step: int) -> None:
    print(f"step {step:4}  rank {FAULTY_RANK} {STORIES[schedule.fault]}\n", end="", flush=True)
    if schedule.fault == "straggler":
        data.read_seconds = max(schedule.seconds / step / BATCH, 0.001)
    elif schedule.fault == "hang":
        data.lock.acquire()
        threading.Thread(target=schedule.release_at_the_end, args=(data.lock,), daemon=True).start()
    elif schedule.fault == "crash":
        data.corrupt = True
    elif schedule.fault == "lr-mismatch":
        optimizer.param_groups[0]["lr"] /= 2


def main() -> None:
    schedule = Schedule(*sys.argv[1:])
    rankwatch.init(run=time.strftime("demo-%Y%m%d-%H%M%S"))
    rank, gpus = int(os.environ["RANK"]), torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    # NCCL refuses two ranks on one GPU.
    dist.init_process_group("nccl" if gpus > 1 else "gloo", timeout=timedelta(days=1))
    model = DistributedDataParallel(LanguageModel().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    data = Sequences()
    sampler: DistributedSampler[int] = DistributedSampler(data)
    post_every = POST_EVERY_STEPS.get(schedule.fault)
    data.read_seconds = READ_SECONDS if post_every else 0.0
    loader = DataLoader(data, BATCH, sampler=sampler)
    if schedule.fault == "advice-taken":  # The worker is forked, since the data set's lock can't be pickled.
        loader = DataLoader(data, BATCH, sampler=sampler, num_workers=1, multiprocessing_context="fork")
    leak_bytes, kept, kept_bytes = min(LEAK_BYTES, psutil.virtual_memory().available // 4), [], 0
    step, told, planted = 0, 0, False
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for tokens in loader:
            tokens = tokens.to(device)
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (step := step + 1) == 1:
                schedule.started_at = time.monotonic()
            if post_every and step % post_every == 0:
                time.sleep(POST_SECONDS)  # Post the loss to a dashboard.
            over = torch.tensor(int(schedule.is_over()), device=device)
            dist.all_reduce(over)  # Both ranks must stop at the same step.
            if over.item():
                dist.destroy_process_group()
                return
            if rank == 0 and schedule.seconds >= 4 * told:
                told = int(schedule.seconds // 4) + 1
                print(f"step {step:4}  loss {loss.item():.3f}\n", end="", flush=True)  # One write, so ranks don't mix.
            if (
                rank == FAULTY_RANK
                and schedule.fault in STORIES
                and schedule.seconds > schedule.onset_seconds
                and not planted
            ):
                planted = True
                plant(schedule, data, optimizer, step)
            due = int(leak_bytes * min((schedule.seconds - schedule.onset_seconds) / MOST_SECONDS, 1))
            if planted and schedule.fault == "leak" and due > kept_bytes:
                kept.append(b"x" * (due - kept_bytes))
                kept_bytes = due


if __name__ == "__main__":
    main()
