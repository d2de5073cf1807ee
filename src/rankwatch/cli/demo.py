"""Train a small model under torchrun, plant a fault, and show the verdict."""

import argparse
import os
import subprocess
import sys

FAULTS = ("straggler",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("fault", metavar="FAULT", nargs="?", default=FAULTS[0], choices=FAULTS, help="%(choices)s")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.schema.settings import read_settings

    read_settings({}, os.environ)  # A bad one is a line here, and a traceback from each rank there.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | dict(os.environ)
    print("Training a small language model on two ranks. One of them will turn slow.", flush=True)
    # The console is relayed, so that this command ends only when the monitor has had its last word.
    with subprocess.Popen(
        [*torchrun, "--nproc-per-node=2", "-m", "rankwatch.cli.demo_job", options.fault],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as job:
        for text in job.stdout or ():
            sys.stdout.buffer.write(text)
            sys.stdout.flush()
    return job.returncode
