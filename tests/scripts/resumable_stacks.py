"""Trains 30 steps with a framework's own checkpointing, whose last save is after step 24. Run again, it resumes."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import rankwatch

STEPS, SAVE_EVERY = 30, 12

rankwatch.init()
stack, folder = sys.argv[1], Path(sys.argv[2])
resumes = folder.exists()
torch.manual_seed(0)
samples = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(8 * SAVE_EVERY, 8)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 10, 1))


def trainer():
    from transformers import Trainer, TrainingArguments

    options = {"max_steps": STEPS, "save_steps": SAVE_EVERY, "warmup_steps": 10, "per_device_train_batch_size": 5}
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[], **options)
    Trainer(Model(), arguments, train_dataset=samples).train(str(folder / "checkpoint-24") if resumes else None)


def lightning():
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [{"scheduler": warm_up(optimizer), "interval": "step"}]

    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1)
    runner = Trainer(max_steps=STEPS, callbacks=[saver], logger=False, enable_progress_bar=False, accelerator="cpu")
    runner.fit(Module(), DataLoader(samples, 8), ckpt_path=folder / "step=24.ckpt" if resumes else None)


def fsdp():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    model = fully_shard(Model(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler, saving = warm_up(optimizer), None

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict()}

    if resumes:
        dcp.load(saved := state(), checkpoint_id=folder / "24")
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
    savers = torch.distributed.new_group()
    for step in range(24 * resumes + 1, STEPS + 1):
        x = torch.randn(8, 8, generator=torch.Generator().manual_seed(2 * step + torch.distributed.get_rank()))
        model(x, x.sum(1, keepdim=True))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % SAVE_EVERY == 0:
            saving and saving.result()
            saving = dcp.async_save(state(), checkpoint_id=folder / str(step), process_group=savers)
    saving and saving.result()
    torch.distributed.destroy_process_group()


globals()[stack]()
