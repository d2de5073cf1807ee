"""Times `torch.save` and its kin."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

import torch

from rankwatch.probe.buckets import CHECKPOINT
from rankwatch.probe.guard import Hook

if TYPE_CHECKING:
    from rankwatch.probe.probe import Probe
    from rankwatch.probe.timeline import Resume


def install(probe: Probe, hook: Hook) -> None:
    def before(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Resume | None:
        if kwargs.get("_use_new_zipfile_serialization") is False and any(isinstance(a, io.BytesIO) for a in args):
            return None  # This is how pickle serialises a tensor, as in `all_gather_object`.
        return probe.timeline.interrupt(CHECKPOINT)

    def after(resume: Resume, _result: object) -> None:
        probe.timeline.resume(resume)

    def bracket(module: object, *names: str) -> None:
        for name in names:
            if hasattr(module, name):
                hook.bracket(module, name, before, after)

    # The inner functions serve a script that imported the outer ones by name before `init()`.
    bracket(torch.serialization, "save", "_save")
    torch.save = torch.serialization.save
    saver = "torch.distributed.checkpoint.state_dict_saver"
    probe.when_imported(saver, hook, lambda module: bracket(module, "_save_state_dict"))
    probe.when_imported("torch.distributed.checkpoint", hook, lambda module: bracket(module, "save", "async_save"))
    probe.when_imported("safetensors.torch", hook, lambda module: bracket(module, "save_file", "serialize_file"))
