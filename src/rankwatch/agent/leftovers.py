"""Removes the node folders of jobs that were killed together with their agents."""

import time
from contextlib import suppress

from rankwatch.base.node_folder import NodeFolder, name_prefix

MIN_AGE_SECONDS = 60.0  # A younger folder may be one whose first rank is just making its slot.


def sweep(own: NodeFolder) -> None:
    for path in own.path.parent.glob(name_prefix() + "*"):
        folder = NodeFolder(path)
        with suppress(OSError):
            old = path != own.path and time.time() - path.stat().st_mtime > MIN_AGE_SECONDS
            if old and not folder.has_live_rank() and not folder.is_locked("agent"):
                folder.remove()
