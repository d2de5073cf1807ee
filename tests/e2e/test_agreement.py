"""Ranks that disagree are named on the console, in /metrics and in the saved report."""

import pytest

FAULTS = {
    "weights": ("weight_divergence", "critical", [2]),
    "same": ("duplicate_data", "warning", [0, 2]),
    "small": ("throughput_mismatch", "warning", [1]),
    "skip": ("step_mismatch", "warning", [0]),
    "nan": ("nonfinite", "critical", [1]),
}


@pytest.mark.core
def test_a_job_is_silent_through_its_overflows_and_then_each_fault_gives_one_finding(jobs):
    job = jobs.torchrun("disagreeing", ranks=3)
    job.until_steps(150)
    assert job.findings() == []
    for fault in list(FAULTS)[:-1]:
        job.tell(fault)
    for fault, (kind, severity, ranks) in FAULTS.items():
        job.tell(fault)  # The NaN comes last, since no step follows it.
        finding = job.until_finding(kind=kind)
        assert (finding["severity"], finding["ranks"]) == (severity, ranks) and finding["step"] > 100
        assert job.metrics().get("finding_open", kind=kind, rank=ranks[0]) == 1
    job.tell("end")
    job.finish()
    print(job.console)
    assert job.saved("overflows") > 5
    assert job.said("WEIGHT_DIVERGENCE: 2.bias differs between rank 2 and ranks 0-1")
    assert all(job.said(kind.upper()) for kind, _, _ in FAULTS.values())
    assert sorted(finding["kind"] for finding in job.report()["findings"]) == sorted(k for k, _, _ in FAULTS.values())
