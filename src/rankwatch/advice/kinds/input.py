"""`input`: the job waits for its batches."""

import math

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.losses import compute_seconds, shuffling_share
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import loader_call, on_ranks, per_step
from rankwatch.base.frames import Frame
from rankwatch.base.text import plural
from rankwatch.schema.script_facts import Activity, LoaderFacts
from rankwatch.state.critical_path import Part

HEADROOM = 1.25  # Batches vary in cost, so workers that only just keep up still make the job wait.
MAX_WORKERS = 32  # For each rank. More than this exhaust memory and file descriptors before they help.
WORTH_WORKERS = 0.5  # If the free cores let workers remove less of the wait than this, the work itself has to go.
IDLE_SHARE = 0.5  # With no loader, threads that are busy for more of the time than this count as workers.
# What taking a batch from a worker costs a job that has none yet. Two small tensors took 1.6 ms at best, and 4.4 ms in
# the median on a busy machine. On a GPU, the thread that pins memory does it.
RECEIVE_SECONDS = 0.003
_IN_LOOP = (Activity.MAKING, Activity.SCRIPT)


def advise(evidence: Evidence) -> Proposal | None:
    if not evidence.recurs(Part.INPUT):
        return None
    share = 1 - shuffling_share(evidence, Part.INPUT)
    # Taking a finished batch from a worker costs the same however many workers there are.
    if (waited := evidence.seconds(Part.INPUT) * share - evidence.sampled_seconds(Activity.RECEIVING)) <= 0:
        return None
    loader = _slow_loader(evidence, waited)
    workers = (
        loader.num_workers
        if loader
        else math.ceil(evidence.sampled_seconds(Activity.WORKER) / evidence.path.seconds - IDLE_SHARE)
    )
    # The time in which loading could be hidden. Pauses don't count, since workers prefetch only a few batches.
    stepping = max(compute_seconds(evidence) + evidence.seconds(Part.SCRIPT) + evidence.path.transfer_seconds, 1e-9)
    loading = workers * (waited + stepping) if workers else waited  # Workers that the job waits for are never idle.
    wanted = min(max(math.ceil(HEADROOM * loading / stepping), workers + 1), max(MAX_WORKERS, workers))
    least_seconds, cores = _cpu_limit(evidence)
    saved = min(waited, waited + stepping - loading / wanted, evidence.path.seconds - least_seconds)
    ranks = evidence.ranks_with(Part.INPUT)
    summary = f"Waiting for batches takes {per_step(evidence, waited)}{on_ranks(ranks)}."
    if loader is not None:
        summary += f" The loader has {plural(workers, 'worker') if workers else 'no workers'}{cores}."
    adds_workers = saved >= WORTH_WORKERS * waited
    if not adds_workers:
        saved = waited
        change = "# More workers wouldn't help here. Do this work once, before training, and load its result."
    elif evidence.is_from_steps:
        change = f"# Load {math.ceil(HEADROOM * (waited + stepping) / stepping)} times as many batches at once.\n"
        change += "DataLoader(..., num_workers=...)"
    elif loader is None:
        change = "# Move the code that makes a batch into a Dataset, so that workers run it during the step.\n"
        change += f"DataLoader(dataset, batch_size=None, num_workers={wanted})"
    else:
        change = loader_call(evidence, num_workers=wanted, persistent_workers=True)
        if loader.is_iterable and workers < 2 <= wanted:
            change += "\n# Give each worker its own shard, with torch.utils.data.get_worker_info()."
    if adds_workers and not (workers or evidence.on_gpus or evidence.is_from_steps):
        accumulation = evidence.script.accumulation
        saved -= RECEIVE_SECONDS * evidence.path.steps * (accumulation.passes if accumulation else 1)
    return Proposal(
        removes={Part.INPUT: max(saved, 0.0) / evidence.seconds(Part.INPUT)},
        ranks=ranks,
        where=_line(evidence, loader, waited),
        summary=summary,
        change=change,
    )


def _slow_loader(evidence: Evidence, waited: float) -> LoaderFacts | None:
    """The training loader, unless most of the time goes to what the script does with a batch after fetching it."""
    in_loader = evidence.sampled_seconds(Activity.LOADING, Activity.SAMPLER)
    return None if in_loader < waited / 2 < evidence.sampled_seconds(*_IN_LOOP) else evidence.script.loader


def _cpu_limit(evidence: Evidence) -> tuple[float, str]:
    """The time that the run would take with every core of its fullest node in use, and a clause about those cores."""
    known = [(node.busy_cores, node.cores) for node in evidence.nodes if node.busy_cores is not None and node.cores]
    if not known:
        return 0.0, ""
    busy, cores = max(known, key=lambda pair: pair[0] / pair[1])
    return (
        evidence.path.seconds * busy / cores,
        f", and {max(cores - busy, 0):.1f} of the node's {cores:g} cores are free",
    )


def _line(evidence: Evidence, loader: LoaderFacts | None, waited: float) -> Frame | None:
    if loader is None:
        likeliest_first = (Activity.WORKER, Activity.MAKING, Activity.SHUFFLING, Activity.SCRIPT)
        return next(filter(None, (evidence.line_for(waited, activity) for activity in likeliest_first)), None)
    activities = (Activity.WORKER,) if loader.num_workers else (Activity.LOADING, Activity.SAMPLER)
    return evidence.line_for(waited, *activities) or loader.where
