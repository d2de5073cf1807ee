"""What the checks of data need to know about a `DataLoader`."""

from typing import Any
from weakref import ref

from torch.utils import data

from rankwatch.base.records import Record
from rankwatch.probe.checks.outbox import digest
from rankwatch.schema.checks import Order

# These tell their length at once, and give no batch twice on purpose.
_PLAIN_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)


class Loader(Record):
    kind: tuple[object, ...] = ()  # It is the same for a loader that is built again for each epoch.
    order: Order = Order.STREAM
    workers: int = 0  # 0 unless their batches should all differ, and are known to come in turn.
    has_several_batches: bool = True
    sampler: ref[Any] | None = None  # If it is torch's own `DistributedSampler`.

    @classmethod
    def of(cls, loader: Any) -> "Loader":
        workers = int(loader.num_workers) if getattr(loader, "in_order", True) else 0
        kind = id(type(loader.dataset)), workers
        if isinstance(loader.dataset, data.IterableDataset):
            return cls(kind, Order.STREAM, workers)
        batches = loader._index_sampler
        sampler = batches.sampler if type(batches) is data.BatchSampler else batches
        is_plain = type(sampler) in _PLAIN_SAMPLERS
        is_distributed = getattr(type(sampler), "__iter__", None) is data.DistributedSampler.__iter__
        return cls(
            (*kind, id(type(sampler))),
            Order.RANDOM_EPOCHS if type(sampler) is data.RandomSampler else Order.EPOCHS,
            workers if is_plain else 0,
            not (is_plain or type(sampler) in (list, tuple, range)) or len(batches) > 1,
            ref(sampler) if is_distributed else None,
        )

    def shard(self) -> tuple[int, ...]:
        """How its `DistributedSampler` divides the present epoch, in the order of `Shard`. Empty if it has none."""
        sampler = self.sampler() if self.sampler else None
        if sampler is None or sampler.num_replicas < 2 or not sampler.shuffle:
            return ()
        seed = digest(int(sampler.seed) + int(sampler.epoch))
        return int(sampler.total_size), int(sampler.num_replicas), int(sampler.rank), seed
