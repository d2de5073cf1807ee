"""The script uploads its checkpoints itself, in a section. The cure uploads from a thread."""

import threading
import time

import torch
from support import training
from support.wasteful import CURED, timed

import rankwatch


def upload(_state):
    time.sleep(0.25)


rankwatch.init()
model = training.Layer(0.010, 0.020)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step, batch in timed(enumerate(training.loader(95), 1)):
    training.train_step(model, optimizer, batch)
    if step % 15 == 0:
        with rankwatch.section("checkpoint"):  # culprit
            thread = threading.Thread(target=upload, args=(model.state_dict(),))
            thread.start() if CURED else thread.run()
