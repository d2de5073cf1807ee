"""Writes the slot. Until the process is known to be a rank, it writes to private memory."""

import json
import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rankwatch.probe import native
from rankwatch.schema import slot as layout
from rankwatch.schema.slot import CLOSING_AT, Column, Live, SlotInfo


class SlotWriter(native.SlotFields):
    def __init__(self) -> None:
        self.unshare()

    def unshare(self) -> None:
        """Start again with an empty slot in private memory."""
        self._use(mmap.mmap(-1, layout.SLOT_BYTES, flags=mmap.MAP_PRIVATE))

    def withdraw(self) -> None:
        """Stop sharing: copy the slot to private memory and continue there."""
        content = self._memory[:]
        self.unshare()
        self._memory[:] = content

    def share(self, path: Path) -> None:
        """Move the slot to a file.

        Its blocks are allocated first, since a write to a hole in a full tmpfs is SIGBUS.
        """
        draft = path.with_suffix(".draft")
        descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, layout.SLOT_BYTES)
            shared = mmap.mmap(descriptor, layout.SLOT_BYTES)
            shared[:] = self._memory[:]
            draft.replace(path)
        finally:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
        self._use(shared)

    def write_info(self, info: SlotInfo) -> None:
        """Write the rank's description. The version is odd meanwhile, so that the agent can discard a partial read."""
        text = json.dumps(asdict(info)).encode()
        if len(text) > layout.MAX_INFO_BYTES:
            raise ValueError(f"the rank's description is over {layout.MAX_INFO_BYTES} bytes")
        self.live[Live.INFO_VERSION] = version = int(self.live[Live.INFO_VERSION]) | 1  # A signal may have left it odd.
        self._memory[layout.INFO_OFFSET : layout.INFO_OFFSET + len(text)] = text
        self.live[Live.INFO_BYTES] = len(text)
        self.live[Live.INFO_VERSION] = version + 1

    def write_record(self, totals: Sequence[float], rates: Sequence[float], *, closing: bool) -> None:
        step = int(totals[Column.STEP])
        at = CLOSING_AT if closing else layout.record_at(step)
        struct.pack_into(f"{Column.SIZE + 1 + len(rates)}d", self._memory, 8 * at, *totals, len(rates), *rates)
        if not closing:
            self.live[Live.PUBLISHED] = step

    def _use(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.live = memoryview(memory)[: layout.INFO_OFFSET].cast("d")
