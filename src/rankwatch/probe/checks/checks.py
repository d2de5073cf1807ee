"""Passes what the hooks see to the checks of weights, data and losses, and runs a round of them when one is due."""

import math
from collections.abc import Callable
from threading import get_ident
from time import thread_time
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.probe import cuda
from rankwatch.probe.checks.cadence import Cadence
from rankwatch.probe.checks.data import Data
from rankwatch.probe.checks.losses import Losses
from rankwatch.probe.checks.optimizers import Optimizers
from rankwatch.probe.checks.outbox import Outbox, digest
from rankwatch.probe.checks.parameter_index import Built, ParameterIndex, index_parameters
from rankwatch.probe.checks.skipped_steps import SkippedSteps
from rankwatch.probe.checks.stale_optimizer import StaleOptimizer
from rankwatch.probe.checks.symptoms import Symptoms
from rankwatch.probe.checks.weights import DataParallel, Weights, parameters_of
from rankwatch.probe.checks.zero_rate import ZeroRate
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.schema.checks import Topic
from rankwatch.schema.finding import Kind
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.settings import Settings
from rankwatch.schema.symptoms import Symptom

MAX_INDEX_BUILDS = 8  # A script may build a new optimizer or model in every step.
SEARCH_STEP = 16  # If no known parameter has a gradient by this step, Python's objects are searched for the model once.
_ROUND_KINDS = {Kind.STEP_MISMATCH, Kind.WEIGHT_DIVERGENCE, Kind.DUPLICATE_DATA, Kind.NOT_LEARNING}


