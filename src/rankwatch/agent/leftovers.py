"""Removes the node folders of jobs that were killed together with their agents."""

import time
from contextlib import suppress

from rankwatch.base.node_folder import NodeFolder, name_prefix

MIN_AGE_SECONDS = 60.0  # A younger folder may belong to a job whose first rank is still creating its slot.


def sweep(own: NodeFolder) -> None:
    """Remove every other node folder that is old and has neither a live rank nor an agent."""
    for path in own.path.parent.glob(name_prefix() + "*"):
        folder = NodeFolder(path)
        with suppress(OSError):
            old = path != own.path and time.time() - path.stat().st_mtime > MIN_AGE_SECONDS
            if old and not folder.has_live_rank() and not folder.is_locked("agent"):
                folder.remove()
