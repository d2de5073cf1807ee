import psutil
import pytest

from rankwatch.agent.collectors.node_memory import read_node_memory
from rankwatch.schema.report import NodeMemory

V2 = {
    "memory.max": 1000,
    "memory.current": 700,
    "memory.stat": "anon 400\nshmem 100\ninactive_file 50\nactive_file 120\nslab_reclaimable 30",
}
V1 = {
    "memory.limit_in_bytes": 1000,
    "memory.usage_in_bytes": 700,
    "memory.stat": "total_inactive_file 50\ntotal_active_file 150",
}


def lay_out(root, membership, folders):
    files = {"proc/self/cgroup": membership}
    files |= {f"sys/fs/cgroup/{folder}/{name}": text for folder, own in folders.items() for name, text in own.items()}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return read_node_memory(root)


@pytest.mark.parametrize(
    ("membership", "folders"),
    [
        ("0::/job", {"job": V2}),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"memory.max": "max"}}),
        ("5:cpu:/x\n4:memory:/job\n0::/", {"memory/job": V1, "memory": V1 | {"memory.limit_in_bytes": 2**63}}),
        ("4:memory:/docker/abc", {"memory": V1}),
    ],
)
def test_the_tightest_limit_counts_and_page_cache_does_not(tmp_path, membership, folders):
    assert lay_out(tmp_path, membership, folders) == NodeMemory(available_bytes=500, limit_bytes=1000)


def test_with_no_limit_it_is_the_nodes_memory(tmp_path):
    assert lay_out(tmp_path, "0::/", {}).limit_bytes == psutil.virtual_memory().total


@pytest.mark.parametrize(("own", "above", "kills_all"), [(1, 0, True), (0, 1, True), (0, 0, False)])
def test_a_cgroup_that_is_killed_whole_is_noticed(tmp_path, own, above, kills_all):
    folders = {"pod": V2 | {"memory.oom.group": above}, "pod/container": {"memory.oom.group": own}}
    assert lay_out(tmp_path, "0::/pod/container", folders).kills_all is kills_all


def test_a_new_limit_and_a_move_to_another_cgroup_are_followed(tmp_path):
    assert lay_out(tmp_path, "0::/job", {}).limit_bytes > 2000
    assert lay_out(tmp_path, "0::/job", {"job": V2}).limit_bytes == 1000
    assert lay_out(tmp_path, "0::/job", {"job": V2 | {"memory.max": 1500}}).limit_bytes == 1500
    assert lay_out(tmp_path, "0::/other", {"other": V2 | {"memory.max": 2000}}).limit_bytes == 2000