class Checks:
    """The checks have their own guard, apart from the hooks that call them, so a fault here leaves timing on."""

    def __init__(self, timeline: Timeline, rank_info: Callable[[], RankInfo], hook: Hook) -> None:
        self._timeline, self._rank_info = timeline, rank_info
        self._outbox = Outbox(timeline.slot)
        self.publish: Callable[[tuple[Symptom, ...]], object] = lambda _: None  # The hook `learning` sets it.
        symptoms = Symptoms(self._publish)
        self.data = Data(timeline, self._outbox, symptoms, rank_info)
        self.losses = Losses(timeline, self._outbox)
        self.group = 0  # The digest of the data-parallel group.
        self.model: Any = None  # A weak reference to the DDP model.
        self._cadence = Cadence()
        self._cost_seconds = 0.0
        self.built = Built()
        self._search = hook.guarded(self.built.search)
        self._parameter_index = ParameterIndex()
        self._index_builds = 0
        self._optimizers = Optimizers()
        self._zero_rate = ZeroRate(timeline, self._outbox, symptoms)
        self._stale = StaleOptimizer(self._outbox, symptoms, self.built)
        self._skips = SkippedSteps(timeline, self._outbox, symptoms, self.built, hook)
        self._has_owner = self._has_searched = False
        self._stepped_by_hand: Any = None  # A weak reference to a model that no optimizer trains.
        self._numbering = 0
        self._averages = self._exchanges = False
        self._choose(Settings())
        self.see_backward = hook.guarded(self._see_backward)
        self.see_epoch = hook.guarded(self._see_epoch)
        self.see_optimizer = hook.guarded(self._see_optimizer)
        self.see_new_group = hook.guarded(self._see_new_group)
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
        self.skips = self._skips if Kind.NOT_LEARNING in self._kinds else None
        self.data.find_copies(Kind.DUPLICATE_DATA in self._kinds)
        self._stated_replicas = dict(settings.layout).get("dp", 1) if settings.layout else None
        self._weights = Weights(self._outbox, settings.exempt_weights)
        self._timeline.check_at = 1 if self._kinds & _ROUND_KINDS else math.inf

    def _publish(self, symptoms: tuple[Symptom, ...]) -> None:
        self.publish(symptoms)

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
        self._optimizers.see_main(optimizer, self._timeline.steps)
        self._numbering = digest(self._numbering, name, [len(group["params"]) for group in optimizer.param_groups])

    def _see_backward(self, loss: Any) -> None:
        if self.reads_losses:
            self.losses.see(loss)
        if self._outbox.in_flight and not cuda.is_capturing():
            self._outbox.poll()
        if self.data.holding and not cuda.is_capturing():
            started_at = thread_time()
            if self.data.take(self.group):
                self._cost_seconds += thread_time() - started_at
        if self.skips is not None:
            self.skips.see_pass(loss)

    def _see_epoch(self, index_sampler: Any) -> None:
        self.data.begin_pass(index_sampler)
        if Kind.REPEATED_EPOCH in self._kinds:
            self.data.begin_epoch(index_sampler)

    def _see_optimizer(self, optimizer: Any) -> None:
        """Note a call of an optimizer's `step`, before its update."""
        if self._optimizers.see(optimizer, self._timeline.steps):
            self._meet(optimizer, unstepped=True)

    def _see_new_group(self, optimizer: Any) -> None:
        if optimizer in self._optimizers:
            self._meet(optimizer, unstepped=True)

    def _meet(self, owner: Any, *, unstepped: bool) -> None:
        """Choose the weights to compare, of an optimizer or of a model without one."""
        info, index = self._rank_info(), self._parameter_index
        if info.world_size == 1 or not self._kinds & _ROUND_KINDS:
            return
        self._has_owner = True
        is_outdated = index.version != self.built.version or not all(id(p) in index.names for p in parameters_of(owner))
        if self._index_builds < MAX_INDEX_BUILDS and is_outdated:
            self._index_builds += 1
            self._build_index()
        self._choose_weights(owner, unstepped=unstepped)

    def _build_index(self) -> None:
        self._parameter_index = index_parameters(self.built)
        self._exchanges |= self._parameter_index.splits_sequences
        self.group = self.group or self._parameter_index.widest[1]

    def _choose_weights(self, owner: Any, *, unstepped: bool) -> None:
        info = self._rank_info()
        if Kind.WEIGHT_DIVERGENCE in self._kinds and info.world_size > 1:
            expected_ranks = self._stated_replicas or info.world_size
            self._weights.data_parallel = DataParallel(self.group, info.replicas or 0, expected_ranks)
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
        step, compares = timeline.steps, info.world_size > 1 and not info.uneven_steps
        self.data.end_step()
        if step >= cadence.due:
            if compares and not self._has_owner and self.model is not None and (model := self.model()) is not None:
                self._stepped_by_hand = self.model
                self._meet(model, unstepped=False)
            self._survey(step)
            started_at = thread_time()
            if self.skips is not None:
                self.skips.tidy()
                self._zero_rate.look(self._optimizers.in_use(step))
            if compares:
                self._run_round(step)
            cost_seconds, self._cost_seconds = self._cost_seconds + thread_time() - started_at, 0.0
            cadence.advance(step, timeline.clock.at, cost_seconds, info.world_size)
        elif step >= self._zero_rate.due:
            self._zero_rate.look(self._optimizers.in_use(step))
        if is_next := step + 1 == cadence.due:
            self.data.prepare_round(compares=compares and not self._exchanges)
        timeline.check_at = cadence.due if is_next else min(cadence.due - 1, self._zero_rate.due)

    def _survey(self, step: int) -> None:
        """If what is trained has changed: choose the weights anew, and look for an optimizer that was left behind."""
        optimizers, stale = self._optimizers, self._stale
        if stale.lacks_model and not self._has_searched and step >= SEARCH_STEP and self._timeline.batches.last_passes:
            self._has_searched = True
            self.built.search()
        elif not optimizers.can_afford_survey(self._timeline.clock.at, is_urgent=stale.is_due(step)):
            return
        started_at, known = thread_time(), optimizers.known()
        by_hand = self._stepped_by_hand and self._stepped_by_hand()
        owners = known if by_hand is None else [by_hand, *known]
        has_changed = optimizers.have_changed(owners, self.built.version)
        if has_changed and self._parameter_index.version != self.built.version:
            self._build_index()
        for owner in owners if has_changed and step > 1 else ():  # Those of the first step have just been met.
            self._choose_weights(owner, unstepped=False)
        if self.skips is not None and (has_changed or stale.is_due(step)):
            stale.look(step, optimizers.in_use(step), known, self._parameter_index)
        optimizers.charge(thread_time() - started_at)

    def _run_round(self, step: int) -> None:
        outbox, batches, group = self._outbox, self._timeline.batches, self.group
        if self._averages:
            outbox.write(Topic.AVERAGED, step, group, 0)
        else:
            self._weights.check(step, infer=not self._exchanges)
        key, counts = digest(self._numbering, batches.first_synced_step), batches.counts()
        outbox.fetch([], lambda _: outbox.write(Topic.COUNTS, step, group, key, *counts))
