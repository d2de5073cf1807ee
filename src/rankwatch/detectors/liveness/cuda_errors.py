"""What CUDA's errors mean, and what to do about them."""

import re

from rankwatch.schema.report import GpuReading

_GIB = 2**30
# Patterns and their advice. The first match wins. The texts come from cudaGetErrorString, torch, NCCL and cuBLAS.
_ADVICE = (
    (
        r"CUDA out of memory|CUDA error: out of memory|_STATUS_ALLOC_FAILED|Cuda failure.*out of memory",
        "The GPU is full. Lower the batch, or checkpoint activations. If much is reserved but unallocated, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If torch holds little, another process is on that GPU.",
    ),
    (
        r"invalid device ordinal|Duplicate GPU detected",
        "The rank has no GPU of its own. Call torch.cuda.set_device(LOCAL_RANK), and start no more ranks on a node "
        "than CUDA_VISIBLE_DEVICES has GPUs.",
    ),
    (
        r"re-initialize CUDA in forked|CUDA error: initialization error",
        "CUDA was used in a forked child. Keep GPU tensors out of the dataset, or start workers with spawn.",
    ),
    (
        r"No CUDA GPUs are available|no CUDA-capable device|no NVIDIA driver|driver .*(too old|insufficient)"
        r"|system not yet initialized|driver / cuda driver combination|busy or unavailable|CUDA unknown error"
        r"|CUDA driver initialization failed|not compiled with CUDA",
        "CUDA could not start. Check nvidia-smi on that node, that the job was given its GPUs, that the driver is new "
        "enough for this torch, and on NVSwitch nodes that the fabric manager is running.",
    ),
    (r"no kernel image is available", "This build of torch or of an extension has no code for this GPU. Install one."),
    (
        r"uncorrectable (ECC|NVLink) error|unspecified launch failure|launch timed out",
        "This is often the hardware. Look for an Xid in that node's dmesg, and exclude the node if it recurs there.",
    ),
    (
        r"device-side assert",
        "A kernel met a bad index, such as a label or a token past its table. The error surfaces later than its "
        "cause, so rerun with CUDA_LAUNCH_BLOCKING=1 for the true line.",
    ),
    (
        r"CUDA error|CUBLAS_STATUS_|CUDNN_STATUS_|unhandled cuda error",
        "A kernel failed, maybe at an earlier line: rerun with CUDA_LAUNCH_BLOCKING=1 for the true one. If it is "
        "always this GPU, suspect the hardware.",
    ),
)


def explain(error: str) -> str | None:
    """Advice for a CUDA error message, or None if it isn't a known one."""
    return next((advice for pattern, advice in _ADVICE if re.search(pattern, error)), None)


def readings(gpu: GpuReading) -> str:
    """A GPU's last memory use, temperature, power and throttling, as one line."""
    parts = []
    if gpu.memory_used_bytes is not None and gpu.memory_total_bytes:
        parts.append(f"{gpu.memory_used_bytes / _GIB:.1f} of {gpu.memory_total_bytes / _GIB:.1f} GiB used")
    if gpu.temperature_celsius is not None:
        parts.append(f"{gpu.temperature_celsius:.0f} °C")
    if gpu.power_watts is not None:
        parts.append(f"{gpu.power_watts:.0f} W")
    parts += gpu.slowed_by
    return (gpu.name or gpu.uuid) + (f", last read at {', '.join(parts)}" if parts else "")
