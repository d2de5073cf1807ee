"""Keeps each process group's sequence number in the slot, since a stuck rank can't be asked for it.

A hook writes the number of the one group that it has seen a collective on. The probe's background thread writes all of
them, for collectives that are launched from C++, where no hook sees them.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist

from rankwatch.probe import native
from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.rank import UNCOUNTED, Group
from rankwatch.schema.slot import MAX_GROUPS, SEQUENCES_AT


class KnownGroup(native.KnownGroupFields):
    def __init__(self, group: ref[Any], ranks: int) -> None:
        self.group = group  # A strong reference would keep it alive after `destroy_process_group`.
        self.ranks = ranks
        self.position = 0  # Of its sequence number in the slot, or 0 if it isn't counted.
        self.read_sequence: Callable[[Any], int] = lambda _group: UNCOUNTED  # Called with the group, if it is counted.


class Groups(native.GroupsFields):
    def __init__(self, slot: SlotWriter, on_change: Callable[[tuple[Group, ...]], None]) -> None:
        self._slot = slot
        self._on_change = on_change
        self._counted: list[Group] = []
        self._names: set[str] = set()
        self.known: dict[int, KnownGroup] = {}  # By the group's id, for as long as it lives.
        self.has_news = True  # Whether torch may have a group that isn't known yet.

    def update(self, group: Any, known: KnownGroup | None = None) -> None:
        """Write one group's sequence number to the slot. Only the training flow may call this."""
        if self.has_news or (known is None and (known := self.known.get(id(group))) is None):
            self.discover()
            known = self.known.get(id(group)) or self._remember(group)
        if known.position:
            self._slot.live[known.position] = known.read_sequence(group)

    def refresh(self) -> None:
        """Write every known group's sequence number to the slot. Any thread may call this."""
        for known in tuple(self.known.values()):
            if known.position and (group := known.group()) is not None:
                with suppress(RuntimeError):  # The group is being destroyed.
                    sequence = known.read_sequence(group)
                    if position := known.position:
                        self._slot.live[position] = sequence
        if not self._names.issuperset(tuple(dist.distributed_c10d._world.pg_names.values())):
            self.has_news = True

    def discover(self) -> None:
        """Add the groups that are new. A rank must report even those that it never uses, to show that it is behind."""
        self.has_news, before = False, len(self._counted)
        for group, name in tuple(dist.distributed_c10d._world.pg_names.items()):
            if name not in self._names:
                self._add(group, name)
        if len(self._counted) > before:
            self._on_change(tuple(self._counted))

    def distrust(self, group: Any) -> None:
        """Stop counting a group. Gloo counts sends and receives too, so after one the ranks' numbers differ."""
        self.update(group)
        known = self.known[id(group)]
        if position := known.position:
            known.position, self._slot.live[position] = 0, UNCOUNTED

    def forget(self) -> None:
        """Forget all groups. With a new default group, torch starts their names and numbers again."""
        self.has_news = True
        for known in tuple(self.known.values()):
            known.position = 0
        if self._names:
            self._counted.clear()
            self._names.clear()
            self._on_change(())

    def _remember(self, group: Any) -> KnownGroup:
        key = id(group)
        known = self.known[key] = KnownGroup(ref(group, lambda _: self.known.pop(key, None)), group.size())
        return known

    def _add(self, group: Any, name: str) -> None:
        self._names.add(name)
        known = self._remember(group)
        if len(self._counted) == MAX_GROUPS or known.ranks < 2:
            return
        # In torch 2.6 a group with a backend for each device has no number of its own.
        devices = sorted(group._device_types, key=lambda device: device.type == "cpu")
        for read in (type(group)._get_sequence_number_for_group, *(partial(_sequence_on, each) for each in devices)):
            with suppress(RuntimeError):  # Only gloo, NCCL, UCC and XCCL have sequence numbers.
                sequence = read(group)
                break
        else:
            return
        members = dist.distributed_c10d._world.pg_group_ranks.get(group) or [0]
        known.read_sequence, known.position = read, SEQUENCES_AT + len(self._counted)
        self._slot.live[known.position] = sequence
        self._counted.append(Group(f"{name}@{min(members)}", known.ranks, _timeout_seconds(group)))


def _sequence_on(device: torch.device, group: Any) -> int:
    return int(group._get_backend(device)._get_sequence_number_for_group())


def _timeout_seconds(group: Any) -> float | None:
    backends = [group._get_backend(device) for device in group._device_types]
    timeouts = [getattr(getattr(backend, "options", None), "_timeout", None) for backend in backends]
    return min((timeout.total_seconds() for timeout in timeouts if timeout), default=None)
