"""Megatron Core's 1F1B schedule on the CPU. Each rank is a stage that has one flat parameter and recomputes."""

from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.enums import ModelType
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from support import training
from support.training import BATCH, WIDTH
from torch.utils.checkpoint import checkpoint

STEPS, MICROBATCHES, LENGTH = 30, 6, 2


class Stage(torch.nn.Module):
    model_type = ModelType.encoder_or_decoder

    def __init__(self, config: ModelParallelConfig):
        super().__init__()
        self.config, self.flat = config, torch.nn.Parameter(torch.randn(WIDTH * WIDTH) / WIDTH)
        self.received = None

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def compute(self, hidden):
        training.sleep("forward", 0.005)
        return (hidden @ self.flat.view(WIDTH, WIDTH)).tanh()

    def forward(self, batch):
        hidden = batch.repeat(LENGTH, 1, 1).requires_grad_() if self.received is None else self.received
        return checkpoint(self.compute, hidden, use_reentrant=True).clone()


def on_cpu(function):
    return lambda *size, **options: function(*size, **options | {"device": "cpu"})


def forward_step(batches, stage):
    return stage(next(batches)), lambda output: (output.square().mean(), {})


training.join()
parallel_state.initialize_model_parallel(pipeline_model_parallel_size=dist.get_world_size())
model = Stage(
    TransformerConfig(
        num_layers=dist.get_world_size(),
        hidden_size=WIDTH,
        num_attention_heads=1,
        pipeline_model_parallel_size=dist.get_world_size(),
        pipeline_dtype=torch.float32,
        deallocate_pipeline_outputs=True,
    )
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
source = iter(training.loader(STEPS * MICROBATCHES))
# Megatron puts its buffers on a GPU by name.
with (
    mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", synchronize=lambda: None),
    mock.patch("torch.zeros", on_cpu(torch.zeros)),
):
    for _ in range(STEPS):
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=source,
            model=model,
            num_microbatches=MICROBATCHES,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
