"""Spends most of each step in the section `rollout`, and counts three `episodes`, as a hook would."""

import time

import torch
from support import training

import rankwatch
from rankwatch import api
from rankwatch.schema.measurements import measurement_index

rankwatch.init()
model = training.Layer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(10):
    with rankwatch.section("rollout"):
        time.sleep(0.03)
    api._probe.context.timeline.clock.counts[measurement_index("episodes")] += 3
    training.train_step(model, optimizer, torch.randn(4, training.WIDTH))
training.hold("end")
