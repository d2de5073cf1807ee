"""Starts feeding each tracker in RANKWATCH_TRACKERS, once the script has imported it. It never imports one itself."""

from functools import partial
from typing import Any

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.trackers import mlflow, wandb
from rankwatch.probe.trackers.feed import Feed

_STARTS = {"wandb": wandb.start, "mlflow": mlflow.start}  # By the name of the tracker, which is also its module's.


def install(context: HookContext, hook: Hook) -> None:
    watched: set[str] = set()
    feeds: list[Feed] = []

    def start(name: str, own_hook: Hook, library: Any) -> None:
        feeds.append(_STARTS[name](library, context, own_hook))

    def watch(_folder: object) -> None:
        for name in sorted(set(context.settings.trackers) - watched):
            watched.add(name)
            own_hook = context.new_hook(name)
            context.when_imported(name, own_hook, partial(start, name, own_hook))

    def close(_failed: bool) -> None:
        for feed in feeds:
            feed.close()

    context.on_join.append(hook.guarded(watch))
    context.on_close.append(hook.guarded(close))
    context.on_fork.append(feeds.clear)
