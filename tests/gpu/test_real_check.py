import torch
from support.jobs import torchrun


def test_the_check_passes_on_this_nodes_gpus(jobs):
    command = [*torchrun(torch.cuda.device_count()), "-m", "rankwatch.check", "--json", "check.json"]
    job = jobs.start(command, NCCL_SOCKET_IFNAME="lo").finish()
    print(job.console)
    assert job.saved("check")["findings"] == []
    assert f"FLOPS on {torch.cuda.get_device_name(0)}" in job.console
