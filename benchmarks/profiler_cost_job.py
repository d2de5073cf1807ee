"""The job of `profiler_cost.py`. It trains the Conformer example's model, and writes each step's times to a file."""

import json
import os
import runpy
import time
from pathlib import Path

import psutil
import torch

import rankwatch

rankwatch.init()
torch.set_num_threads(1)
example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "conformer.py"))
model = example["Recogniser"](layers=12, width=64)
optimizer = torch.optim.AdamW(model.parameters())
frames = torch.randn(4, 128, example["MELS"])
runs, process, steps, profiles = Path(os.environ["RANKWATCH_DIR"]), psutil.Process(), [], set()


def clocks():
    return time.monotonic(), time.thread_time(), time.process_time(), sum(os.times()[2:4])


before = clocks()
while not Path("stop").exists():
    optimizer.zero_grad()
    model(frames).sum().backward()
    optimizer.step()
    profiles.update(runs.glob("*/profile-step-*.json"))
    resident_bytes, after = process.memory_info().rss, clocks()
    steps.append([*(now - then for now, then in zip(after, before, strict=True)), len(profiles), resident_bytes])
    before = after
Path("steps.json").write_text(json.dumps(steps))
