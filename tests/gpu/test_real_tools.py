import pytest
from support.jobs import rankwatch


def test_doctor(jobs, tmp_path):
    done = rankwatch("doctor", cwd=tmp_path, env={"NCCL_SOCKET_IFNAME": "lo", "COLUMNS": "200"})
    print(done.stdout)
    assert done.returncode == 0 and "rank 0" in done.stdout, done.stderr


def test_the_planner_and_the_benchmark(jobs):
    before, after = jobs.python("real_tools").finish().saved("result")
    assert before.pop("gradients") == after.pop("gradients")
    print(before, after)
    assert after["bytes"] < before["bytes"] / 3
    for run in (before, after):
        assert run["bytes"] == pytest.approx(run["predicted"], rel=0.2)
        assert run["seconds"] == pytest.approx(run["device_seconds"], rel=0.1)
