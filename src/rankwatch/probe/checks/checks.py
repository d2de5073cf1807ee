"""Passes what the hooks see to the checks of weights, data and losses, and runs a round of them when one is due."""

import math
from collections.abc import Callable
from threading import get_ident
from time import thread_time
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist

from rankwatch.probe import cuda
from rankwatch.probe.checks.cadence import Cadence
from rankwatch.probe.checks.data import Data
from rankwatch.probe.checks.losses import Losses
from rankwatch.probe.checks.outbox import Outbox, digest
from rankwatch.probe.checks.parameter_index import Built, ParameterIndex, index_parameters
from rankwatch.probe.checks.weights import Weights, parameters_of
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.schema.checks import Topic
from rankwatch.schema.finding import Kind
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.settings import Settings

MAX_INDEX_BUILDS = 8  # A script may build a new optimizer or model in every step.
MAX_OWNERS = 64  # Optimizers or models whose parameters are looked at. Some scripts have an optimizer per parameter.
_ROUND_KINDS = {Kind.STEP_MISMATCH, Kind.WEIGHT_DIVERGENCE, Kind.DUPLICATE_DATA}


class Checks:
    """The checks have their own guard, apart from the hooks that call them, so a fault here leaves timing on."""

    def __init__(self, timeline: Timeline, rank_info: Callable[[], RankInfo], hook: Hook) -> None:
        self._timeline, self._rank_info = timeline, rank_info
        self._outbox = Outbox(timeline.slot)
        self.data = Data(timeline, self._outbox)
        self.losses = Losses(timeline, self._outbox)
        self.group = 0  # The digest of the data-parallel group.
        self.model: Any = None  # A weak reference to the DDP model.
        self._cadence = Cadence()
        self._cost_seconds = 0.0
        self.built = Built()
        self._search = hook.guarded(self.built.search)
        self._parameter_index = ParameterIndex()
        self._index_builds = self._owners = 0
        self._met: WeakSet[Any] = WeakSet()
        self._numbering = 0
        self._averages = self._exchanges = False
        self._choose(Settings())
        self.see_backward = hook.guarded(self._see_backward)
        self.see_epoch = hook.guarded(self._see_epoch)
        self.see_optimizer = hook.guarded(self._see_optimizer)
        self.see_all_reduce = hook.guarded(self._see_all_reduce)
        self.close = hook.guarded(self._outbox.poll)
        timeline.check = hook.guarded(self._end_step)

    def configure(self, settings: Settings) -> None:
        self._choose(settings)
        # Look for models built before `init()`. No DDP wrapper or mesh can exist yet unless the process group does.
        if self._kinds & _ROUND_KINDS and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._search()

    def _choose(self, settings: Settings) -> None:
        """Turn off the checks whose findings the settings ignore, so that they cost nothing."""
        self._kinds = set(Kind) - set(settings.ignore)
        self.reads_losses = Kind.NONFINITE in self._kinds
        self._weights = Weights(self._outbox, settings.exempt_weights)
        self._timeline.check_at = 1 if self._kinds & _ROUND_KINDS else math.inf

    def see_averager(self) -> None:
        """Note that the script averages its weights now and then, as in local SGD, so they may differ in between."""
        self._averages = True

    def see_all_to_all(self) -> None:
        """Note an all-to-all. With expert or sequence parallelism, ranks may differ in weights or share a batch."""
        self._exchanges = True

    def see_main_optimizer(self, name: str, optimizer: Any) -> None:
        """Add the new main optimizer to the key under which ranks' step counts are compared.

        A rank that steps an optimizer of its own for a while numbers its steps differently from then on.
        """
        self._numbering = digest(self._numbering, name, [len(group["params"]) for group in optimizer.param_groups])

    def _see_backward(self, loss: Any) -> None:
        if self.reads_losses:
            self.losses.see(loss)
        if self._outbox.in_flight and not cuda.is_capturing():
            self._outbox.poll()
        if self.data.holding and not cuda.is_capturing():
            started_at = thread_time()
            self.data.take(self.group)
            self._cost_seconds += thread_time() - started_at

    def _see_epoch(self, index_sampler: Any) -> None:
        if Kind.REPEATED_EPOCH in self._kinds:
            self.data.begin_epoch(index_sampler)

    def _see_optimizer(self, owner: Any, unstepped: bool = True) -> None:
        """Choose the weights to compare, the first time that an optimizer, or a model without one, is seen."""
        if self._owners == MAX_OWNERS or owner in self._met or not self._kinds & _ROUND_KINDS:
            return
        self._met.add(owner)
        self._owners += 1
        if self._index_builds < MAX_INDEX_BUILDS and not all(
            id(p) in self._parameter_index.names for p in parameters_of(owner)
        ):
            self._index_builds += 1
            self._parameter_index = index_parameters(self.built)
            self._exchanges |= self._parameter_index.splits_sequences
            self.group = self.group or self._parameter_index.widest[1]
        if Kind.WEIGHT_DIVERGENCE in self._kinds:
            self._weights.meet(owner, self._parameter_index, unstepped=unstepped)

    def _see_all_reduce(self, args: tuple[Any, ...]) -> None:
        """Detect hand-written weight averaging: the script all-reduces a tensor as big as its largest parameter."""
        tensors = args[1] if len(args) > 1 else ()
        for tensor in tensors if isinstance(tensors, list | tuple) else [tensors]:
            if 0 < self._weights.largest <= tensor.numel() and tensor.is_floating_point():
                # A communication hook reduces gradients, from inside the backward pass.
                self._averages |= get_ident() == self._timeline.thread and torch._C._current_graph_task_id() == -1

    def _end_step(self) -> None:
        """Run a round if one is due. It is also called one step earlier, to ask for the batch of the round's step."""
        timeline, cadence, info = self._timeline, self._cadence, self._rank_info()
        self.data.release()
        compares = info.world_size > 1 and not info.uneven_steps
        if timeline.steps >= cadence.due:
            if compares and not self._owners and self.model is not None and (model := self.model()) is not None:
                self._see_optimizer(model, False)
            started_at = thread_time()
            if compares:
                self._run_round(timeline.steps)
            cost_seconds, self._cost_seconds = self._cost_seconds + thread_time() - started_at, 0.0
            cadence.advance(timeline.steps, timeline.clock.at, cost_seconds, info.world_size)
        is_next = timeline.steps + 1 == cadence.due
        self.data.wanted = is_next and compares and not self._exchanges and Kind.DUPLICATE_DATA in self._kinds
        timeline.check_at = cadence.due if is_next else cadence.due - 1

    def _run_round(self, step: int) -> None:
        outbox, batches, group = self._outbox, self._timeline.batches, self.group
        if self._averages:
            outbox.write(Topic.AVERAGED, step, group, 0)
        else:
            self._weights.check(step, infer=not self._exchanges)
        key, counts = digest(self._numbering, batches.first_synced_step), batches.counts()
        outbox.fetch([], lambda _: outbox.write(Topic.COUNTS, step, group, key, *counts))
