"""Sees checkpoints being saved and loaded on rank 0, and follows the few steps after the start and after each save.

Its optimizer hook is registered only during those steps, so the others pay nothing.
"""

import io
import sys
from collections.abc import Callable
from importlib import import_module
from itertools import islice
from pathlib import Path
from threading import get_ident
from traceback import walk_stack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from rankwatch.probe import cuda
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import RAISED, Hook
from rankwatch.probe.resume.batch_tap import BatchTap
from rankwatch.probe.resume.notes import Notes
from rankwatch.probe.resume.readings import INDEX_FILE
from rankwatch.probe.timing.timeline import optimizer_depth
from rankwatch.schema.checkpoints import FOLLOWED_STEPS
from rankwatch.schema.phases import Phase

WARM_UP_STEPS = 100  # A script may make this many trial steps, as to compile, before it loads its checkpoint.
# Some scripts read their learning rate from `state_dict()`. So only this many calls count as saves, unless a thread of
# the script turns out to write them.
MAX_COPIES = 16
_CALLER_FRAMES = 12  # From the hook to whatever called the optimizer, through torch's and a scheduler's wrappers.
_HOOK_KEY = -1  # In torch's table of hooks. With a new key each time, Dynamo would compile again each time.

Arguments = tuple[Any, ...]


def install(context: HookContext, hook: Hook) -> None:
    watch = _Watch(context, hook)
    serialization = torch.serialization

    def first(args: Arguments, _kwargs: object) -> Any:
        return args[0] if args else None

    def wrap_saver(saver: Any) -> None:
        # `async_save` calls the first on the training thread, and the second on another.
        if hasattr(saver, "_stateful_to_state_dict"):
            hook.bracket(saver, "_stateful_to_state_dict", watch.before_save, watch.after_save)
        hook.bracket(saver, "_save_state_dict", before_distributed_save, watch.after_save)

    def before_distributed_save(args: Arguments, kwargs: dict[str, Any]) -> Any:
        return watch.before_save() and (_index_of(kwargs.get("storage_writer", args[-1] if args else None)) or True)

    def wrap_reader(filesystem: Any) -> None:
        hook.bracket(filesystem.FileSystemReader, "read_metadata", lambda args, _: watch.see_load(_index_of(args[0])))

    def wrap_safetensors(module: Any) -> None:
        if hasattr(module, "serialize_file"):
            hook.bracket(module, "serialize_file", before_file_save, watch.after_save)
        if hasattr(module, "safe_open"):
            hook.bracket(module, "safe_open", before_safe_open, disguise=_as_class)

    def before_safe_open(args: Arguments, _kwargs: object) -> None:
        watch.see_load(args[0] if args else None)

    def before_file_save(args: Arguments, _kwargs: object) -> Any:
        # A legacy save into memory is pickle's way to serialise a tensor, as in `all_gather_object`.
        return None if len(args) < 2 or isinstance(args[1], io.BytesIO) else watch.before_save() and args[1]

    def before_open(args: Arguments, _kwargs: object) -> None:
        if args[1:] == ("rb",):
            watch.see_load(args[0])

    hook.bracket(serialization, "_save", watch.before_save)
    hook.bracket(serialization._open_zipfile_writer_file, "__exit__", lambda args, _: args[0].name, watch.after_save)
    hook.bracket(
        serialization._open_zipfile_writer_buffer, "__exit__", lambda args, _: args[0].buffer, watch.after_save
    )
    hook.bracket(serialization, "_legacy_save", before_file_save, watch.after_save)
    hook.bracket(serialization, "_open_file_like", before_open)
    hook.bracket(Optimizer, "state_dict", watch.see_state_dict)
    hook.bracket(Optimizer, "load_state_dict", watch.see_optimizer_load)
    hook.bracket(Optimizer, "_patch_step_function", watch.see_new_optimizer)
    hook.bracket(torch.nn.Module, "load_state_dict", watch.see_model_load)
    hook.bracket(DataLoader, "__iter__", first, watch.see_iterator)
    context.when_imported("torch.distributed.checkpoint.state_dict_saver", hook, wrap_saver)
    context.when_imported("torch.distributed.checkpoint.filesystem", hook, wrap_reader)
    context.when_imported("safetensors.torch", hook, wrap_safetensors)
    context.when_imported(
        "torchdata.stateful_dataloader.stateful_dataloader",
        hook,
        lambda module: hook.bracket(module.StatefulDataLoader, "__iter__", first, watch.see_iterator),
    )
    context.chores.append(hook.guarded(watch.after_step))
    context.light_chores.append(hook.guarded(watch.publish))
    context.on_close.append(hook.guarded(watch.close))
    context.on_section.append(hook.guarded(watch.see_section))
    context.on_fork.append(watch.reset)


