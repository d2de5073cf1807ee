"""Hugging Face Accelerate, with two accumulated batches a step and an evaluation.

torchrun --standalone --nproc-per-node=2 examples/stacks/hf_accelerate.py
"""

import torch
import toy
from accelerate import Accelerator
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import rankwatch

rankwatch.init()

accelerator = Accelerator(gradient_accumulation_steps=2, cpu=not torch.cuda.is_available())
model = toy.model()
model, optimizer, loader, held_out = accelerator.prepare(
    model,
    torch.optim.AdamW(model.parameters()),
    DataLoader(toy.Samples(2 * toy.STEPS * toy.BATCH * accelerator.num_processes), toy.BATCH, shuffle=True),
    DataLoader(toy.Samples(10 * toy.BATCH), toy.BATCH),
)
for number, (x, y) in enumerate(loader, 1):
    with accelerator.accumulate(model):
        accelerator.backward(mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    if number % 100 == 0:
        with torch.no_grad():
            losses = [accelerator.gather(mse_loss(model(x), y)[None]) for x, y in held_out]
        accelerator.print(f"batch {number}  held-out loss {torch.cat(losses).mean():.3f}")
accelerator.end_training()
