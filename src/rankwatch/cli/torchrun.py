"""Launches the small jobs of `demo` and `doctor`, on this machine alone."""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path


def launch(
    script: str, folder: Path, ranks: int, arguments: list[str], environ: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Start a script of this package under torchrun.

    Its output is a pipe that closes only once the agent has printed the summary too. It has its own session, so Ctrl-C
    doesn't reach it.
    """
    # Findings never point to a line in an installed package, so the script runs from a copy.
    copy = shutil.copy(Path(__file__).with_name(script), folder / "train.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return subprocess.Popen(
        [*torchrun, f"--nproc-per-node={ranks}", str(copy), *arguments],
        env={"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **environ},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
