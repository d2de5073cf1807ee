"""Observes how the script trains, for advice: its loader, its epochs, its accumulation and its padding.

Epoch starts are timed on every rank. Everything else is seen on a few ranks, and in fewer and fewer of their steps.
"""

import sys
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from statistics import median_low
from threading import get_ident
from time import monotonic
from traceback import walk_stack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.autograd import Variable
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset, dataloader

from rankwatch.base.frames import Frame, is_installed, is_users
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import RAISED, Hook
from rankwatch.probe.padding import padding_of, sequences_in
from rankwatch.probe.script_notes import notes_of
from rankwatch.probe.timing.buckets import OPTIMIZER, WAIT
from rankwatch.probe.timing.timeline import NEVER
from rankwatch.schema.measurements import measurement_index
from rankwatch.schema.script_facts import Accumulation, LoaderFacts, Padding

EPOCH_START_SECONDS = measurement_index("epoch_start_seconds")
SPACING = 4  # Each observed step is a quarter further into the run than the last: about 60 in a million.
KEPT_STEPS = 9  # The typical step is the commonest of this many, which an epoch's short last step can't be.
MAX_PASSES = 4096  # Kept of one step. If no hook sees a script's steps, all its passes fall in one.
MAX_READS = 8  # Of padding, in one step: four batches, each as the loader gives it and as the model gets it.
MAX_LOADERS = 16  # Some loops build a new loader for each epoch.
PADDING_DIGITS, WAIT_DIGITS = 2, 2  # The facts are rounded, since each change is sent to the hub.


def install(context: HookContext, hook: Hook) -> None:
    script = _Script(context)
    hook.bracket(DataLoader, "__init__", lambda args, _: args[0], script.after_build)
    hook.bracket(DataLoader, "__iter__", script.before_epoch, script.after_epoch_start)
    # The iterators of torchdata's loader come only through here.
    hook.bracket(dataloader._BaseDataLoaderIter, "__init__", lambda args, _: script.see_loader(args[-1]))
    hook.bracket(dataloader._BaseDataLoaderIter, "__next__", script.before_fetch, script.after_fetch)
    hook.bracket(DistributedDataParallel, "_pre_forward", script.before_ddp)
    hook.bracket(Variable._execution_engine, "run_backward", script.before_backward)
    context.on_section.append(hook.guarded(script.see_section))
    context.on_close.append(hook.guarded(lambda _failed: notes_of(context).publish()))
    context.on_fork.append(script.reset)
    context.full_steps.append(script.next_step)


@dataclass(frozen=True)
class _Pass:
    """The start of a backward pass, with the clock's totals at that moment."""

    model: int  # The id of the DDP wrapper, or 0.
    syncs: bool
    optimizer_seconds: float
    wait_seconds: float


