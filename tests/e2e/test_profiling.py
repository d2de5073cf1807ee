"""Profiles, the throughput figure and TensorBoard's events, from real jobs."""

import json
from collections import Counter

import numpy as np
import pytest
from support.jobs import ROOT, rankwatch
from support.training import BATCH
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def profile(*arguments):
    done = rankwatch("profile", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def calls(table, name):
    return {(row["rank"], row["pass"]): row["calls"] for row in table["rows"] if row["name"] == name}


def everywhere(count):
    return {(rank, way): count for rank in (0, 1) for way in ("forward", "backward")}


def check_against_stopwatch(job, table, samples_in_a_step):
    """The script's own clock, over the steps that the manual says are counted."""
    watches = [job.saved(f"rank-{rank}") for rank in (0, 1)]
    seconds = dict(enumerate(np.diff(np.mean([watch["ended"] for watch in watches], axis=0)), 2))
    profiled = {s for w in table["windows"] for s in range(w["first_step"] - 1, w["first_step"] + w["steps"] + 2)}
    counted = [step for step in seconds if step > 5 and step not in profiled]
    trained = [step for step in counted if step not in watches[0]["paused"]]
    total, training = (samples_in_a_step / np.mean([seconds[step] for step in steps]) for steps in (counted, trained))
    report = job.report()
    rate = report["throughput"]["samples_per_second"]
    print(f"total {rate['total'] / total:.5f}, training {rate['training'] / training:.5f} of the stopwatch's")
    assert report["throughput"]["steps"] == len(counted)
    assert (rate["total"], rate["training"]) == pytest.approx((total, training), rel=0.01)
    assert (report["samples_per_second"], rate["training_per_device"]) == (rate["total"], rate["training"] / 2)
    assert rate["p5"] <= rate["median"] <= rate["p95"]


def test_ddp_with_accumulation_pauses_and_one_slow_layer(jobs, tmp_path):
    job = jobs.torchrun("stopwatch", "ddp", RANKWATCH_TENSORBOARD="../events")
    job.until_steps(1)
    table = profile("--url", f"127.0.0.1:{job.port}", "--steps", 6)
    assert json.loads(job.get("/api/v1/profile")) == table
    job.until_finding(kind="straggler", ranks=[1])
    job.tell("end")
    job.finish()
    assert profile("--show", job.runs) == table
    assert calls(table, "*") == calls(table, "*.linear") == everywhere(6 * 2 * 4)
    assert calls(table, "Sequential") == everywhere(6 * 2)
    slowest = next(difference for difference in table["differences"] if difference["rank"] == 1)
    assert (slowest["name"], slowest["backward"]) == ("2", False)
    assert not job.said("turned off") and "profiler_start" not in job.console
    check_against_stopwatch(job, table, 2 * 2 * BATCH)

    (trace,) = job.runs.glob("*/trace-*.json")
    assert str(trace) == table["trace"]
    events = json.loads(trace.read_text())["traceEvents"]
    ranks = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert Counter(ranks[event["pid"]] for event in events if event["name"] == "2") == {"rank 0": 12, "rank 1": 12}

    board = EventAccumulator(str(tmp_path / "events")).Reload()
    last = {tag: board.Scalars(tag)[-1] for tag in board.Tags()["scalars"]}
    report = job.report()
    assert last["throughput/samples_per_second"].step == report["steps"]
    assert last["throughput/total_samples_per_second"].value == pytest.approx(report["samples_per_second"])
    assert last["learning_rate/TimedSGD/0"].value == pytest.approx(0.01)
    assert last["phase_seconds/forward"].value > 0.016
    assert board.Scalars("memory/trainer_bytes")[0].value > 10**7
    assert b"STRAGGLER: rank 1" in board.Tensors("findings/straggler-1")[0].tensor_proto.string_val[0]


def test_tensor_parallelism_counts_a_sample_once(jobs):
    job = jobs.torchrun("stopwatch", "tp", RANKWATCH_PROFILE_EVERY=40).finish()
    table = profile("--show", job.runs)
    assert calls(table, "*.linear") == everywhere(5 * 4)
    assert {row["rank"] for row in table["rows"] if row["kind"] == "wait"} == {0, 1}
    check_against_stopwatch(job, table, BATCH)


def test_the_conformer_example_even_if_it_ends_inside_a_window(jobs):
    sizes = "--steps=19", "--layers=3", "--width=8", "--frames=32"
    job = jobs.torchrun(ROOT / "examples/conformer.py", *sizes, RANKWATCH_PROFILE_EVERY=16).finish()
    table = profile("--show", job.runs)
    assert calls(table, "encoder.layers.*.self_attn") == everywhere(2 * 3)
    assert calls(table, "ctc_loss") == {(0, "forward"): 2, (1, "forward"): 2}
    assert table["notes"] == ["ranks 0-1: stopped after 2 of 4 steps, as the job ended"]
    assert len(job.said("rankwatch profile --show")) == 1
