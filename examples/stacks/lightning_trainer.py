"""Lightning, whose optimizer's step encloses forward and backward. It runs under torchrun, or its own launcher:

python examples/stacks/lightning_trainer.py
"""

import lightning
import torch
import toy
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

import rankwatch

RANKS = torch.cuda.device_count() or 2

rankwatch.init()


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = toy.model()

    def training_step(self, batch, _index):
        return mse_loss(self.model(batch[0]), batch[1])

    def validation_step(self, batch, _index):
        self.log("held_out_loss", mse_loss(self.model(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(
    devices=RANKS, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(
    Module(),
    DataLoader(toy.Samples(toy.STEPS // 2 * toy.BATCH * RANKS), toy.BATCH, shuffle=True),
    DataLoader(toy.Samples(10 * toy.BATCH), toy.BATCH),
)
