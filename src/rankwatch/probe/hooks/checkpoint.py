"""Times the saving of checkpoints by `torch.save`, `torch.distributed.checkpoint` and safetensors."""

import io
from typing import Any

import torch

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.script_notes import notes_of
from rankwatch.probe.timing.buckets import CHECKPOINT
from rankwatch.probe.timing.timeline import Resume


def install(context: HookContext, hook: Hook) -> None:
    notes = notes_of(context)

    def before(_args: object, _kwargs: object) -> Resume | None:
        return context.timeline.interrupt(CHECKPOINT)

    def after(resume: Resume, _result: object) -> None:
        clock = context.timeline.clock
        began_at = clock.at
        context.timeline.resume(resume)
        if context.timeline.steps and resume[0] != CHECKPOINT:
            notes.charge_caller("checkpoint_line", clock.at - began_at)

    def bracket(module: object, *names: str) -> None:
        for name in names:
            if hasattr(module, name):
                hook.bracket(module, name, before, after)

    def before_legacy(args: tuple[Any, ...], kwargs: object) -> Resume | None:
        # A save into memory is no checkpoint: pickle serialises a tensor that way, as in `all_gather_object`.
        return None if isinstance(args[1], io.BytesIO) else before(args, kwargs)

    # Only inner functions are wrapped. That works however the public ones were imported, and pickle and TorchScript
    # recognise the public ones by identity.
    bracket(torch.serialization, "_save")
    bracket(torch.serialization._open_zipfile_writer_file, "__init__", "__exit__")
    hook.bracket(torch.serialization, "_legacy_save", before_legacy, after)
    saver = "torch.distributed.checkpoint.state_dict_saver"
    context.when_imported(saver, hook, lambda module: bracket(module, "_save_state_dict"))
    context.when_imported("safetensors.torch", hook, lambda module: bracket(module, "serialize_file"))
