import json

from support.jobs import rankwatch


def test_kernels_and_memory_are_charged_to_their_layers(jobs):
    job = jobs.python("real_gpu_profile").finish()
    assert not job.said("turned off")
    table = json.loads(rankwatch("profile", "--show", job.runs, "--json").stdout)
    rows = {(row["name"], row["pass"]): row for row in table["rows"]}
    assert table["notes"] == []
    for way in ("forward", "backward"):
        assert rows["0", way]["calls"] == 5
        assert rows["0", way]["self_cuda_seconds"] > 3 * rows["1", way]["self_cuda_seconds"] > 0
    assert rows["0", "forward"]["self_cuda_memory_bytes"] >= 5 * 4096 * 4096 * 4
