"""Phrases that several detectors use."""

from collections.abc import Iterable, Sequence

from rankwatch.base.frames import Frame
from rankwatch.base.text import duration, name_ranks, plural
from rankwatch.state.job import Job

LISTED_NODES = 3  # More nodes than this are counted and not named, to keep a line short.
MAX_ERROR_SHOWN = 300  # Characters, so that an error takes at most a few lines of the console.


def locate(job: Job, ranks: tuple[int, ...]) -> str:
    """Name ranks and where they run, as in `rank 137 (node-17, GPU 1, pid 4121)` or `ranks 8-15 (node-1)`."""
    records = [job.ranks[rank] for rank in ranks if rank in job.ranks and job.ranks[rank].node]
    process = []
    if len(records) == 1:
        report = records[0].report
        process = [f"GPU {report.gpu}"] * (report.gpu is not None) + [f"pid {report.pid}"]
    return ranks_on_nodes(ranks, (record.node for record in records), process)


def ranks_on_nodes(ranks: tuple[int, ...], nodes: Iterable[str], process: Sequence[str]) -> str:
    """The text of `locate`, from the ranks' nodes. `process` describes a single rank further, such as by its pid."""
    names = sorted(set(nodes))
    parts = [*(names if len(names) <= LISTED_NODES else [plural(len(names), "node")]), *process]
    return f"{name_ranks(ranks)} ({', '.join(parts)})" if parts else name_ranks(ranks)


def first_line(error: str) -> str:
    return error.partition("\n")[0][:MAX_ERROR_SHOWN]


def line_row(where: Frame) -> tuple[str, str]:
    """The `line` row of a finding's details."""
    return "line", f"{where.file}:{where.line}, in {where.function}"


def cost(seconds: float, ratio: float) -> tuple[str, str]:
    """The `cost` row of a finding's details: the step time with the fault and without it."""
    return "cost", f"a step takes {duration(seconds)}, and would take {duration(seconds / ratio)}"


def verb(ranks: tuple[int, ...], one: str, several: str) -> str:
    """Pick the singular or plural form, by the number of ranks."""
    return one if len(ranks) == 1 else several
