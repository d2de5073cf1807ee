"""One job with a real leak, in a mount namespace with a small /dev/shm and with cgroup files that the test keeps."""

import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from support import nvml
from support.jobs import need, script_path, torchrun

RATE, ROOM = 8e6, 140e6  # The script's leak, and what is left for it.


def confined(cgroup, shm, command):
    unshare = need("unshare", "util-linux")
    if subprocess.run([unshare, "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make a mount namespace")
    steps = [
        ["mount", "--bind", cgroup, "/sys/fs/cgroup"],
        ["mount", "-t", "tmpfs", "-o", f"size={shm}", "none", "/dev/shm"],
        ["exec", *command],
    ]
    return [unshare, "--mount", "/bin/sh", "-c", " && ".join(shlex.join(map(str, step)) for step in steps)]


def anonymous_bytes(pids):
    """By the kernel's own full walk, with each shared page counted once."""
    total = 0
    for pid in pids:
        with suppress(OSError, TypeError):
            total += int(re.search(r"Pss_Anon: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) * 1024
    return total


def write_cgroup(folder, limit, used):
    (folder / "memory").mkdir(exist_ok=True)
    for prefix, limit_file, usage_file in (("", "max", "current"), ("memory/", "limit_in_bytes", "usage_in_bytes")):
        for name, text in (("stat", ""), (usage_file, used), (limit_file, limit)):
            (folder / "draft").write_text(str(text))
            (folder / "draft").replace(folder / f"{prefix}memory.{name}")


def test_a_job_with_many_ailments(jobs, nvml_library, tmp_path):
    cgroup = tmp_path / "cgroup"
    cgroup.mkdir()
    job = jobs.start(
        confined(cgroup, 32 * nvml.MIB, [*torchrun(2), script_path("ailing")]),
        RANKWATCH_GPUS="0,1",
        **nvml.play(nvml_library, tmp_path / "gpus", [nvml.h100(0), nvml.h100(1)]),
    )
    job.until_steps(3)
    pids = job.pids()
    limit = int(anonymous_bytes(pids) + ROOM)
    first, second = (rank["pid"] for rank in job.status()["ranks"])
    cards = [nvml.h100(0, pids=f"{first} {second}", xids="48"), nvml.h100(1, pids=second, xids="31")]
    nvml.play(nvml_library, tmp_path / "gpus", cards)

    def leaks():
        write_cgroup(cgroup, limit, anonymous_bytes(pids))
        return job.findings(kind="memory_leak", cause="workers", severity="warning")

    (leak,) = job.until(leaks, "the leak")
    evidence = leak["evidence"]
    assert (leak["ranks"], evidence["limit_bytes"]) == ([1], limit)
    assert evidence["bytes_per_second"] == pytest.approx(RATE, rel=0.25)
    assert evidence["seconds_left"] == pytest.approx(evidence["available_bytes"] / RATE, rel=0.25)
    assert job.until_finding(kind="gpu_fault", cause="xid")["ranks"] == [0]
    assert job.until_finding(kind="gpu_shared", cause="stray_context")["ranks"] == [1]
    assert "rank 1 has torch 2.99.0" in job.until_finding(kind="setup_mismatch")["summary"]

    assert not job.findings(cause="shm")
    left = int(job.metrics().get("node_shm_available_bytes"))
    Path(f"/proc/{first}/root/dev/shm/filler").write_bytes(bytes(left - 2 * nvml.MIB))
    assert job.until_finding(kind="memory_pressure", cause="shm")["ranks"] == []
    metrics = job.metrics()
    assert metrics.get("finding_open", kind="gpu_fault", severity="critical", rank=0, gpu=0) == 1
    assert metrics.get("gpu_xid_errors_total", rank=1, xid=31) == 1
    job.until(lambda: job.said("MEMORY_LEAK") and job.said("GPU_FAULT"), "the console")
