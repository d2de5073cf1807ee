"""Implements `RANKWATCH_AUTO`. If that is set, `rankwatch-auto.pth` imports this module as Python starts.

Every Python process on a cluster may run this, so it is outside the `rankwatch` package and imports nothing heavy.
It waits for the script to import torch, and then for a process group or an optimizer to be made. Only then is
rankwatch itself imported. Launchers, loader workers and compile workers make neither.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing `typing` would take longer than everything else here.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The inner functions with which torch begins to make a process group or an optimizer: module, class and name.
_GROUP_TRIGGERS = (
    ("torch.distributed.distributed_c10d", "", "rendezvous"),
    ("torch.distributed.distributed_c10d", "", "_new_process_group_helper"),
)
_OPTIMIZER_TRIGGER = ("torch.optim.optimizer", "Optimizer", "_patch_step_function")

_triggers: list[tuple[object, str, object, object]] = []  # Those that are set: owner, name, wrapper and original.


class _TorchFinder:
    """A finder on `sys.meta_path` until torch has been imported. Torch is found and loaded as it would have been."""

    def __init__(self) -> None:
        self._finding = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self._finding:
            return None
        self._finding = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._finding = False
        if spec is not None and hasattr(spec.loader, "exec_module") and hasattr(spec.loader, "__dict__"):
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == "torch" and self in sys.meta_path:  # One loader may serve many modules.
                vars(loader).pop("exec_module", None)
                # A new list, since removing an item would make another thread's import skip a finder.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                _await_training()

        loader.exec_module = exec_module


def _await_training() -> None:
    _set_triggers(*_GROUP_TRIGGERS, _OPTIMIZER_TRIGGER)
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    """The forked child of a watched process is watched too, if it makes a process group of its own."""
    if not _triggers:
        _set_triggers(*_GROUP_TRIGGERS)


def _set_triggers(*places: tuple[str, str, str]) -> None:
    for module, kind, name in places:
        owner = getattr(sys.modules.get(module), kind, None) if kind else sys.modules.get(module)
        if hasattr(owner, name):  # Torch can be built without `torch.distributed`.
            _set_trigger(owner, name)


def _set_trigger(owner: object, name: str) -> None:
    import functools  # Torch has imported it.

    original = getattr(owner, name)

    @functools.wraps(original)
    def trigger(*args: Any, **kwargs: Any) -> Any:
        if not _triggers:
            return original(*args, **kwargs)
        is_outermost = getattr(owner, name) is trigger
        _start()
        # The probe may just have wrapped the original, and should see this call too.
        return (getattr(owner, name) if is_outermost else original)(*args, **kwargs)

    _triggers.append((owner, name, trigger, original))
    setattr(owner, name, trigger)


def _start() -> None:
    """Take the triggers out of torch, and start the probe."""
    while _triggers:
        owner, name, trigger, original = _triggers.pop()
        if getattr(owner, name) is trigger:  # Otherwise something has wrapped it since, and it only passes calls on.
            setattr(owner, name, original)
    may_call_init = "rankwatch" in sys.modules
    try:
        from rankwatch.api import init_automatically
    except Exception as error:
        print(f"[rankwatch] could not start ({error!r}). Training goes on unwatched.", file=sys.stderr)
    else:
        init_automatically(may_call_init=may_call_init)


if "torch" in sys.modules:
    _await_training()
elif sys.platform == "linux":
    sys.meta_path.insert(0, _TorchFinder())
