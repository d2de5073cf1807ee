"""Lightning under its own launcher, with a callback from the package `uploader`, which the test installs."""

import lightning
import torch
from support import training
from uploader import Upload


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = training.Layer(0.02)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=200, callbacks=[Upload()], **quiet)
trainer.fit(Model(), training.loader(1000))
