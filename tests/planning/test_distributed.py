import re

from support.jobs import ROOT
from support.versions import needs_fsdp2_on_the_cpu

SMALL = "--depth", "14", "--width", "16", "--image", "64", "--batch", "4", "--steps", "1", "--warmup", "1"


@needs_fsdp2_on_the_cpu
def test_plans_benchmarks_and_the_example_under_torchrun(jobs):
    job = jobs.torchrun("planned", ROOT / "examples" / "se_resnext.py", *SMALL).finish()
    for results in (job.saved("rank-0"), job.saved("rank-1")):
        assert results["longest"] > 1
        for name in ("ddp_then_plan", "fsdp_then_plan", "fsdp_bfloat16_then_plan", "plan_then_fsdp", "across_units"):
            assert results[name]["same"], name
            assert results[name]["peak_ratio"] < 0.6, name
        assert "is sharded. Plan the model before sharding it" in results["sharded"]
        assert results["rates"] == {"data_parallel": [4, 4], "one_replica": [2, 2], "stated": [2, 2]}

    assert job.console.count("Plan: SEResNeXt: activations peak at") == 1
    assert re.findall(r"(With\w*) the plan: 1 step after 1 to warm up, on 2 ranks", job.console) == ["Without", "With"]
    assert len(re.findall(r"^  (the loader|one batch) +[\d,.]+ .* [MG]iB$", job.console, re.M)) == 4