class _Watch:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self._step_hooks = import_module("torch.optim.optimizer")._global_optimizer_pre_hooks
        self._on_step = hook.guarded(self._before_update)
        self.reset()

    def reset(self) -> None:
        self._parents = getattr(self, "_notes", None)  # Freeing their CUDA events would abort a forked child.
        self._tap = BatchTap(self._context, self._hook)
        self._notes = Notes(self._context, self._tap)
        self._copies = 0
        self._is_pinned = False  # Whether the optimizer hook stays, since another thread steps an optimizer.
        self._step_hooks[_HOOK_KEY] = self._on_step

    def see_new_optimizer(self, *_: object) -> None:
        if self._notes.start is None:
            self._follow()

    def see_load(self, target: Any) -> None:
        if self._is_starting():
            self._notes.add_loaded_file(target)

    def see_model_load(self, *_: object) -> None:
        self._notes.model_loads += 1

    def see_optimizer_load(self, *_: object) -> None:
        if self._is_starting() and self._is_training_thread():
            self._notes.start_again()
            self._follow()

    def see_iterator(self, _loader: object, iterator: Any) -> None:
        if iterator is not RAISED and self._context.info.rank == 0:
            self._tap.add(iterator)
            if self._is_training_thread() and not self._context.info.infers and hasattr(iterator, "_next_data"):
                self._notes.begin_epoch(iterator)
                self._follow()

    def see_state_dict(self, *_: object) -> None:
        """The script is about to save, though perhaps in a format or on a thread that no other hook sees."""
        if self._copies < MAX_COPIES and self._notes.start is not None:
            self._copies += 1
            self.before_save()

    def before_save(self, *_: object) -> bool:
        if self._notes.start is not None and self._is_training_thread() and not cuda.is_capturing():
            self._notes.begin_save()
            self._follow()
        return True

    def after_save(self, target: Any, result: object) -> None:
        if result is not RAISED:
            self._notes.add_saved_file(target)
        if not self._is_training_thread():
            self._copies = 0
        elif not cuda.is_capturing():
            self._notes.publish()

    def after_step(self) -> None:
        """Remove the optimizer hook once its steps are noted. Between steps, torch isn't iterating over its hooks."""
        context, notes = self._context, self._notes
        has_no_optimizer = context.timeline.ended_by_hand and context.timeline.steps > FOLLOWED_STEPS
        if context.info.rank == 0 and notes.start is None and has_no_optimizer:
            notes.begin_without_optimizer()
        if context.info.rank or context.info.infers or not notes.wants_steps:
            self._tap.turn_off()
            # If the optimizer's step is compiled whole, the hook is in that graph, and removing it would recompile.
            may_be_compiled = context.timeline.ended_by_hand and not notes.has_optimizer
            if not (context.info.infers or may_be_compiled or self._is_pinned):
                self._step_hooks.pop(_HOOK_KEY, None)

    def publish(self) -> None:
        if self._context.info.rank == 0 and not cuda.is_capturing():
            self._notes.publish()

    def close(self, _failed: bool) -> None:
        self._notes.publish(at_once=True)

    def _before_update(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        notes = self._notes
        if not self._context.timeline.is_training_flow():
            self._is_pinned = True
            return
        if notes.start is not None and not notes.has_optimizer and self._is_starting():
            notes.start_again()  # A loss scaler had skipped the first steps.
        if self._context.info.rank or not notes.wants_steps or cuda.is_capturing():
            return
        if notes.start is None:
            # To load an optimizer's state, distributed checkpointing first makes it step with gradients of zero.
            callers = islice(walk_stack(sys._getframe()), _CALLER_FRAMES)
            if any(frame.f_code.co_name == "_init_optim_state" for frame, _ in callers):
                return
            self._tap.turn_on()
        notes.before_update(optimizer)

    def see_section(self, name: object) -> None:
        """Take `rankwatch.section("checkpoint")` for a save, whatever it writes."""
        if isinstance(name, str) and name == Phase.CHECKPOINT:
            self.before_save()

    def _follow(self) -> None:
        # Inside an optimizer's step, torch may be going through its hooks, and adding one would make it raise.
        if self._context.info.rank == 0 and self._notes.wants_steps and not self._is_in_step():
            self._step_hooks[_HOOK_KEY] = self._on_step
            self._tap.turn_on()

    def _is_in_step(self) -> bool:
        return _HOOK_KEY not in self._step_hooks and bool(optimizer_depth())

    def _is_starting(self) -> bool:
        return self._context.info.rank == 0 and (
            self._notes.start is None or self._context.timeline.steps <= WARM_UP_STEPS
        )

    def _is_training_thread(self) -> bool:
        return get_ident() == self._context.timeline.thread


def _as_class(wrapper: Callable[..., Any], original: Any) -> object:
    """Disguise the wrapper of a class, so that `isinstance` and an annotation such as `safe_open | None` still work."""
    methods = {"__call__": staticmethod(wrapper), "__instancecheck__": lambda _, value: isinstance(value, original)}
    metaclass = type("Disguise", (type,), methods)
    return metaclass(original.__name__, (), {"__module__": original.__module__, "__wrapped__": original})


def _index_of(storage: Any) -> Path | None:
    """The index file of a distributed checkpoint, from its reader or its writer."""
    path = getattr(storage, "path", None)
    return Path(path, INDEX_FILE) if isinstance(path, str | Path) else None
