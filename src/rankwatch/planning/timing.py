"""Times a step on one fixed batch and fed by its loader. The gap is what the input pipeline costs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from time import perf_counter
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.base.errors import InputError
from rankwatch.base.text import duration, plural, size
from rankwatch.planning import peak
from rankwatch.planning.nested import replace_tensors
from rankwatch.probe.timing.batch_size import batch_size

_NOISE = 0.05  # Two timings of the same thing differ by a few percent.
_PREFETCH_SHARE = 0.25  # If more of the timed batches than this are prefetched, the loader can look a third too fast.

# Keeps gloo's thread from being the last owner of a collective's tensors. It needs the GIL to free them, and if the
# script exits right after the benchmark, taking it aborts the process: "terminate called without an active exception".
_finished_gathers: deque[object] = deque(maxlen=2)


@dataclass(frozen=True, repr=False)
class Benchmark:
    """The result of `rankwatch.benchmark`.

    Rates are for the whole job. Peaks are those of the highest rank, or None where they can't be measured.
    """

    loader_samples_per_second: float
    fixed_samples_per_second: float
    loader_step_seconds: float
    fixed_step_seconds: float
    loader_peak_bytes: int | None
    fixed_peak_bytes: int | None
    fetch_seconds: float  # For each step, on the rank that waits longest for its loader.
    on_gpu: bool
    world_size: int
    steps: int
    warmup: int
    prefetched_batches: int

    @property
    def input_gain_ratio(self) -> float:
        """The throughput with a perfect input pipeline, divided by the actual throughput."""
        return self.fixed_samples_per_second / self.loader_samples_per_second

    def __repr__(self) -> str:
        lines = [
            f"{plural(self.steps, 'step')} after {self.warmup} to warm up, on {plural(self.world_size, 'rank')}",
            f"  {'fed by':<12}{'samples/s':>12}{'step':>10}  peak {'GPU' if self.on_gpu else 'resident'} memory",
        ]
        for name, rate, seconds, most in (
            ("the loader", self.loader_samples_per_second, self.loader_step_seconds, self.loader_peak_bytes),
            ("one batch", self.fixed_samples_per_second, self.fixed_step_seconds, self.fixed_peak_bytes),
        ):
            lines.append(f"  {name:<12}{rate:>12,.1f}{duration(seconds):>10}  {size(most) if most else 'unknown'}")
        lines.append(f"  {self._verdict()} A step waits {duration(self.fetch_seconds)} for its batch.")
        if self.prefetched_batches > _PREFETCH_SHARE * self.steps:
            lines.append(
                f"  The loader fetches {self.prefetched_batches} batches ahead, which may flatter it. "
                f"Time at least {self.prefetched_batches / _PREFETCH_SHARE:.0f} steps."
            )
        return "\n".join(lines)

    def _verdict(self) -> str:
        gain = self.input_gain_ratio - 1
        if gain < -_NOISE:
            return "The fixed batch was the slower: it is not a typical one, or the timings are noisy."
        if gain < _NOISE:
            return f"A perfect input pipeline would gain under {_NOISE:.0%}."
        return f"A perfect input pipeline would gain {gain:.0%}."


@dataclass(frozen=True)
class _Timing:
    samples: int
    seconds: float
    fetch_seconds: float
    peak_bytes: int | None


def compare_feeds(
    step: Callable[[Any], object],
    loader: Iterable[Any],
    steps: int,
    warmup: int,
    samples: Callable[[Any], int] | None,
    replicas: int | None,
) -> Benchmark:
    world_size = dist.get_world_size() if _in_group() else 1
    _check_count("steps", steps, 1)
    _check_count("warmup", warmup, 0)
    if not callable(step):
        raise InputError(f"step must be a function that takes a batch, not {type(step).__name__}")
    if replicas is None:
        replicas = min(_sampler_replicas(loader) or world_size, world_size)
    _check_count("replicas", replicas, 1)
    if replicas > world_size:
        raise InputError(f"replicas is {replicas}, but the job has {plural(world_size, 'rank')}")
    count_samples = samples or (lambda batch: _samples_in(batch, loader))

    # Time the fixed batch first, with no workers running. Otherwise the loader's queue would fill during the step's
    # slow first calls, and the timed steps would be fed from that queue.
    batch = next(_epochs(loader))
    _check_count("samples(batch)", count_samples(batch), 1)
    same_batch = (replace_tensors(batch, lambda tensor: tensor) for _ in count())  # A step may pop its labels.
    own = [_time(step, batches, steps, warmup, count_samples) for batches in (same_batch, _epochs(loader))]

    fixed, fed = (_combine(_gather(timing)) for timing in own)
    share = replicas / world_size
    return Benchmark(
        loader_samples_per_second=share * fed.samples / fed.seconds,
        fixed_samples_per_second=share * fixed.samples / fixed.seconds,
        loader_step_seconds=fed.seconds / steps,
        fixed_step_seconds=fixed.seconds / steps,
        loader_peak_bytes=fed.peak_bytes,
        fixed_peak_bytes=fixed.peak_bytes,
        fetch_seconds=fed.fetch_seconds / steps,
        on_gpu=peak.uses_gpu(),
        world_size=world_size,
        steps=steps,
        warmup=warmup,
        prefetched_batches=getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", None) or 0),
    )


def _time(
    step: Callable[[Any], object], batches: Iterator[Any], steps: int, warmup: int, count_samples: Callable[[Any], int]
) -> _Timing:
    peak.return_free_memory()
    for _ in range(warmup):
        step(next(batches))
    was_reset = peak.reset_peak()
    _drain_gpu()
    if _in_group():
        dist.barrier()
    samples, fetch_seconds = 0, 0.0
    started = perf_counter()
    for _ in range(steps):
        asked = perf_counter()
        batch = next(batches)
        fetch_seconds += perf_counter() - asked
        samples += int(count_samples(batch))
        step(batch)
    _drain_gpu()
    return _Timing(samples, perf_counter() - started, fetch_seconds, peak.peak_bytes() if was_reset else None)


def _gather(own: _Timing) -> list[_Timing]:
    """Every rank's timing."""
    if not _in_group():
        return [own]
    device = dist.distributed_c10d._get_object_coll_device()
    numbers = own.samples, own.seconds, own.fetch_seconds, -1 if own.peak_bytes is None else own.peak_bytes
    sent = torch.tensor(numbers, dtype=torch.float64, device=device)
    received = [torch.empty_like(sent) for _ in range(dist.get_world_size())]
    work = dist.all_gather(received, sent, async_op=True)
    assert work is not None
    work.wait()
    _finished_gathers.append(work)
    return [
        _Timing(int(samples), seconds, fetch_seconds, None if peak_bytes < 0 else int(peak_bytes))
        for samples, seconds, fetch_seconds, peak_bytes in torch.stack(received).tolist()
    ]


