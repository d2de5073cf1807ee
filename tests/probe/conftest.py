"""The real hooks on real torch, in this process and in virtual time, so that every figure is exact."""

import gc
import sys
import traceback
from collections import OrderedDict
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from support.sim_device import Device, VirtualTime

from rankwatch import api
from rankwatch.probe.guard import Hook
from rankwatch.probe.probe import Probe
from rankwatch.probe.resume import notes
from rankwatch.probe.timing import clock, device_clock, line_follower, timeline
from rankwatch.schema import slot
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column, Live


class Watched:
    def __init__(self, time, world_size=1):
        self.time, self.spend = time, time.spend
        self.probe = Probe()
        self.context = self.probe.context
        self.context.joined = True
        self.context.info = replace(self.context.info, world_size=world_size)
        self.probe.arm(Settings())

    @property
    def live(self):
        return self.context.slot.live

    @property
    def steps(self):
        return int(self.live[Live.STEPS])

    def totals(self, step):
        at = slot.CLOSING_AT if step == "closing" else slot.record_at(step)
        return list(self.live[at : at + Column.SIZE])

    def rates(self, step):
        at = slot.record_at(step) + Column.SIZE
        return dict(zip(self.context.info.rate_labels, self.live[at + 1 : at + 1 + int(self.live[at])], strict=False))

    def change(self, step):
        before = self.totals(self.steps if step == "closing" else step - 1)
        return [now - then for now, then in zip(self.totals(step), before, strict=True)]

    def milliseconds(self, step):
        """The phases that took any time in a step, after a check that they add up to it."""
        change = self.change(step)
        phases = change[Column.PHASES : Column.HOST_BOUND]
        assert sum(phases) == pytest.approx(change[Column.SECONDS], abs=1e-7)
        rounded = {phase.value: round(seconds * 1e3, 2) for phase, seconds in zip(STEP_PHASES, phases, strict=True)}
        return {phase: value for phase, value in rounded.items() if value}

    def size(self, step):
        change = self.change(step)
        return change[Column.SAMPLES], change[Column.TOKENS]

    def sections(self):
        seconds = self.live[slot.SECTIONS_AT : slot.RING_AT]
        return {name: round(value * 1e3, 2) for name, value in zip(self.context.info.sections, seconds, strict=False)}


@pytest.fixture
def watch(monkeypatch):
    """Starts a probe whose patches are undone after the test."""
    time = VirtualTime()
    put_in_place = Hook.replace

    def undoable(hook, owner, name, *arguments):
        monkeypatch.setattr(owner, name, vars(owner).get(name) or getattr(owner, name))
        put_in_place(hook, owner, name, *arguments)

    monkeypatch.setattr(Hook, "replace", undoable)
    for hooks in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        monkeypatch.setattr(import_module("torch.optim.optimizer"), hooks, OrderedDict())
    for module in (clock, device_clock, notes, timeline):
        monkeypatch.setattr(module, "monotonic", time.now)
    monkeypatch.setattr(torch.nn.Module, "_compiled_call_impl", None)
    followed, line_events = [], line_follower.line_events
    monkeypatch.setattr(line_follower, "line_events", lambda *on: followed.append(line_events(*on)) or followed[-1])
    callbacks = list(gc.callbacks)
    started = []

    def start(*, gpu=False, meet=lambda _number, at: at, world_size=1, faults=(), nccl=False, **options):
        device = Device(time, meet, **options).install(monkeypatch.setattr) if gpu else None
        if nccl:
            device.play_nccl(monkeypatch.setattr)
        watched = Watched(time, world_size)
        watched.device = device
        monkeypatch.setattr(api, "_probe", watched.probe)
        started.append((watched, faults))
        return watched

    yield start
    for frame, _ in traceback.walk_stack(sys._getframe()):
        frame.f_trace_opcodes = False  # The probe marks pytest's own frames, and the next test's would find that.
    for lines in followed:
        lines.stop()
    gc.callbacks[:] = callbacks
    for watched, _ in started:
        watched.context.imports.stop()
    for watched, faults in started:
        assert watched.context.info.broken_hooks == faults
        assert watched.device is None or not watched.device.misuses


@pytest.fixture
def watched(watch):
    return watch()


@pytest.fixture
def world():
    """A process group of one rank."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()
