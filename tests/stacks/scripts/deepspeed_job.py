"""A small language model under the ZeRO stage that the argument names. It saves what DeepSpeed itself counted."""

import sys

import deepspeed
import torch
from support import training
from torch import nn
from torch.utils.data import DataLoader

STEPS, ACCUMULATION, BATCH, LENGTH, VOCABULARY = 30, 3, 4, 12, 50


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, training.WIDTH)
        self.layer = training.Layer(0.005, 0.010)
        self.norm = nn.LayerNorm(training.WIDTH)
        self.head = nn.Linear(training.WIDTH, VOCABULARY)

    def forward(self, tokens):
        logits = self.head(self.norm(self.layer(self.embedding(tokens))))
        return nn.functional.cross_entropy(logits.transpose(1, 2), tokens.roll(-1, 1))


def batches(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(torch.randint(VOCABULARY, (count * BATCH, LENGTH), generator=generator), batch_size=BATCH)


def evaluate():
    with torch.no_grad():
        for tokens in batches(10, seed=99):
            engine(tokens)


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would have to be compiled.
torch.manual_seed(0)
model = Model()
groups = [
    {"params": [*model.norm.parameters()], "lr": 0.03},
    {"params": [*model.embedding.parameters()], "lr": 0.02},
    {"params": [*model.layer.parameters(), *model.head.parameters()], "lr": 0.01},
]
config = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    # In stage 3, the last group is split into several sub-groups.
    "zero_optimization": {"stage": int(sys.argv[-1]), "sub_group_size": 100, "reduce_bucket_size": 10_000},
}
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.Adam(groups),
    lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
    config=config,
)
evaluate()
for number, tokens in enumerate(batches(STEPS * ACCUMULATION, seed=engine.global_rank), 1):
    rates = engine.get_lr()
    engine.backward(engine(tokens))
    engine.step()
    if number == 10 * ACCUMULATION:
        evaluate()
if engine.global_rank == 0:
    training.save("engine", {"steps": engine.global_steps, "samples": engine.global_samples, "rates": rates})
torch.distributed.destroy_process_group()
