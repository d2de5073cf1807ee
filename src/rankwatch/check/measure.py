"""The tests themselves: a matrix product on the rank's device, and all-reduces in a pair of nodes."""

import math
import platform
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from msgspec.structs import replace

from rankwatch.agent.collectors import gpus, nvml
from rankwatch.check.launch import Launch
from rankwatch.check.records import DeviceResult, PairResult
from rankwatch.schema.collectives import bus_factor
from rankwatch.schema.report import GpuReading

# By device type: the side of the matrices, and how long they are multiplied. A GPU takes a moment to heat up and
# throttle. A CPU's products are short, so that some run without being interrupted.
MATRIX_SIDE, MATMUL_SECONDS = {"cuda": 8192, "cpu": 256}, {"cuda": 2.0, "cpu": 0.5}
PRODUCTS_IN_A_BATCH = {"cuda": 32, "cpu": 1}
CHECKED_ROWS = 16
# An all-reduce grows from the first size until it takes this long or has the largest size, so that a very slow link
# takes no longer to measure than a fast one.
FIRST_BYTES, LARGEST_BYTES, LONG_SECONDS = 64 << 10, {"nccl": 1 << 30, "gloo": 16 << 20}, 0.1
GROWTH = 4
MOST_REPEATS, REPEAT_SECONDS = 8, 1.0
PATTERN = 251  # A prime, so that a chunk that lands in the wrong place has other values.


def try_device(launch: Launch, *, use_gpu: bool) -> DeviceResult:
    device, model, uuid = torch.device("cpu"), f"a CPU core ({platform.machine()})", None
    if use_gpu and torch.cuda.is_available():
        if launch.local_rank >= (count := torch.cuda.device_count()):
            return DeviceResult(
                rank=launch.rank, error=f"it needs GPU {launch.local_rank}, and torch sees only {count}"
            )
        torch.cuda.set_device(device := torch.device("cuda", launch.local_rank))
        properties = torch.cuda.get_device_properties(device)
        model, uuid = properties.name, str(properties.uuid)
    else:
        torch.set_num_threads(1)
    health = _Health(gpus.wanted_by(launch.gpus, launch.local_rank) or uuid)
    flops, is_correct = _multiply(device, health.sample)
    return DeviceResult(
        rank=launch.rank,
        model=model,
        is_gpu=uuid is not None,
        flops=flops,
        is_correct=is_correct,
        reading=health.reading,
    )


def try_pair(launch: Launch, members: tuple[int, ...], backend: str, key: str, timeout_seconds: float) -> PairResult:
    if len(members) < 2:
        return PairResult(rank=launch.rank)
    device = torch.device("cuda", launch.local_rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(key, launch.connect(timeout_seconds)),
        rank=members.index(launch.rank),
        world_size=len(members),
        timeout=timedelta(seconds=2 * timeout_seconds),  # The rank ends this process first, and NCCL prints nothing.
    )
    size = FIRST_BYTES
    _, is_correct = _all_reduce(size, device)  # The first one makes the connections.
    speeds: list[float] = []
    repeats, spent = 0, 0.0
    # Every rank has the same times, and so makes the same choices.
    while repeats < 2 or (repeats < MOST_REPEATS and spent < REPEAT_SECONDS):
        seconds, was_correct = _all_reduce(size, device)
        is_correct &= was_correct
        speeds.append(size / seconds)
        # A small one can be long by chance, so it is the best speed that says whether the size is enough.
        if size < LARGEST_BYTES[backend] and size / max(speeds) < LONG_SECONDS:
            size, speeds, repeats, spent = size * GROWTH, [], 0, 0.0
        else:
            repeats, spent = repeats + 1, spent + seconds
    dist.destroy_process_group()
    bus = max(speeds) * bus_factor("all_reduce", len(members))
    return PairResult(rank=launch.rank, bus_bytes_per_second=bus, is_correct=is_correct)


def _all_reduce(size: int, device: torch.device) -> tuple[float, bool]:
    """The seconds that one all-reduce took on the slowest rank, and whether this rank got the exact sums."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = torch.arange(PATTERN, dtype=torch.float32, device=device).repeat(size // 4 // PATTERN + 1)[: size // 4]
    values = pattern + rank
    _longest(0.0, device)  # As a barrier.
    began = time.perf_counter()
    dist.all_reduce(values)
    _synchronize(device)
    seconds = _longest(time.perf_counter() - began, device)
    return seconds, torch.equal(values, pattern.mul_(ranks).add_(ranks * (ranks - 1) // 2))


def _longest(seconds: float, device: torch.device) -> float:
    shared = torch.tensor([seconds], dtype=torch.float64, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return float(shared)


def _multiply(device: torch.device, under_load: Callable[[], None]) -> tuple[float, bool]:
    """The best speed, in operations a second, and whether every product was right.

    The matrices hold small whole numbers, so the sums are exact in whatever order they are added up.
    """
    side, batch = MATRIX_SIDE[device.type], PRODUCTS_IN_A_BATCH[device.type]
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    generator = torch.Generator(device).manual_seed(0)
    left, right = (torch.randint(-1, 2, (side, side), generator=generator, device=device).to(dtype) for _ in range(2))
    first = torch.matmul(left, right)
    expected = left[:CHECKED_ROWS].cpu().float() @ right.cpu().float()
    is_correct = torch.equal(first[:CHECKED_ROWS].cpu().float(), expected)
    times: list[float] = []
    ends_at = time.perf_counter() + MATMUL_SECONDS[device.type]
    while (began := time.perf_counter()) < ends_at or not times:
        for _ in range(batch):
            product = torch.matmul(left, right)
        _synchronize(device)
        times.append(time.perf_counter() - began)
        is_correct &= torch.equal(product, first)
        torch.matmul(left, right)  # A GPU is busy with this while NVML is read.
        under_load()
        _synchronize(device)
    # A GPU's first batches run before it has heated up.
    best = min(times[len(times) // 2 :] if device.type == "cuda" else times)
    return 2 * side**3 * batch / best, is_correct


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class _Health:
    """Reads one GPU through NVML while it is under load. Without NVML there is no reading."""

    EVERY_SECONDS = 0.1

    def __init__(self, wanted: str | None) -> None:
        """`wanted` is the GPU's index or UUID."""
        self.reading: GpuReading | None = None
        self._history, self._read_at = gpus.CardHistory(), -math.inf
        try:
            devices = [device for index in range(nvml.start() if wanted else 0) if (device := nvml.open_device(index))]
        except nvml.Unavailable:
            devices = []
        index = gpus.Cards(indices=gpus.indices_of(devices)).index_of(wanted)
        self._device = next((device for device in devices if device.index == index), None)

    def sample(self) -> None:
        if self._device is not None and (now := time.monotonic()) - self._read_at >= self.EVERY_SECONDS:
            self._read_at, reading = now, self._history.extend(self._device.read(), now)
            # A job is judged by the errors since it began. Here any that the driver has counted are a reason to stop.
            errors = dict(reading.ecc_errors).get("uncorrected", 0)
            slowed_by = reading.slowed_by if reading.slowed_seconds else ()
            self.reading = replace(reading, new_uncorrected_errors=errors, slowed_by=slowed_by, pids=())
