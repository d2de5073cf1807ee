"""Takes digests of training batches.

One in each round finds ranks that train on the same data. The first few of each shuffled epoch find an epoch that
repeats an earlier one's order. It also passes batches on to `samples.py` and `reuse.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch.utils import data

from rankwatch.probe.checks.contents import BatchDigest, digest_batch
from rankwatch.probe.checks.loaders import Loader
from rankwatch.probe.checks.outbox import Outbox, digest
from rankwatch.probe.checks.reuse import Reuse
from rankwatch.probe.checks.samples import Samples
from rankwatch.probe.checks.symptoms import Symptoms
from rankwatch.probe.timing.batch_size import batch_size
from rankwatch.probe.timing.batches import MODEL_INPUT
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.schema.checks import LISTING_RANKS, Topic
from rankwatch.schema.rank import RankInfo

EPOCH_BATCHES = 4  # This many don't repeat by chance, and a look at one batch before training isn't an epoch.
MAX_INPUTS = 4  # The most calls of the model whose inputs are held for one backward pass, to bound the memory.
MAX_LOADERS = 16  # Some loops build a new loader for each epoch.
_UNKNOWN = Loader()
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass
class _Epoch:
    step: int
    length: int
    taken: int = 0
    batches: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)


class Data:
    """Holds a batch from its fetch until the next backward pass, which shows whether it was used for training."""

    def __init__(
        self, timeline: Timeline, outbox: Outbox, symptoms: Symptoms, rank_info: Callable[[], RankInfo]
    ) -> None:
        self._timeline, self._outbox, self._rank_info = timeline, outbox, rank_info
        self.wanted = False  # Whether the hooks should pass on the next batch, and the model's next inputs.
        self.epoch_source: int | None = None  # The loader whose epoch has just begun.
        self.holding = False
        self._finds_copies = self._for_round = False
        self._compares = False  # Whether a round, or a suspicion, wants the next batch and inputs.
        self._is_listed = False  # Whether the last batch was listed as it was fetched.
        self._samples = Samples(timeline, outbox)
        self._reuse = Reuse(outbox, symptoms, self._update_wanted)
        self._loaders: dict[int, Loader] = {}  # By source.
        self._epoch = _Epoch(0, 0)
        self._batch: tuple[int, Any] | None = None
        self._inputs: list[Any] = []

    @property
    def needs_hooks(self) -> bool:
        """Whether it must see the model's inputs or the backward pass. To list a known loader's batches, it needn't."""
        return self._compares or self.holding

    def find_copies(self, is_on: bool) -> None:
        """Turn the search for duplicate data on or off."""
        self._finds_copies = self._samples.is_open = is_on
        self._update_wanted()

    def prepare_round(self, *, compares: bool) -> None:
        """Ask for the next step's batch. `compares` says whether the hub compares it with other ranks'."""
        if self._finds_copies:
            self._for_round, self._reuse.passes = compares, 2
            self._samples.see_round()
            self._update_wanted()

    def end_step(self) -> None:
        self._for_round = False
        self._samples.flush()
        self.release()
        self._update_wanted()

    def see_loader(self, loader: Any) -> None:
        if self._finds_copies and get_ident() == self._timeline.thread and isinstance(loader, data.DataLoader):
            source = id(loader._index_sampler)
            self._loaders.pop(source, None)
            self._loaders[source] = Loader.of(loader)
            if len(self._loaders) > MAX_LOADERS:
                del self._loaders[next(own for own in self._loaders if own != self._timeline.batches.last_claimed)]

    def begin_pass(self, index_sampler: Any) -> None:
        if (loader := self._loaders.get(id(index_sampler))) is not None:
            self._samples.begin_pass(id(index_sampler), loader)
            self._update_wanted()

    def begin_epoch(self, index_sampler: Any) -> None:
        sampler = getattr(index_sampler, "sampler", index_sampler)
        if isinstance(sampler, _SHUFFLERS) or getattr(sampler, "shuffle", None) is True:
            self.epoch_source = id(index_sampler)
            # Only torch's own samplers are known to tell their length at once.
            length = len(sampler) if isinstance(sampler, (*_SHUFFLERS, data.DistributedSampler)) else 0
            self._epoch = _Epoch(self._timeline.steps + 1, length)

    def hold_batch(self, source: int, batch: Any) -> None:
        if self._samples.is_open:
            self._is_listed = self._samples.see_fetch(source, batch)
            if not self._samples.is_open:
                self._update_wanted()
            if (self._is_listed or not self.wanted) and not self._compares and source != self.epoch_source:
                if self.holding:
                    self.release()
                return
        self._batch, self._inputs, self.holding = (source, batch), [], True

    def hold_input(self, inputs: Any) -> None:
        if (self._compares or not self._timeline.batches.last_claimed) and torch.is_grad_enabled():
            self._inputs, self.holding = [*self._inputs[1 - MAX_INPUTS :], inputs], True

    def release(self) -> None:
        self._batch, self._inputs, self.holding = None, [], False

    def take(self, group: int) -> bool:
        """As a backward pass begins: digest the held batch if the pass trains on it, and release it.

        Returns whether that was a part of a round's work.
        """
        (source, batch), inputs = self._batch or (MODEL_INPUT, None), self._inputs
        self.release()
        step, training, info = self._timeline.steps + 1, self._timeline.batches.last_claimed, self._rank_info()
        loader, is_round = self._loaders.get(training, _UNKNOWN), self._compares
        if self._reuse.passes > 0:
            fetched = batch if source == training else None
            self._reuse.see(step, fetched, inputs, loader if training else None, info.world_size)
        if source == training:
            if self._for_round:
                self._for_round = False
                parts = [part for part in inputs if batch is None or _is_slice(part, batch)]
                digest_batch(self._outbox, [*parts, batch], partial(self._write_batch, step, group, loader.shard()))
            if source == self.epoch_source:
                self._epoch.taken += 1
                self.epoch_source = source if self._epoch.taken < EPOCH_BATCHES else None
                digest_batch(self._outbox, batch, partial(self._add_to_epoch, self._epoch))
            if self._samples.is_open and (batch is None or not self._is_listed) and info.rank < LISTING_RANKS:
                self._samples.add(source, loader, inputs if batch is None else batch, group)
        self._update_wanted()
        return is_round

    def _update_wanted(self) -> None:
        self._compares = self._for_round or self._reuse.passes > 0
        self.wanted = self._compares or self._samples.is_open

    def _write_batch(self, step: int, group: int, shard: tuple[int, ...], found: BatchDigest) -> None:
        self._outbox.write(Topic.BATCH, step, group, found.whole, *shard)

    def _add_to_epoch(self, epoch: _Epoch, found: BatchDigest) -> None:
        epoch.batches.append(found.whole)
        epoch.labels.append(found.labels)
        if len(epoch.batches) == EPOCH_BATCHES:
            # What is the same in two batches, as a mask is, says nothing of their order.
            orders = (digest(own) if len(set(own)) == EPOCH_BATCHES else 0 for own in (epoch.batches, epoch.labels))
            self._outbox.write(Topic.EPOCH, epoch.step, 0, epoch.length, *orders)


def _is_slice(inputs: Any, batch: Any) -> bool:
    """Whether the model's input may be only a part of the batch.

    Ranks may load the same batch and each take a different part of it, as under context parallelism.
    """
    part, whole = batch_size(inputs), batch_size(batch)
    return part is None or whole is None or 0 < 3 * (part[2] or part[0]) <= 2 * (whole[2] or whole[0])
