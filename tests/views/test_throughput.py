import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from support.reports import node, rank, record

from rankwatch.base.errors import SettingError
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.hub.resume import Resume
from rankwatch.schema.report import GpuReading, StepRecord
from rankwatch.schema.settings import Settings, read_settings
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.views.console import shares
from rankwatch.views.status import status_of
from rankwatch.views.throughput import peak_flops_of


def run(phases, steps=105, ranks=2, info=None, cards=(), **settings):
    """`phases` gives the seconds of a rank's step, which has 8 samples of 100 tokens."""
    job, detectors = Job(Settings(**settings)), DetectorRunner()
    totals = np.zeros((ranks, Column.SIZE))
    gpus = tuple(GpuReading(index=n, uuid=f"GPU-{n}", name=name, utilization_ratio=1.0) for n, name in enumerate(cards))
    for step in range(1, steps + 1):
        totals += [record(1, **phases(step, number)).totals for number in range(ranks)]
        totals[:, Column.TOKENS] = 100 * totals[:, Column.SAMPLES]
        reports = [
            rank(n, ranks, [StepRecord(tuple(totals[n]))], info=info and info(n), gpu=n if cards else None)
            for n in range(ranks)
        ]
        job.apply(node(*reports, gpus=gpus), totals[0, Column.SECONDS])
        job.advance(job.now)
        detectors.judge(job, job.now)
    return job, detectors


def status(job, recent=False):
    return status_of(job, run="run", started_at=0, now=0, recent=recent)


def steady(_step, _rank):
    return {"forward": 0.1}


def test_warm_up_is_left_out_and_pauses_count_only_in_the_total():
    def phases(step, number):
        pause = {"wait" if number else "eval": 0.7, "other": 0.3} if step % 10 == 0 else {}
        return {"forward": 3.0 if step <= 5 else 0.1} | pause

    found = status(run(phases)[0])
    whole = found.throughput
    assert (whole.steps, whole.seconds) == (100, pytest.approx(20))
    assert (whole.samples_per_second.total, whole.samples_per_second.training) == pytest.approx((80, 160))
    assert (whole.tokens_per_second.total, whole.tokens_per_second.training_per_device) == pytest.approx((8000, 8000))
    assert (found.samples_per_second, found.tokens_per_second) == pytest.approx((80, 8000))
    assert shares(found)[0] == (
        "training",
        "160 samples/s without pauses, 80 for each rank; 90% of steps between 160 and 160",
    )


def test_where_every_step_pauses_the_pause_is_taken_out():
    rate = status(run(lambda *_: {"forward": 0.1, "eval": 0.3})[0]).throughput.samples_per_second
    assert (rate.total, rate.training) == pytest.approx((40, 160))


@pytest.mark.parametrize("seed", range(3))
def test_the_spread_is_that_of_the_steps(seed):
    seconds = np.random.default_rng(seed).lognormal(-2, 0.3, 106)
    rate = status(run(lambda step, _: {"forward": seconds[step]})[0]).throughput.samples_per_second
    expected = np.percentile(16 / seconds[6:], [5, 50, 95], method="inverted_cdf")
    assert (rate.p5, rate.median, rate.p95) == pytest.approx(expected, rel=0.0011)
    assert rate.training == pytest.approx(16 / seconds[6:].mean())


def test_a_sample_counts_once_in_any_layout():
    job, _ = run(steady, steps=10, ranks=8, layout=(("pp", 2), ("dp", 2), ("tp", 2)))
    rate = status(job).throughput.samples_per_second
    assert (rate.training, rate.training_per_device) == pytest.approx((160, 20))


@pytest.mark.parametrize("declared", [True, False])
def test_one_ranks_profiled_steps_count_for_no_rank(declared):
    def phases(step, number):
        return {"forward": 0.1, "backward" if number else "wait": 0.2 * (41 <= step <= 90)}

    job, detectors = run(phases, steps=95, info=lambda number: {"profiled_steps": ((41, 90),) * (number and declared)})
    assert [finding.kind for finding in detectors.findings.all] == ([] if declared else ["straggler"])
    for found in (status(job), status(job, recent=True)):
        clean = (found.samples_per_second, found.ranks[0].step_seconds) == pytest.approx((160, 0.1), rel=1e-4)
        assert clean == declared
    assert (job.totals.rank_seconds["stragglers"] == 0) == declared


def test_a_run_that_is_all_warm_up_has_no_figure_but_keeps_its_rate():
    found = status(run(steady, steps=5)[0])
    assert (found.throughput, found.samples_per_second) == (None, pytest.approx(160))


def test_a_restarted_hub_keeps_the_figure():
    job, again = run(steady, steps=20)[0], Job(Settings())
    msgspec.json.decode(msgspec.json.encode(Resume.of(job, greeted=True)), type=Resume).restore(again, job.now)
    assert status(again).throughput == status(job).throughput is not None


A100 = "NVIDIA A100-SXM4-80GB"


@pytest.mark.parametrize(
    ("cards", "settings", "mfu"),
    [
        ([A100] * 2, {"flops_per_sample": 1.56e12}, 0.4),
        ([A100] * 2, {"flops_per_token": 1.56e10}, 0.4),
        ([A100] * 2, {}, None),
        ([A100, "NVIDIA L4"], {"flops_per_sample": 1.56e12}, None),
        (["NVIDIA GeForce RTX 4080 SUPER"] * 2, {"flops_per_sample": 1.56e12}, None),
        (["NVIDIA GeForce RTX 4080 SUPER"] * 2, {"flops_per_sample": 1e12, "peak_flops": 1e14}, 0.8),
        ([], {"flops_per_sample": 1.56e12}, None),
    ],
)
def test_mfu_needs_the_flops_and_a_known_card(cards, settings, mfu):
    found = status(run(steady, steps=8, cards=cards, **settings)[0])
    assert found.throughput.mfu_ratio == pytest.approx(mfu)
    assert any("MFU" in text for _, text in shares(found)) == bool(mfu)


def test_a_slice_of_a_card_has_no_mfu():
    job, _ = run(steady, steps=8, cards=[A100] * 2, flops_per_sample=1e12)
    sliced = [replace(gpu, mig=True) for gpu in job.nodes["node-0"].report.gpus]
    job.apply(node(gpus=tuple(sliced)), job.now)
    assert status(job).throughput.mfu_ratio is None


def test_cards_are_known_by_whole_words():
    known = {
        "NVIDIA H100 80GB HBM3": 989,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA H100 NVL": 835,
        "NVIDIA A10": 125,
        A100: 312,
        "NVIDIA A800-SXM4-80GB": 312,
        "NVIDIA H800": 989,
        "NVIDIA H20": 148,
        "NVIDIA H20-3e": 148,
        "NVIDIA GH200 480GB": 989,
        "NVIDIA B300 SXM6 AC": 2250,
        "NVIDIA GB200": 2500,
        "NVIDIA GB300": 2500,
    }
    assert {name: peak_flops_of(name) / 1e12 for name in known} == known
    unknown = "NVIDIA A10G", "NVIDIA L40", "NVIDIA H800 PCIe", "NVIDIA H200 NVL", "NVIDIA A10-4Q", "RTX A1000", ""
    assert set(map(peak_flops_of, unknown)) == {None}


@pytest.mark.parametrize(
    ("name", "value"),
    [("profile_every", 2), ("profile_every", "often"), ("flops_per_token", "nan"), ("tensorboard", "s3://bucket")],
)
def test_bad_settings(name, value):
    with pytest.raises(SettingError, match=name):
        read_settings({name: value}, {})
