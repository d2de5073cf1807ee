"""Estimates how much memory a forked process doesn't share with its parent, by sampling its page table.

Resident size doesn't change when a shared page is copied on write. `smaps` shows the copy, but it walks every page and
blocks the process's `mmap` calls meanwhile. A sample costs the same at any size, and blocks nothing for long.
"""

import mmap
import os
import re
from pathlib import Path

RUN_PAGES = 128  # A run is this many consecutive pages, whose entries are read in one call.
MAX_RUNS = 1024  # Up to 512 MiB are read exactly. A larger process is measured to a few thousandths of its size.
_ENTRY_BYTES = 8
# The top byte of an entry: present (bit 63), neither a file's nor shared memory (61), and mapped only here (56).
_OWN = 0x81
_PRIVATE_WRITABLE = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw.p ", re.MULTILINE)


def own_anonymous_bytes(pid: int) -> int:
    """The anonymous memory that only this process maps. Raises OSError if the kernel has no `pagemap`."""
    spans = _PRIVATE_WRITABLE.findall(Path(f"/proc/{pid}/maps").read_bytes())
    regions = [(int(start, 16) // mmap.PAGESIZE, int(end, 16) // mmap.PAGESIZE) for start, end in spans]
    # Runs lie at fixed addresses, so that successive samples differ only by what has changed. An odd stride doesn't
    # keep meeting the same part of arenas whose size is a power of two.
    thinning = sum(end - start for start, end in regions) // (MAX_RUNS * RUN_PAGES)
    thinning = (1 << thinning.bit_length()) + 1 if thinning else 1
    stride, pages = thinning * RUN_PAGES, 0
    with Path(f"/proc/{pid}/pagemap").open("rb", buffering=0) as table:
        for start, end in regions:
            for run in range(start - start % stride, end, stride):
                first, last = max(run, start), min(run + RUN_PAGES, end)
                if first < last:
                    entries = os.pread(table.fileno(), (last - first) * _ENTRY_BYTES, first * _ENTRY_BYTES)
                    pages += entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].count(_OWN)
    return pages * thinning * mmap.PAGESIZE
