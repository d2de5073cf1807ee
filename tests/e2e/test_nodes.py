"""Jobs of two nodes, each a network namespace with a launcher of its own."""

import sys

import pytest
from support.hosts import two_hosts
from support.jobs import line_of, need, python_path


@pytest.fixture
def hosts():
    with two_hosts() as made:
        yield made


def static(host):
    return "--nnodes=2", "--master-addr=10.77.0.1", f"--node-rank={host.number}"


def critical(findings):
    return [(f["kind"], f["ranks"], f["nodes"], f["state"]) for f in findings if f["severity"] == "critical"]


@pytest.mark.core
def test_a_remote_straggler_a_remote_hang_and_a_cut_link_with_clocks_an_hour_apart(hosts, jobs, tmp_path):
    later = [need("unshare", "util-linux"), "--time", "--fork", "--monotonic=3600", "--boottime=3600"]
    # The kernel has no namespace for the wall clock.
    (tmp_path / "sitecustomize.py").write_text("import time\ntime.time = lambda real=time.time: real() + 3600\n")
    first = hosts[0].launch(jobs, *static(hosts[0]), RANKWATCH_HANG_AFTER=8)
    second = hosts[1].launch(jobs, *static(hosts[1]), under=later, PYTHONPATH=f"{tmp_path}:{python_path()}")
    second.tell("slow")
    first.until(lambda: "culprit  rank 1 (node-1" in first.console and first.said("STRAGGLER"), "the straggler")
    assert [sample.labels["node"] for sample in first.metrics().all("steps_total")] == ["node-0", "node-1"]
    assert first.metrics().get("progress_age_seconds", rank=1) < 60
    assert not second.pids("rankwatch.hub") and not second.said("")
    before = len(critical(first.findings()))  # A busy machine can take longer than that hang timeout to start.

    hosts[1].set_wire("down")
    second.tell("hang")
    second.until(lambda: second.said("HANG: no step"), "the node to judge alone")
    line = line_of("steered", "# stuck line")
    assert f"blocked  rank 1 in other, at <module>, steered.py:{line}" in second.console
    assert first.until_finding(kind="node_lost")["nodes"] == ["node-1"]

    hosts[1].set_wire("up")
    hang = first.until_finding(kind="hang", state="open")
    assert (hang["where"]["line"], hang["evidence"]["seconds"] < 600) == (line, True)
    second.until(lambda: second.said("the hub is back"), "the link")
    second.tell("well")
    first.until_finding(id=hang["id"], state="resolved")
    first.tell("end")
    second.finish()
    report = first.finish().report()
    expected = [("node_lost", [1], ["node-1"], "resolved"), ("hang", [1], ["node-1"], "resolved")]
    assert critical(report["findings"])[before:] == expected
    assert len({(rank["state"], rank["steps"]) for rank in report["ranks"]}) == 1


@pytest.mark.parametrize("dead", [1, 0], ids=["another node", "rank 0's node"])
def test_a_node_killed_outright(hosts, jobs, dead):
    nodes = [host.launch(jobs, *static(host)) for host in hosts]
    nodes[0].until_steps(10)
    hosts[dead].set_wire("down")  # So that no last report gets out.
    nodes[dead].stop()
    nodes[1 - dead].finish(status=1)
    if dead:
        assert critical(nodes[0].report()["findings"]) == [("node_lost", [1], ["node-1"], "open")]
    assert f"NODE_LOST: {'node-1' if dead else 'the hub on node-0'} has been silent" in nodes[1 - dead].console


def test_an_elastic_job_stays_one_run_as_rank_0_moves_and_its_first_node_dies(hosts, jobs, tmp_path):
    command = "import time, torch.distributed as d; s = d.TCPStore('10.77.0.1', 29400, is_master=True); time.sleep(999)"
    jobs.start([*hosts[0].prefix, sys.executable, "-c", command])
    options = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400"]
    options += ["--rdzv-conf=is_host=0,last_call_timeout=1,keep_alive_interval=1"]
    shared = {"RANKWATCH_DIR": tmp_path / "runs", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}

    def launch(host):
        job = host.launch(jobs, *options, f"--local-addr={host.address}", **shared)
        job.runs = tmp_path / "runs"
        return job

    def layout(job):
        return [rank["node"] for rank in job.status()["ranks"] if rank["state"] == "running"]

    older = launch(hosts[1])
    older.until_steps(20)
    newer = launch(hosts[0])  # Ranks go by address, so this one gets rank 0.
    older.until(lambda: layout(older) == ["node-0", "node-1"], "the job to grow")
    assert not newer.pids("rankwatch.hub")
    steps = older.status()["steps"]
    older.until(lambda: older.report()["steps"] >= steps > 20, "the run folder")

    older.stop()
    newer.until(lambda: layout(newer) == ["node-0"], "the job to shrink")
    newer.tell("end")
    report = newer.finish().report()
    assert (report["state"], report["world_size"], len(list(newer.runs.iterdir()))) == ("finished", 1, 1)
    assert report["steps"] > steps
    assert not [finding for finding in report["findings"] if finding["kind"] == "rank_lost" and finding["ranks"]]
