"""Reads console logs and kernel logs.

A log may say nothing of torch until its last lines. So this reader takes every text file that no other reader does, and
knows only after reading it whether it was a log.
"""

import re
from pathlib import Path

from rankwatch.base.text import plural, size
from rankwatch.detectors.postmortem.console import judge_console
from rankwatch.detectors.postmortem.kernel import judge_kernel
from rankwatch.detectors.postmortem.verdict import CONSOLE, KERNEL
from rankwatch.readers.analysis import Analysis
from rankwatch.readers.logs.parser import ERROR_FILE, read_log
from rankwatch.schema.logs import Log

READS = "a job's console log; a kernel log"
SOURCE = CONSOLE
IS_FALLBACK = True
# How many lines are parsed before the readers skip ahead, in all files together. It takes about 15 s, and has room
# for a traceback of 100 lines from each of 7,000 ranks.
ALLOWANCE_LINES = 700_000
MIN_ALLOWANCE_LINES = 200  # For each file: a traceback or two.
MAX_BINARY_SHARE = 0.1  # Of a file's first characters, more than this share undecodable means that it is no text.
_PICKLE_OR_DUMP = re.compile(r'\ufffd[\x02-\x05]|\s*\{.{0,1000}?"(?:pg_config|pg_status|entries)"\s*:', re.S)


def recognizes(start: str) -> bool:
    if _PICKLE_OR_DUMP.match(start):  # Their stacks name torch's files, as a log's do.
        return False
    return start.count("\ufffd") <= MAX_BINARY_SHARE * len(start) + 2  # Two for a UTF-16 BOM.


def read_files(paths: list[Path]) -> Analysis | None:
    """Returns None if none of the files is a log."""
    paths = [path for path in paths if path.suffix != ".json" or path.name == ERROR_FILE or len(paths) == 1]
    sizes = [path.stat().st_size for path in paths]
    total_bytes, logs = sum(sizes) or 1, []
    for path, own_bytes in zip(paths, sizes, strict=True):
        allowance = max(ALLOWANCE_LINES * own_bytes // total_bytes, MIN_ALLOWANCE_LINES)
        logs.append(read_log(path, allowance, is_one_of_many=len(paths) > 1))
    consoles, kernels = [log for log in logs if log.is_console], [log for log in logs if log.is_kernel]
    if not consoles and not kernels:
        return None
    if consoles:  # A rank's own file counts even if it is empty, since its silence is evidence.
        consoles = [log for log in logs if log.is_console or (log.is_of_one_rank and not log.is_kernel)]
    found, notes = judge_console(consoles) if consoles else ([], [])
    faults, kernel_notes = judge_kernel(kernels, [log.failed_at for log in consoles if log.failed_at and found])
    if consoles and not found and not notes:
        notes = ["No rank's error, timeout or exit is in the log. If the job hangs now, run `rankwatch attach` on it."]
    read = [_amount(kind, own) for kind, own in (("console log", consoles), ("kernel log", kernels)) if own]
    notes = [*notes, *kernel_notes, f"Read {' and '.join(read)}.", *_skipped(logs)]
    return Analysis([*found, *faults], tuple(notes), by_source={CONSOLE: found, KERNEL: faults})


def _amount(kind: str, logs: list[Log]) -> str:
    return f"{plural(sum(log.lines for log in logs), 'line')} of {plural(len(logs), kind)}"


def _skipped(logs: list[Log]) -> list[str]:
    skipped_bytes = sum(log.skipped_bytes for log in logs)
    if not skipped_bytes:
        return []
    return [
        f"There were too many errors to read them all, so {size(skipped_bytes)} in the middle were only searched for "
        "exits, timeouts and Xids. Counts are too low."
    ]
