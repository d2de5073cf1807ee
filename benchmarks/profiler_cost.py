"""Measures the CPU time of profiling the Conformer example on one core, as ratios to an unprofiled step."""

import runpy
import time
from pathlib import Path
from statistics import median

import psutil
import torch

from rankwatch.profiling.window import Window
from rankwatch.schema.profile import DEFAULT_STEPS, ProfileOrder

ROUNDS = 5

torch.set_num_threads(1)
example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "conformer.py"))
model = example["Recogniser"](layers=12, width=64)
optimizer = torch.optim.AdamW(model.parameters())
frames = torch.randn(4, 128, example["MELS"])


def timed(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def step():
    optimizer.zero_grad()
    model(frames).sum().backward()
    optimizer.step()


def one_round():
    plain = median(timed(step) for _ in range(DEFAULT_STEPS))
    window = Window(ProfileOrder(id=1, after_step=0, steps=DEFAULT_STEPS, ranks=(0,)), None, lambda f: f, lambda: None)
    window.start(0, [])
    recorded = []
    for number in range(1, DEFAULT_STEPS + 1):
        recorded.append(timed(step))
        window.end_step(number)
    reading = timed(window.stop) + timed(lambda: window.capture(0, ()))
    return plain, median(recorded) / plain, reading / plain


step()
before = psutil.Process().memory_info().rss
plain, recorded, reading = zip(*(one_round() for _ in range(ROUNDS)), strict=True)
print(f"plain step {median(plain) * 1e3:.0f} ms, recorded step {median(recorded):.2f}x, reading {median(reading):.0f}x")
print(f"resident memory grew by {(psutil.Process().memory_info().rss - before) / 2**20:.0f} MiB")
