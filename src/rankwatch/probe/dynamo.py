"""Keeps `torch.compile` from compiling the probe's own functions."""

import sys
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
        actions = frames._FrameAction
        callees = actions.SKIP if with_callees else actions.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, callees))
    else:
        frames.skip_code(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            run_uncompiled(constant, with_callees=with_callees)


def hide_from_dynamo() -> None:
    """Mark all the probe's functions as not to be compiled. Dynamo would compile any that runs after a graph break."""
    for name, module in list(sys.modules.items()):
        if name.startswith(("rankwatch.probe.", "rankwatch.profiling.", "rankwatch.api")):
            for member in vars(module).values():
                if getattr(member, "__module__", None) == name:
                    for function in vars(member).values() if isinstance(member, type) else [member]:
                        if hasattr(function, "__code__"):
                            run_uncompiled(function.__code__)
    run_uncompiled(Hook.guarded.__code__, with_callees=True)  # Unlike a bracket, it never calls the script's code.
