"""Measures what rankwatch adds to the step of a GPU-bound transformer, by launching it with rankwatch off and on."""

import sys
import tempfile
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.jobs import Jobs

LAUNCHES = 3

with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
    times = [
        [jobs.python("real_transformer", "scaler", RANKWATCH_DISABLE=off).finish().saved("seconds") for off in (1, 0)]
        for _ in range(LAUNCHES)
    ]
for off, on in times:
    print(f"off {off * 1e3:.3f} ms, on {on * 1e3:.3f} ms")
print(f"ratio {median(on / off for off, on in times):.4f}")
