"""Times the `DataLoader`, reads the size of its batches, and passes some of them to the checks."""

from typing import Any
from weakref import WeakValueDictionary

from torch.utils.data import dataloader

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import RAISED, Hook
from rankwatch.probe.timing.batch_size import batch_size


def install(context: HookContext, hook: Hook) -> None:
    started: WeakValueDictionary[int, Any] = WeakValueDictionary()  # The loaders that have begun an epoch.

    # A loader is identified by its index sampler: its iterators share that object with it, and no other loader does.
    def before_fetch(args: tuple[Any, ...], _kwargs: object) -> Any:
        return args[0]._index_sampler if context.timeline.begin_fetch() else None

    def before_start(args: tuple[Any, ...], _kwargs: object) -> Any:
        return args[0] if context.timeline.begin_fetch() else None

    def after_start(loader: Any, _iterator: object) -> None:
        sampler, is_new = loader._index_sampler, id(loader) not in started
        started[id(loader)] = loader
        context.timeline.end_empty_fetch(id(sampler), exhausted=False, is_new=is_new)
        context.checks.see_epoch(sampler)

    def after_fetch(sampler: Any, batch: Any) -> None:
        if batch is RAISED:
            context.timeline.end_empty_fetch(id(sampler), exhausted=True)
        else:
            source, expected = id(sampler), getattr(sampler, "batch_size", None)
            context.timeline.end_fetch(source, batch_size(batch, expected if type(expected) is int else None))
            data = context.checks.data
            if data.wanted or source == data.epoch_source:
                data.hold_batch(source, batch)

    hook.bracket(dataloader.DataLoader, "__iter__", before_start, after_start)
    hook.bracket(dataloader._BaseDataLoaderIter, "__next__", before_fetch, after_fetch)
    # torchdata's loader has an `__iter__` of its own. Its iterators call torch's `__next__`.
    context.when_imported(
        "torchdata.stateful_dataloader.stateful_dataloader",
        hook,
        lambda module: hook.bracket(module.StatefulDataLoader, "__iter__", before_start, after_start),
    )
