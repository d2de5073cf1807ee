"""Computes the run's throughput and MFU from the totals in `ThroughputMeter`."""

import re
from dataclasses import replace

from rankwatch.base.text import amount
from rankwatch.schema.status import Status
from rankwatch.schema.throughput import Rate, Throughput
from rankwatch.state.job import Job
from rankwatch.state.throughput_meter import Amount

# Dense bf16 TFLOPS from NVIDIA's datasheets, or as torchtitan and verl list them.
# The keys are words in NVML's name for the card, and the first match is used.
# 0 marks a card with no listed figure, which would otherwise match a later entry.
PEAK_TERAFLOPS = {
    "H100 NVL": 835,
    "H100 PCIE": 756,
    "H100 HBM3": 989,
    "H200 NVL": 0,
    "H200": 989,
    "GH200": 989,
    "H800 NVL": 0,
    "H800 PCIE": 0,
    "H800": 989,
    "H20": 148,
    "B200": 2250,
    "B300": 2250,
    "GB200": 2500,
    "GB300": 2500,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
}
_SLICED = re.compile(r"MIG|\d+[ABCQ]")  # Part of a card, by MIG or as a virtual GPU such as A10-4Q.


def peak_flops_of(card: str) -> float | None:
    words = set(re.split(r"[\s-]+", card.upper()))
    if any(_SLICED.fullmatch(word) for word in words):
        return None
    return next((peak * 1e12 for name, peak in PEAK_TERAFLOPS.items() if words.issuperset(name.split())), 0) or None


def throughput_of(job: Job) -> Throughput | None:
    meter, settings = job.totals.meter, job.settings
    training = meter.training
    if not training.seconds:
        return None
    gpus = {
        record.info.gpu_uuid or (record.agent, record.report.gpu)
        for record in job.rank_records
        if record.info.gpu_uuid or record.report.gpu is not None
    }
    devices = len(gpus) or job.world_size

    def rate(every: Amount, trained: Amount) -> Rate | None:
        if not trained.bins:
            return None
        p5, median, p95 = trained.percentiles(0.05, 0.5, 0.95)
        alone = trained.count / training.seconds
        total = every.count / meter.seconds
        return Rate(total=total, training=alone, training_per_device=alone / devices, p5=p5, median=median, p95=p95)

    samples, tokens = rate(meter.every.samples, training.samples), rate(meter.every.tokens, training.tokens)
    stated = ((tokens, settings.flops_per_token), (samples, settings.flops_per_sample))
    flops = next((rate.training_per_device * each for rate, each in stated if rate and each), None)
    peak = settings.peak_flops or _known_peak(job)
    return Throughput(
        steps=meter.every.steps,
        seconds=meter.seconds,
        devices=devices,
        on_gpus=bool(gpus),
        samples_per_second=samples,
        tokens_per_second=tokens,
        mfu_ratio=flops / peak if flops and peak else None,
        peak_flops=peak,
    )


def with_totals(status: Status) -> Status:
    """Replace the status's rates by the whole run's totals, once there are any, so that all outputs give one figure."""
    whole = status.throughput
    samples, tokens = (whole.samples_per_second, whole.tokens_per_second) if whole else (None, None)
    return replace(
        status,
        samples_per_second=samples.total if samples else status.samples_per_second,
        tokens_per_second=tokens.total if tokens else status.tokens_per_second,
    )


def _known_peak(job: Job) -> float | None:
    """The peak FLOPs of the job's GPUs, if all ranks have whole cards with the same known peak."""
    names = {card.name if card and not card.mig else None for card in map(job.card_of, job.rank_records)}
    peaks = {peak_flops_of(name or "") for name in names}
    return peaks.pop() if len(peaks) == 1 else None


def describe(throughput: Throughput | None) -> list[tuple[str, str]]:
    """Labelled lines on training throughput for the summary. Its headline already gives the total rate."""
    if throughput is None:
        return []
    lines = []
    for rate, unit in ((throughput.samples_per_second, "samples"), (throughput.tokens_per_second, "tokens")):
        if rate is not None:
            text = f"{amount(rate.training)} {unit}/s without pauses"
            if throughput.devices > 1:
                text += f", {amount(rate.training_per_device)} for each {'GPU' if throughput.on_gpus else 'rank'}"
            lines.append(f"{text}; 90% of steps between {amount(rate.p5)} and {amount(rate.p95)}")
    if throughput.mfu_ratio and throughput.peak_flops:
        lines.append(f"MFU {throughput.mfu_ratio:.1%} of {amount(throughput.peak_flops / 1e12)} TFLOPS")
    return [("" if index else "training", text) for index, text in enumerate(lines)]
