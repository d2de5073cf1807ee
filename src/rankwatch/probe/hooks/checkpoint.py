"""Times `torch.save` and its kin."""

import io
from typing import Any

import torch

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.buckets import CHECKPOINT
from rankwatch.probe.timing.timeline import Resume


def install(context: HookContext, hook: Hook) -> None:
    def before(_args: object, _kwargs: object) -> Resume | None:
        return context.timeline.interrupt(CHECKPOINT)

    def after(resume: Resume, _result: object) -> None:
        context.timeline.resume(resume)

    def bracket(module: object, *names: str) -> None:
        for name in names:
            if hasattr(module, name):
                hook.bracket(module, name, before, after)

    def before_legacy(args: tuple[Any, ...], kwargs: object) -> Resume | None:
        # Into memory, this is how pickle serialises a tensor, as in `all_gather_object`.
        return None if isinstance(args[1], io.BytesIO) else before(args, kwargs)

    # Inner functions only: they serve any way of importing the public ones, which pickle and TorchScript know
    # by identity.
    bracket(torch.serialization, "_save")
    bracket(torch.serialization._open_zipfile_writer_file, "__init__", "__exit__")
    hook.bracket(torch.serialization, "_legacy_save", before_legacy, after)
    saver = "torch.distributed.checkpoint.state_dict_saver"
    context.when_imported(saver, hook, lambda module: bracket(module, "_save_state_dict"))
    context.when_imported("safetensors.torch", hook, lambda module: bracket(module, "serialize_file"))
