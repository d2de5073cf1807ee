"""Phrases that several detectors use."""

from rankwatch.base.text import duration, name_ranks, plural
from rankwatch.state.job import Job

LISTED_NODES = 3  # More nodes than this are counted and not named, to keep a line short.


def locate(job: Job, ranks: tuple[int, ...]) -> str:
    """Name ranks and where they run, as in `rank 137 (node-17, GPU 1, pid 4121)` or `ranks 8-15 (node-1)`."""
    records = [job.ranks[rank] for rank in ranks if rank in job.ranks and job.ranks[rank].node]
    nodes = sorted({record.node for record in records})
    parts = nodes if len(nodes) <= LISTED_NODES else [plural(len(nodes), "node")]
    if len(records) == 1:
        report = records[0].report
        parts += [f"GPU {report.gpu}"] * (report.gpu is not None) + [f"pid {report.pid}"]
    return f"{name_ranks(ranks)} ({', '.join(parts)})" if parts else name_ranks(ranks)


def cost(seconds: float, ratio: float) -> tuple[str, str]:
    """The `cost` row of a finding's details: the step time with the fault and without it."""
    return "cost", f"a step takes {duration(seconds)}, and would take {duration(seconds / ratio)}"


def verb(ranks: tuple[int, ...], one: str, several: str) -> str:
    """Pick the singular or plural form, by the number of ranks."""
    return one if len(ranks) == 1 else several
