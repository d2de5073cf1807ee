"""Steps, learning rates, backward passes and roles are those that DeepSpeed and Megatron Core have themselves."""

import pytest
from support.jobs import torchrun
from support.stacks import alarms, only_report, script, start


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_zero(jobs, stage):
    job = start(jobs, "deepspeed", "--num_gpus=2", script("deepspeed_job"), str(stage), LOCAL_SIZE=2)
    report, engine = only_report(job), job.saved("engine")
    assert (engine["steps"], alarms(report)) == (30, [])
    assert len({rank["role"] for rank in report["ranks"]}) == 1
    for rank in report["ranks"]:
        assert (rank["steps"], 2 * rank["samples"]) == (engine["steps"], engine["samples"])
        assert rank["tokens"] == 12 * rank["samples"]
        assert [rate["value"] for rate in rank["learning_rates"]] == pytest.approx(engine["rates"])
        assert rank["phase_seconds"]["backward"] >= 3 * 0.010


def test_megatron_pipeline_of_three_stages(jobs):
    report = only_report(start(jobs, *torchrun(3), script("megatron_job")))
    assert ([rank["steps"] for rank in report["ranks"]], alarms(report)) == ([30] * 3, [])
    assert len({rank["role"] for rank in report["ranks"]}) == 3
    for rank in report["ranks"]:
        assert rank["samples"] == 30 * 6 * 8
        assert min(rank["phase_seconds"]["forward"], rank["phase_seconds"]["backward"]) >= 6 * 0.005
