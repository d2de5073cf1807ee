"""Measures `rankwatch analyze` on large logs and traces, at one size and at ten times that size.

It counts CPU seconds, so that a busy machine changes little. Name shapes as arguments to run only those.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.logs import XID_79, crash, steps, trace, traceback, watchdog
from verdict import conclude

MAX_SECONDS_PER_GB, MAX_MB, MAX_GROWTH = 60, 300, 12


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def kernels(start):
    events = [
        ("kernel", "ncclKernel" if n % 9 == 0 else "gemm" * 40, start + n * 10, 12, {"grid": [1] * 60})
        for n in range(2000)
    ]
    return json.dumps(json.loads(trace(0, events))["traceEvents"])[1:-1] + ", "


CRASH = "\n" + text(crash())
# Each shape's start, a function that makes its filler, its end, and the kind and ranks of the right finding.
LOST = ["rank_lost", [2]]
SHAPES = {
    "training": (
        "",
        lambda n: text(f"[rank{i % 4}]: {line} lr 3e-4 tokens/s 91234" for i, line in enumerate(steps(9000, n + 1))),
        CRASH,
        LOST,
    ),
    "one_line": ("", lambda _: "loss " * 100_000, CRASH, LOST),
    "progress_bars": ("", lambda _: "\r 45%|████▌     | 45/100 [00:09<00:11,  4.98it/s]" * 9000, CRASH, LOST),
    "blank_lines": ("", lambda _: " \n" * 250_000, CRASH, LOST),
    "tracebacks": (
        "",
        lambda n: text(x for i in range(1000) for x in traceback(None, f"OSError: {n} {i}", n + i)),
        CRASH,
        LOST,
    ),
    "timeouts": ("", lambda n: text(x for i in range(1000) for x in watchdog((n * 1000 + i) % 16_384)), "", None),
    "xids": (
        "",
        lambda _: text(["[ 5.000000] NVRM: Xid (PCI:0000:3b:00): 13, Graphics Exception"] * 9000),
        XID_79,
        ["gpu_fault", []],
    ),
    "trace": ('{"traceEvents": [', lambda n: kernels(n * 20_000), '{"ph": "i"}]}', None),
}


def write(path, shape, size_bytes):
    start, filler, end, _ = SHAPES[shape]
    with path.open("wb") as file:
        file.write(start.encode())
        blocks = [filler(number).encode() for number in range(20)]
        for number in range(size_bytes // len(blocks[-1])):
            file.write(blocks[number % len(blocks)])
        file.write(end.encode())


def analyze(path):
    """Returns the command's output, its CPU seconds and its peak memory in MB."""
    command = [sys.executable, "-m", "rankwatch", "analyze", str(path), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    return output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=[*SHAPES, "bomb"])
    parser.add_argument("--megabytes", type=int, default=1000, help="the larger size")
    options, checks = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        for shape in options.shapes:
            if shape == "bomb":
                path.write_bytes(gzip.compress(b"step 1 loss 2.0\n" * (4 << 20)) * 1600)
                output, seconds, _ = analyze(path)
                print(f"{shape:<14} 100 GiB refused in {seconds:.1f} s", flush=True)
                checks["bomb: refused within 10 s"] = "more than the limit" in output and seconds < 10
                continue
            write(path, shape, options.megabytes * 100_000)
            _, small_seconds, _ = analyze(path)
            write(path, shape, options.megabytes * 1_000_000)
            output, seconds, megabytes = analyze(path)
            growth = seconds / small_seconds
            print(f"{shape:<14} {seconds:5.1f} s {megabytes:4.0f} MB, {growth:.1f} times a tenth's time", flush=True)
            found = [[finding["kind"], finding["ranks"]] for finding in json.loads(output)["findings"]]
            checks[f"{shape}: the right verdict, within the limits"] = (
                SHAPES[shape][3] in (None, *found)
                and seconds < MAX_SECONDS_PER_GB * options.megabytes / 1000
                and megabytes < MAX_MB
                and growth <= MAX_GROWTH
            )
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
