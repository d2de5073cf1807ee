"""Shows the checks what decides whether a model learns: its loss scaler, its loaders, and what DDP reduces."""

from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import RAISED, Hook


def install(context: HookContext, hook: Hook) -> None:
    def connect() -> None:
        context.checks.publish = lambda symptoms: context.update_info(symptoms=symptoms)

    def before_scaled_step(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        optimizer, skips = args[1] if len(args) > 1 else kwargs.get("optimizer"), context.checks.skips
        return (args[0], optimizer) if skips is not None and skips.is_due(optimizer) else None

    def after_scaled_step(call: tuple[Any, Any], result: object) -> None:
        if result is not RAISED and (skips := context.checks.skips) is not None:
            skips.see_scaler(*call)

    def before_iterator(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        context.checks.data.see_loader(kwargs.get("loader", args[-1]))

    def before_reducer(args: tuple[Any, ...], _kwargs: object) -> None:
        context.checks.built.add_wrapper(args[0])

    def after_new_group(optimizer: Any, _result: object) -> None:
        context.checks.see_new_group(optimizer)

    connect()
    context.on_fork.append(connect)
    hook.bracket(torch.amp.GradScaler, "step", before_scaled_step, after_scaled_step)
    hook.bracket(dataloader._BaseDataLoaderIter, "__init__", before_iterator)
    hook.bracket(DistributedDataParallel, "_ddp_init_helper", before_reducer)
    hook.bracket(torch.optim.Optimizer, "add_param_group", lambda args, _: args[0], after_new_group)
