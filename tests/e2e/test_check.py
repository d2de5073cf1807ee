"""`rankwatch.check` under torchrun, on hosts behind a switch."""

import signal
import time

import pytest
from support import nvml
from support.bridge import switched_hosts
from support.jobs import python_path, torchrun

CHECK = "-m", "rankwatch.check", "--json", "check.json"


def start(jobs, hosts, *options, ranks=1, env=lambda host: {}):
    return [host.torchrun(jobs, len(hosts), *CHECK, *options, ranks=ranks, **env(host)) for host in hosts]


def found(job):
    print(job.console.partition("Traceback")[0])
    return [(finding["kind"], finding["nodes"], finding["ranks"]) for finding in job.saved("check")["findings"]]


def patched(tmp_path, code):
    """The variables under which a node's ranks run this code first."""
    (tmp_path / "sitecustomize.py").write_text(f"import os\nif 'LOCAL_RANK' in os.environ:\n    {code}\n")
    return {"PYTHONPATH": f"{tmp_path}:{python_path()}"}


def test_healthy_nodes_pass(jobs):
    with switched_hosts(3) as hosts:
        nodes = [job.finish() for job in start(jobs, hosts)]
    assert found(nodes[0]) == []
    assert nodes[0].said("checked 3 ranks on 3 nodes") and not nodes[1].said("")
    assert len(nodes[2].saved("check")["pairs"]) == 3


@pytest.mark.parametrize(("slow", "way"), [(0, "egress"), (2, "ingress")])
def test_a_throttled_node_is_named_alone(jobs, slow, way):
    with switched_hosts(3) as hosts:
        hosts[slow].throttle(way)
        began = time.monotonic()
        nodes = [job.finish(status=1) for job in start(jobs, hosts)]
    print(f"{time.monotonic() - began:.1f} s")
    assert found(nodes[0]) == [("slow_link", [f"node-{slow}"], [slow])]
    assert nodes[0].said("--exclude")[0].endswith(f" --exclude=node-{slow}")


def test_it_goes_on_when_rank_0_hangs_in_an_all_reduce(jobs, tmp_path):
    # The child that runs the test stops its rank, and then itself.
    stop = f"[os.kill(pid, {signal.SIGSTOP:d}) for pid in (os.getppid(), os.getpid())]"
    hang = patched(tmp_path, f"import torch.distributed as d; d.all_reduce = lambda *_: {stop}")
    with switched_hosts(3) as hosts:
        nodes = start(jobs, hosts, "--timeout=6", env=lambda host: {} if host.number else hang)
        others = [job.finish(status=1) for job in nodes[1:]]
    assert found(others[0]) == found(others[1]) == [("hang", ["node-0"], [0])]
    assert others[0].said("--exclude=node-0")


def test_it_ends_when_the_node_with_the_store_freezes(jobs, tmp_path):
    freeze = patched(
        tmp_path, "import torch.distributed as d, time; d.all_reduce = lambda *_: (open('now', 'w'), time.sleep(99))"
    )
    with switched_hosts(3) as hosts:
        first, *others = start(jobs, hosts, "--timeout=5", env=lambda host: {} if host.number else freeze)
        first.until((first.folder / "now").exists, "the first all-reduce")
        first.kill(how=signal.SIGSTOP)
        for job in others:
            assert found(job.finish(status=1)) == [("node_lost", ["node-0"], [])]


def test_wrong_sums_and_a_faulty_gpu_on_one_node(jobs, tmp_path, nvml_library):
    cards = [nvml.h100(0), nvml.h100(1, clock_reasons=0x40, sm_mhz=345)]
    gpus = nvml.play(nvml_library, tmp_path / "gpus", cards) | {"RANKWATCH_GPUS": "0,1", "RANKWATCH_NODE": "alone"}
    flip = "lambda tensor, *op, real=d.all_reduce: (real(tensor, *op), op or tensor[-1].add_(1))"
    corrupt = patched(tmp_path, f"import torch.distributed as d; d.all_reduce = {flip}")
    job = jobs.start([*torchrun(2), *CHECK], **gpus | corrupt).finish(status=1)
    assert found(job) == [("gpu_throttled", ["alone"], [1]), ("gpu_fault", ["alone"], [0, 1])]
