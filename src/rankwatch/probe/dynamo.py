"""Keeps `torch.compile` from compiling the probe's own functions."""

import sys
from functools import cache
from types import CodeType
from typing import Any

import torch

from rankwatch.probe.guard import Hook


def run_uncompiled(code: CodeType, *, with_callees: bool = False) -> None:
    """Tell Dynamo never to compile this code or the functions defined in it, and optionally whatever they call.

    It calls Dynamo's C functions, because importing `torch._dynamo` takes seconds.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        frames.set_code_exec_strategy(code, _skipping(with_callees))
    else:
        frames.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            run_uncompiled(constant, with_callees=with_callees)


@cache
def _skipping(with_callees: bool) -> object:
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    return frames._FrameExecStrategy(actions.SKIP, actions.SKIP if with_callees else actions.DEFAULT)


def hide_from_dynamo() -> None:
    """Mark all the probe's functions as not to be compiled. Dynamo would compile any that runs after a graph break."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("rankwatch.probe.", "rankwatch.profiling.", "rankwatch.api", "rankwatch.base.records")):
            for member in vars(module).values():
                if getattr(member, "__module__", None) == name:
                    for function in vars(member).values() if isinstance(member, type) else [member]:
                        if hasattr(function, "__code__"):
                            run_uncompiled(function.__code__)
    run_uncompiled(Hook.guarded.__code__, with_callees=True)  # Unlike a bracket, it never calls the script's code.
