"""Keeps each process group's sequence number in the slot, since a stuck rank can't be asked for it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.rank import UNCOUNTED, Group
from rankwatch.schema.slot import MAX_GROUPS, SEQUENCES_AT


class Groups:
    """Tracks groups by name. A reference to a group would keep it alive after `destroy_process_group`."""

    def __init__(self, slot: SlotWriter, on_change: Callable[[tuple[Group, ...]], None]) -> None:
        self._slot = slot
        self._on_change = on_change
        self._known: list[Group] = []
        self._positions: dict[str, int | None] = {}
        self._devices: dict[str, torch.device | None] = {}  # The device whose backend has the number, if any.

    def refresh(self) -> None:
        """Write every group's current sequence number to the slot."""
        live = self._slot.live
        for group, name in tuple(dist.distributed_c10d._world.pg_names.items()):
            if name not in self._positions:
                self._add(group, name)
            if (position := self._positions[name]) is not None:
                live[position] = _sequence(group, self._devices[name])

    def distrust(self, group: Any) -> None:
        """Stop counting a group. Gloo counts sends and receives too, so after one the ranks' numbers differ."""
        name = dist.distributed_c10d._world.pg_names.get(group, "")
        if name not in self._positions:
            self.refresh()
        if (position := self._positions.get(name)) is not None:
            self._slot.live[position], self._positions[name] = UNCOUNTED, None

    def forget(self) -> None:
        """Forget all groups. With a new default group, torch starts their names and numbers again."""
        if self._positions:
            self._known.clear()
            self._positions.clear()
            self._on_change(())

    def _add(self, group: Any, name: str) -> None:
        self._positions[name] = None
        if len(self._known) == MAX_GROUPS or group.size() < 2:
            return
        # In torch 2.6 a group with a backend for each device has no number of its own.
        for device in (None, *sorted(group._device_types, key=lambda device: device.type == "cpu")):
            with suppress(RuntimeError):  # Only gloo, NCCL, UCC and XCCL have sequence numbers.
                _sequence(group, device)
                self._devices[name] = device
                break
        else:
            return
        members = dist.distributed_c10d._world.pg_group_ranks.get(group) or [0]
        self._positions[name] = SEQUENCES_AT + len(self._known)
        self._known.append(Group(f"{name}@{min(members)}", group.size(), _timeout_seconds(group)))
        self._on_change(tuple(self._known))


def _sequence(group: Any, device: torch.device | None) -> int:
    return int((group if device is None else group._get_backend(device))._get_sequence_number_for_group())


def _timeout_seconds(group: Any) -> float | None:
    backends = [group._get_backend(device) for device in group._device_types]
    timeouts = [getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends]
    return min((timeout.total_seconds() for timeout in timeouts if timeout), default=None)