def _combine(ranks: list[_Timing]) -> _Timing:
    peaks = [rank.peak_bytes for rank in ranks if rank.peak_bytes is not None]
    return _Timing(
        sum(rank.samples for rank in ranks),
        max(rank.seconds for rank in ranks),
        max(rank.fetch_seconds for rank in ranks),
        max(peaks) if len(peaks) == len(ranks) else None,
    )


def _epochs(loader: Iterable[Any]) -> Iterator[Any]:
    for epoch in count():
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        if is_empty:
            advice = ". It needs warmup + steps + 1 of them, or to start again like a DataLoader" if epoch else ""
            raise InputError(f"the loader {'ran out of' if epoch else 'gave no'} batches{advice}")


def _samples_in(batch: Any, loader: object) -> int:
    stated = getattr(loader, "batch_size", None)
    stated = stated if type(stated) is int else None
    samples = (batch_size(batch, stated) or (stated,))[0]
    if samples is None:
        raise InputError(f"can't tell how many samples a batch of type {type(batch).__name__} holds: pass `samples`")
    return samples


def _sampler_replicas(loader: object) -> int | None:
    batches = getattr(loader, "batch_sampler", None)
    samplers = (getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None))
    return next(filter(None, (getattr(sampler, "num_replicas", None) for sampler in samplers)), None)


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}, not {value!r}")


def _in_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _drain_gpu() -> None:
    if peak.uses_gpu():
        torch.cuda.synchronize()
