"""Takes colours, timestamps and launchers' labels off a line, and says who wrote it."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from rankwatch.schema.logs import Writer
from rankwatch.schema.rank import MAX_RANKS

MAX_WRITERS_ON_A_LINE = 16  # Ranks that write at the same moment share a line. It is rarely more than a few.
# Terminal codes, also as `cat -v` or `less` show them, and what is left of a BOM in the middle of joined files.
_ESCAPES = re.compile(r"(?:\x1b|\^\[|ESC|#033)\[[0-9;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b]{0,300}\x07|^[\ufffd\ufeff]+")
_PREFIXES = re.compile(
    r"""(?:
      \[rank(?P<rank>\d{1,5})\]:(?P<hook>\ )?                                   # torch
    | \[[A-Za-z_]{0,20}(?P<local_rank>\d{1,3})\]:                               # torchrun --tee
    | \[pod/(?P<pod>[^/\]\s]{1,253})[^\]\s]{0,64}\]\ ?                          # kubectl logs --prefix
    | \((?:[^()]{1,100}\ )?pid=(?P<pid>\d{1,9})(?:,\ ip=(?P<ip>[^)\s]{1,100}))?\)\ ?  # Ray
    | \[[^\],\s]{1,80},(?P<mpi_rank>\d{1,5})\]<std(?:out|err)>:                 # mpirun --tag-output
    | \[?(?P<time>\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?)(?:Z|[+-]\d\d:?\d\d)?\]?:?\s?
      (?:std(?:out|err)\ [FP]\ )?                                               # The container runtime's own files
    | \[?(?:[A-Z][a-z]{2}\ {1,2}\d\d?\ )?\d\d:\d\d:\d\d(?:[.,]\d{1,9})?\]?\s    # ts
    | \ {0,5}(?P<task>\d{1,5}):(?:\ |$)                                         # srun --label
    | (?=[a-z.-]{0,63}\d)(?P<host>[a-z0-9][a-z0-9.-]{1,63}):(?:\ |$)            # pdsh, which DeepSpeed uses
    | (?P<service>[a-z][a-z0-9_.-]{0,63}[-_]\d{1,4})\ {1,40}\|\ ?               # docker compose
    ){0,6}""",
    re.VERBOSE,
)
_RANK_PREFIX = re.compile(r"(?:\[default\d{1,3}\]:)?\[rank\d{1,5}\]:|\[default\d{1,3}\]:")
_LABELS = ("rank", "mpi_rank", "local_rank", "task", "pod", "host", "service", "ip", "pid")


class Line(NamedTuple):
    text: str
    number: int
    writer: Writer
    time: str | None = None
    # Torch's `sys.excepthook` wrote it, which puts a space after `[rank3]:`. Torch's logging puts none.
    from_excepthook: bool = False


def plain(text: str) -> str:
    """The line without colours, and with ordinary spaces where a web page had others."""
    return _ESCAPES.sub("", text).replace("\xa0", " ")


def split_line(text: str, number: int, of_file: Writer) -> Iterator[Line]:
    """The parts of a line, one for each process that wrote to it. `of_file` is what the file's name says."""
    text, writer, time = plain(text), of_file, None
    for _ in range(MAX_WRITERS_ON_A_LINE):
        prefixes = _PREFIXES.match(text)
        assert prefixes is not None
        if prefixes.end():
            text, time = text[prefixes.end() :], prefixes["time"] or time
            writer = _writer(writer, prefixes.group(*_LABELS))
        following = _RANK_PREFIX.search(text, 1) if "]:" in text else None
        yield Line(text[: following.start()] if following else text, number, writer, time, bool(prefixes["hook"]))
        if following is None:
            return
        text, writer = text[following.start() :], writer._replace(rank=None, local_rank=of_file.local_rank)


def rank_of(digits: str | None) -> int | None:
    return int(digits) if digits and int(digits) < MAX_RANKS else None


@lru_cache(maxsize=4096)
def _writer(known: Writer, labels: tuple[str | None, ...]) -> Writer:
    rank, mpi_rank, local_rank, task, pod, host, service, ip, pid = labels
    node = pod or host or service or ip
    label = node or task
    return Writer(
        stream=f"{known.stream} ({label})" if label else known.stream,
        rank=rank_of(rank or mpi_rank) if rank or mpi_rank else known.rank,
        local_rank=rank_of(local_rank) if local_rank else known.local_rank,
        task=rank_of(task) if task else known.task,
        host=node or known.host,
        pid=int(pid) if pid else known.pid,
    )
