"""Measures the CPU time of profiling the Conformer example on one core, as ratios to an unprofiled step."""

import os
import runpy
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch

from rankwatch.base.node_folder import NodeFolder
from rankwatch.profiling.capture_files import CaptureFiles
from rankwatch.profiling.window import Window
from rankwatch.schema.profile import DEFAULT_STEPS, ProfileOrder

ROUNDS = 3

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
    with tempfile.TemporaryDirectory() as path:
        files = CaptureFiles()
        stopping = timed(window.stop)
        copying = timed(lambda: files.save(NodeFolder(Path(path)), window.take_recording(0, ()), 0))
        before = os.times().children_user
        files.wait()
    return plain, median(recorded) / plain, stopping, copying, os.times().children_user - before


step()
before = psutil.Process().memory_info().rss
plain, recorded, stopping, copying, building = map(median, zip(*(one_round() for _ in range(ROUNDS)), strict=True))
print(f"plain step {plain * 1e3:.0f} ms, recorded step {recorded:.2f}x")
print(f"pause {(stopping + copying) / plain:.1f}x: {stopping:.2f} s to stop torch's profiler, {copying:.2f} s to copy")
print(f"then {building:.2f} s in another process")
print(f"resident memory grew by {(psutil.Process().memory_info().rss - before) / 2**20:.0f} MiB")
