"""Sees each call of a module while a window is open, through torch's global hooks.

Compiled code is guarded on there being no global hook. So the hooks are removed while it runs, and it is recorded as
one range. Dynamo then neither recompiles the code nor traces the hooks.
"""

import sys
from collections.abc import Callable
from traceback import walk_stack
from types import FrameType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from rankwatch.profiling.ranges import Ranges
from rankwatch.schema.profile import RowKind

Guard = Callable[[Callable[..., Any]], Callable[..., Any]]


class ModuleWatch:
    def __init__(self, ranges: Ranges, guard: Guard, on_call: Callable[[], None]) -> None:
        self._ranges, self._on_call = ranges, on_call
        self._before, self._after = guard(self._enter), guard(self._leave)
        self._note_switch = guard(self._follow_dynamo)
        self._handles: list[Any] = []
        self._has_any_hook = getattr(torch_module, "_has_any_global_hook", None)
        self._dynamo: Any = sys.modules.get("torch._dynamo.eval_frame")
        self._switch: Any = self._dynamo and self._dynamo._maybe_set_eval_frame
        self._compiled: dict[FrameType, tuple[RowKind, object] | None] = {}  # The calls in progress, and their ranges.
        self._watching = False

    def start(self) -> None:
        def switch(callback: object) -> Any:
            self._note_switch(sys._getframe(1), callback)
            return self._switch(callback)

        self._watching = True
        if self._dynamo is not None:
            # A step can end inside a compiled function.
            self._compiled = {frame: None for frame, _ in walk_stack(sys._getframe()) if self._is_entry(frame)}
            self._dynamo._maybe_set_eval_frame = switch
        if not self._compiled:
            self._hook()

    def stop(self) -> None:
        self._watching = False
        self._unhook()
        self._compiled.clear()
        if self._dynamo is not None:
            self._dynamo._maybe_set_eval_frame = self._switch

    def _enter(self, module: nn.Module, _inputs: object) -> None:
        self._on_call()
        if self._watching:
            self._ranges.enter(RowKind.MODULE, module)

    def _leave(self, module: nn.Module, _inputs: object, _output: object) -> None:
        self._ranges.leave(RowKind.MODULE, module)

    def _is_entry(self, frame: FrameType) -> bool:
        """Whether it is the wrapper that `torch.compile` returns, and not that of `torch.compiler.disable`."""
        return frame.f_globals is vars(self._dynamo) and "callback" in frame.f_code.co_freevars

    def _follow_dynamo(self, frame: FrameType, callback: object) -> None:
        """Note that compiled code begins or ends. Its wrapper sets Dynamo's callback at both moments."""
        if frame in self._compiled:
            if (opened := self._compiled.pop(frame)) is not None:
                self._ranges.leave(*opened)
            if not self._compiled:
                self._hook()
        elif callback is not None and self._is_entry(frame):
            self._unhook()
            self._compiled[frame] = None if self._compiled else self._enter_compiled(frame.f_locals.get("fn"))

    def _enter_compiled(self, function: object) -> tuple[RowKind, object] | None:
        """Begin a range for compiled code, and return it. None if it is a compiled module, which already has one."""
        if isinstance(self._ranges.innermost(), self._dynamo.OptimizedModule):
            return None
        owner = getattr(function, "__self__", None)
        opened: tuple[RowKind, object] = RowKind.COMPILED, f"(compiled {getattr(function, '__name__', 'code')})"
        if isinstance(owner, nn.Module):
            opened = RowKind.MODULE, owner
        self._ranges.enter(*opened)
        return opened

    def _hook(self) -> None:
        if self._handles or not self._watching:
            return
        if self._has_any_hook is not None:  # A compiled module would warn about these hooks, though they are removed.
            others = self._has_any_hook()
            torch_module._has_any_global_hook = lambda: others
        self._handles = [
            torch_module.register_module_forward_pre_hook(self._before),
            torch_module.register_module_forward_hook(self._after, always_call=True),
        ]

    def _unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if self._has_any_hook is not None:
            torch_module._has_any_global_hook = self._has_any_hook
