"""`host_sync`: the GPU is idle while the host reads values back, or launches its kernels."""

from statistics import fmean

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.losses import blocked_seconds, hidden_script_seconds, read_backs
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import per_step
from rankwatch.state.critical_path import Part

KEEP_ON_GPU = """\
total += loss.detach()  # Keep values on the GPU, so that the host can run ahead of it.
if step % 50 == 0:
    print(total.item())"""
CUDA_GRAPHS = 'model = torch.compile(model, mode="reduce-overhead")  # Launches the kernels as CUDA graphs.'


def advise(evidence: Evidence) -> Proposal | None:
    if not evidence.on_gpus:
        return None
    between, within = hidden_script_seconds(evidence), _idle_in_compute_seconds(evidence)
    spare = blocked_seconds(evidence) - between
    # A host that waits in read-backs has time to spare, and could use it to run ahead. One that doesn't is too slow.
    if within and between + min(within, spare) < within / 2:
        seconds, where, change = {Part.PASSES: within}, evidence.script.backward_line, CUDA_GRAPHS
        cause = "because the host launches kernels more slowly than they run"
    elif between or within:
        seconds = {Part.SCRIPT: between, Part.PASSES: min(within, spare)}
        where, change = read_backs(evidence)[0].where, KEEP_ON_GPU
        cause = "because the host waits for it to finish, and only then queues more work"
    else:
        return None
    return Proposal(
        removes={part: min(own / evidence.seconds(part), 1.0) for part, own in seconds.items() if own > 0},
        where=where,
        summary=f"The GPU is idle for {per_step(evidence, sum(seconds.values()))}, {cause}.",
        change=change,
    )


def _idle_in_compute_seconds(evidence: Evidence) -> float:
    """The GPU's idle time within forward and backward.

    CUDA events show only that the GPU kept up with the host. NVML's utilization shows for how long no kernel ran.
    """
    path = evidence.path
    known = [node.gpu_utilization_ratio for node in evidence.nodes if node.gpu_utilization_ratio is not None]
    if not known:
        return 0.0
    elsewhere = sum(path.part(part).mean_seconds for part in Part if part not in (Part.PASSES, Part.REST))
    idle = (1 - fmean(known)) * path.seconds - elsewhere
    return max(min(idle, path.host_bound_compute_seconds, evidence.seconds(Part.PASSES)), 0.0)
