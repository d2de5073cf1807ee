"""The checks of `rankwatch doctor` that need no job."""

import errno
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.gpus import GpuWatch
from rankwatch.base.errors import SettingError
from rankwatch.base.text import plural, size
from rankwatch.probe import native
from rankwatch.schema.settings import Address, read_settings, unknown_variables

OLDEST_TORCH = (2, 6)
NVML_SECONDS = 10.0  # With persistence mode off, the driver takes seconds to wake eight cards.
ROOMY_SHM_BYTES = 256 * 2**20  # Docker gives 64 MiB, which loader workers and NCCL soon fill.
# A program for py-spy to read. It lets its parent trace it with PR_SET_PTRACER, as a rank does for its agent, and then
# waits.
_SUBJECT = "import ctypes, os; ctypes.CDLL(None).prctl(0x59616D61, os.getppid(), 0, 0, 0); print(flush=True); input()"


class Grade(str, Enum):
    OK = "ok"
    NOTE = "note"  # Something is missing, and all that is measured is still right.
    FAIL = "FAIL"


@dataclass(frozen=True)
class Result:
    name: str
    grade: Grade
    found: str
    advice: str = ""


def check_settings(environ: Mapping[str, str]) -> Iterator[Result]:
    try:
        settings = read_settings({}, environ)
    except SettingError as error:
        yield Result("settings", Grade.FAIL, str(error), "Correct or unset it: `init()` would raise this.")
        return
    for warning in unknown_variables(environ):
        yield Result("settings", Grade.NOTE, warning, "Correct or unset it.")
    if settings.disable:
        yield Result("settings", Grade.NOTE, "`init()` does nothing", "Unset RANKWATCH_DISABLE.")
    yield check_port(settings.listen)


def check_port(address: Address) -> Result:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        socket.create_server((address.host, address.port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            advice = "A job takes the next free port, and says so. To choose one, set RANKWATCH_LISTEN."
            return Result("port", Grade.NOTE, f"{address} is taken", advice)
        advice = "Set RANKWATCH_LISTEN to an address of this machine, with a port above 1023."
        return Result("port", Grade.FAIL, f"can't listen on {address}: {error.strerror}", advice)
    return Result("port", Grade.OK, f"{address} is free")


def check_shared_memory(path: Path = Path("/dev/shm")) -> Result:
    advice = "Give it more room: `--shm-size=8g` in Docker, or an emptyDir with `medium: Memory` in Kubernetes."
    if not os.access(path, os.W_OK):
        return Result("/dev/shm", Grade.NOTE, "not writable, so slots go to the temporary folder", advice)
    if (free := shutil.disk_usage(path).free) < ROOMY_SHM_BYTES:
        return Result("/dev/shm", Grade.NOTE, f"only {size(free)} free, which loader workers may run out of", advice)
    return Result("/dev/shm", Grade.OK, f"{size(free)} free")


def check_py_spy() -> Result:
    without = "so findings will have no source line"
    if stacks.py_spy() is None:
        return Result("py-spy", Grade.FAIL, f"not installed, {without}", "pip install py-spy")
    with subprocess.Popen([sys.executable, "-c", _SUBJECT], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as subject:
        assert subject.stdout is not None
        subject.stdout.readline()
        readable = bool(stacks.main_frames(stacks.dump(subject.pid)))
        subject.kill()
    if readable:
        return Result("py-spy", Grade.OK, "may read a rank's stack")
    advice = (
        "Give a container the SYS_PTRACE capability. On a host, kernel.yama.ptrace_scope must be 0 or 1. "
        "On a new Python, upgrade py-spy."
    )
    return Result("py-spy", Grade.FAIL, f"can't read a process, {without}", advice)


def check_extension() -> Result:
    if native.IS_BUILT:
        return Result("C code", Grade.OK, "the probe's extension is built")
    advice = "Install a C compiler and Python's headers, and then reinstall rankwatch."
    return Result("C code", Grade.NOTE, "the probe's extension is missing, so steps and collectives cost more", advice)


def check_nvml(gpus: int) -> Result:
    watch, give_up_at = GpuWatch(), time.monotonic() + NVML_SECONDS
    while not ((cards := watch.latest()).readings or cards.problem) and time.monotonic() < give_up_at:
        time.sleep(0.05)
    if cards.readings:
        names = ", ".join(sorted({gpu.name or "unnamed" for gpu in cards.readings}))
        return Result("NVML", Grade.OK, f"{plural(len(cards.readings), 'GPU')}: {names}")
    found = f"no GPU readings, as {cards.problem or 'NVML does not answer'}"
    advice = "See that `nvidia-smi` works here. A container needs `utility` in NVIDIA_DRIVER_CAPABILITIES."
    return Result("NVML", Grade.FAIL, found, advice) if gpus else Result("NVML", Grade.NOTE, found)


def check_torch() -> tuple[list[Result], int]:
    """The results for torch, CUDA and NCCL, and the number of GPUs that torch can use."""
    try:
        import torch
        import torch.cuda.nccl
    except Exception as error:  # A broken install raises whatever its libraries do.
        return [Result("torch", Grade.FAIL, f"{type(error).__name__}: {error}", "pip install torch")], 0
    if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH or not torch.distributed.is_available():
        advice = "Install torch {}.{} or later, built with torch.distributed.".format(*OLDEST_TORCH)
        return [Result("torch", Grade.FAIL, f"{torch.__version__} won't do", advice)], 0
    results = [Result("torch", Grade.OK, f"{torch.__version__} on Python {sys.version.split()[0]}")]
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        results.append(Result("CUDA", Grade.OK, f"{torch.version.cuda}, with {plural(gpus, 'GPU')}"))
    elif torch.version.cuda is None:
        results.append(Result("CUDA", Grade.NOTE, "this torch is built without it", "For GPUs, install a CUDA build."))
    else:
        advice = "If this machine has one, check `nvidia-smi`, CUDA_VISIBLE_DEVICES and the container's `--gpus`."
        results.append(Result("CUDA", Grade.NOTE, f"{torch.version.cuda}, and torch can use no GPU", advice))
    if torch.distributed.is_nccl_available():
        results.append(Result("NCCL", Grade.OK, ".".join(map(str, torch.cuda.nccl.version()))))
    else:
        advice = "Install a CUDA build of torch for Linux, which has it." if gpus else ""
        results.append(Result("NCCL", Grade.NOTE, "this torch is built without it, so ranks use gloo", advice))
    return results, gpus