class _Script:
    def __init__(self, context: HookContext) -> None:
        self._context, self._notes = context, notes_of(context)
        self._built_at: WeakKeyDictionary[Any, Frame | None] = WeakKeyDictionary()
        self.reset()

    def reset(self) -> None:
        self._due = 0  # The next step to observe, as the number of steps that have ended before it.
        self._loaders: dict[int, LoaderFacts] = {}  # By the id of the index sampler, which a loader's iterators share.
        self._training: LoaderFacts | None = None
        self._training_source = self._last_source = self._model = 0
        self._fetch_seconds = 0.0  # Of an epoch's second batch, which with no workers is an ordinary one.
        self._passes: list[_Pass] = []  # Of the step being observed.
        self._passes_step = self._reads = 0
        self._steps: deque[Accumulation] = deque(maxlen=KEPT_STEPS)
        self._batch: tuple[tuple[int, ...], Padding | None] | None = None  # Its rows and positions, and its padding.
        self._padding_sums, self._padded_batches = [0.0, 0.0], 0

    def next_step(self) -> int:
        """The number of the next step to observe. It stays until that step's last backward pass has been summed up."""
        return self._due + 1

    def after_build(self, loader: Any, _result: object) -> None:
        if isinstance(loader, Hashable):
            self._built_at[loader] = self._notes.caller()

    def see_loader(self, loader: Any) -> None:
        if isinstance(loader, DataLoader) and get_ident() == self._context.timeline.thread:
            source = id(loader._index_sampler)
            self._loaders.pop(source, None)
            self._loaders[source] = LoaderFacts(
                where=self._built_at.get(loader) if isinstance(loader, Hashable) else None,
                num_workers=int(loader.num_workers),
                persistent_workers=bool(loader.persistent_workers),
                is_iterable=isinstance(loader.dataset, IterableDataset),
            )
            if len(self._loaders) > MAX_LOADERS:
                del self._loaders[next(iter(self._loaders))]

    def before_epoch(self, args: tuple[Any, ...], _kwargs: object) -> float | None:
        if get_ident() != self._context.timeline.thread:
            return None
        self.see_loader(args[0])
        if self._trains(id(args[0]._index_sampler)):
            return monotonic()
        if self._context.timeline.steps:
            self._notes.charge_caller("eval_line", 1.0)
        return None

    def after_epoch_start(self, started_at: float, _iterator: object) -> None:
        self._context.timeline.clock.counts[EPOCH_START_SECONDS] += monotonic() - started_at

    def before_fetch(self, args: tuple[Any, ...], _kwargs: object) -> tuple[int, int, float] | None:
        """Most fetches end here. The others are an epoch's first two, its last, and those of an observed step."""
        iterator, timeline = args[0], self._context.timeline
        if iterator._num_yielded > 1 and timeline.steps < self._due and getattr(iterator, "_tasks_outstanding", 1):
            return None
        if get_ident() != timeline.thread:
            return None
        return id(iterator._index_sampler), iterator._num_yielded, monotonic()

    def after_fetch(self, token: tuple[int, int, float], batch: object) -> None:
        source, position, started_at = token
        timeline, seconds = self._context.timeline, monotonic() - started_at
        if batch is not RAISED:
            self._last_source = source
        if not self._trains(source):
            return
        if batch is RAISED:  # The loader has run out, and stopped its workers.
            timeline.clock.counts[EPOCH_START_SECONDS] += seconds
            return
        if position == 0:
            timeline.clock.counts[EPOCH_START_SECONDS] += max(seconds - self._fetch_seconds, 0.0)
        elif position == 1 and not (self._training and self._training.num_workers):
            self._fetch_seconds = seconds
        if self._may_read() and (tensors := sequences_in(batch)):
            self._batch = tuple(tensors[0].shape[:2]), padding_of(tensors)

    def before_ddp(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._context.timeline.steps < self._due or not torch.is_grad_enabled():
            return
        self._model = id(args[0])
        self._notes.note(is_ddp=True, has_comm_hook=bool(getattr(args[0], "_comm_hooks", False)))
        # The script may have trimmed the loader's batch, so the model's input counts wherever it differs.
        if self._may_read() and (tensors := sequences_in((args[1:], kwargs))):
            shape = tuple(tensors[0].shape[:2])
            if self._batch is None or self._batch[0] != shape:
                self._batch = shape, padding_of(tensors)

    def before_backward(self, _args: object, kwargs: dict[str, Any]) -> None:
        context = self._context
        timeline, notes = context.timeline, self._notes
        if timeline.steps < self._due and not self._passes and not notes.has_news:
            return
        if torch._C._current_graph_task_id() != -1 or not kwargs.get("accumulate_grad", True):
            return
        seconds = timeline.clock.seconds
        if self._passes and timeline.steps != self._passes_step:
            self._end_observed_step(seconds[WAIT])
        if timeline.steps >= self._due and len(self._passes) < MAX_PASSES:
            if not self._passes:
                self._begin_observed_step()
            self._passes.append(_Pass(self._model, timeline.batches.will_sync, seconds[OPTIMIZER], seconds[WAIT]))
            self._count_padding()
        if get_ident() == timeline.thread:
            notes.publish()

    def see_section(self, name: object) -> None:
        if isinstance(name, str) and name in ("eval", "checkpoint") and get_ident() == self._context.timeline.thread:
            self._notes.charge_caller(f"{name}_line", 0.0)  # It yields to a line with a known cost.

    def _trains(self, source: int) -> bool:
        """Whether this is the training loader, or one that was built like it for a new epoch."""
        if source == self._training_source:
            return True
        return self._training is not None and self._loaders.get(source) == self._training and torch.is_grad_enabled()

    def _may_read(self) -> bool:
        context = self._context
        if context.timeline.steps < self._due or self._reads >= MAX_READS or not self._notes.is_wanted:
            return False
        self._reads += 1
        return True

    def _begin_observed_step(self) -> None:
        notes = self._notes
        self._passes_step = self._context.timeline.steps
        if (loader := self._loaders.get(self._last_source)) is not None:
            self._training, self._training_source = loader, self._last_source
        if notes.is_wanted:
            trainer = _trainer() if self._context.info.loop.trainer_call else None
            notes.note(loader=self._training, backward_line=notes.caller(), trainer=trainer)

    def _end_observed_step(self, wait_seconds: float) -> None:
        """Called as the next step's first pass begins, which is a whole step after this one's did."""
        passes, self._passes, self._reads = self._passes, [], 0
        step, notes = self._passes_step, self._notes
        self._due = min(step + 1 + step // SPACING, NEVER)
        synced = [(each.model, each.optimizer_seconds) for each in passes if each.syncs]
        waited, early = wait_seconds - passes[0].wait_seconds, passes[-1].wait_seconds - passes[0].wait_seconds
        is_timed = self._context.gpu is None and waited > 0  # On a GPU the host doesn't wait for a collective.
        self._steps.append(
            Accumulation(
                passes=len(passes),
                synced_passes=len(synced),
                redundant_passes=len(synced) - len(set(synced)),
                early_wait_ratio=round(early / waited, WAIT_DIGITS) if is_timed else None,
            )
        )
        usual = Counter(replace(each, early_wait_ratio=None) for each in self._steps).most_common(1)[0][0]
        ratios = [each.early_wait_ratio for each in self._steps if each.early_wait_ratio is not None]
        notes.note(accumulation=replace(usual, early_wait_ratio=median_low(ratios) if ratios else None))

    def _count_padding(self) -> None:
        batch, self._batch = self._batch, None
        if batch is not None and (padding := batch[1]) is not None:
            self._padded_batches += 1
            self._padding_sums[0] += padding.padding_ratio
            self._padding_sums[1] += padding.trimmable_ratio
            padded, trimmable = (round(total / self._padded_batches, PADDING_DIGITS) for total in self._padding_sums)
            self._notes.note(padding=Padding(padding_ratio=padded, trimmable_ratio=trimmable))


def _trainer() -> str | None:
    """The installed package that the user's outermost code has called on this stack."""
    package = found = None
    for frame, _ in walk_stack(sys._getframe()):
        if is_installed(frame.f_code.co_filename):
            package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
        elif is_users(frame.f_code.co_filename):
            found, package = package or found, None
    return found
