"""Train a small model under torchrun, plant a fault, and show the verdict."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

FAULTS = ("straggler",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fault", metavar="FAULT", nargs="?", default=FAULTS[0], choices=FAULTS, help="%(choices)s")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.schema.settings import read_settings

    read_settings({}, os.environ)  # A bad one is a line here, and a traceback from each rank there.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | dict(os.environ)
    print("Training a small language model on two ranks. One of them will turn slow.", flush=True)
    with tempfile.TemporaryDirectory(prefix="rankwatch-demo-") as folder:
        # Lines in an installed package are never blamed, so the script runs from a copy.
        script = shutil.copy(Path(__file__).with_name("demo_job.py"), Path(folder, "train.py"))
        return _relay([*torchrun, "--nproc-per-node=2", str(script), options.fault], environment)


def _relay(command: list[str], environment: dict[str, str]) -> int:
    """Through a pipe, so that this ends only when the monitor has had its last word."""
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        for text in job.stdout or ():
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    return job.returncode
