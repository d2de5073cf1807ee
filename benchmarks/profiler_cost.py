"""What a profile costs the Conformer example on one core, in CPU time and as ratios to a plain step."""

import runpy
import time
from pathlib import Path
from statistics import median

import torch

from rankwatch.profiling.window import Window
from rankwatch.schema.profile import DEFAULT_STEPS, ProfileOrder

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


plain = median(timed(step) for _ in range(9))
window = Window(ProfileOrder(id=1, after_step=0, steps=DEFAULT_STEPS, ranks=(0,)), None, lambda f: f, lambda: None)
window.start(0, [])
recorded = []
for number in range(1, DEFAULT_STEPS + 1):
    recorded.append(timed(step))
    window.end_step(number)
reading = timed(window.stop) + timed(lambda: window.capture(0, ()))
after = median(timed(step) for _ in range(9))
print(
    f"plain step {plain * 1e3:.0f} ms; recorded step {median(recorded) / plain:.2f}x; step after {after / plain:.2f}x"
)
print(f"reading {DEFAULT_STEPS} steps {reading:.1f} s, {reading / plain:.0f}x")
