"""What `rankwatch.step`, `count` and `section` do."""

from __future__ import annotations

import math
from dataclasses import dataclass
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch

from rankwatch.base.text import encodable
from rankwatch.probe import cuda
from rankwatch.probe.timing.buckets import CHECKPOINT, EVAL
from rankwatch.schema.profile import RowKind
from rankwatch.schema.settings import MAX_NAME_LENGTH
from rankwatch.schema.slot import MAX_SECTIONS

if TYPE_CHECKING:
    from rankwatch.probe.probe import Probe
    from rankwatch.probe.timing.timeline import Resume

_PHASES = {"eval": EVAL, "checkpoint": CHECKPOINT}


@dataclass(frozen=True)
class _OpenSection:
    name: str
    index: int | None
    opened_at: float
    resume: Resume | None


class Manual:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._open: list[_OpenSection] = []
        steps, sections = probe.hook("step"), probe.hook("section")
        self.step = steps.guarded(self._step)
        self.count = steps.guarded(self._count)
        self.enter_section = sections.guarded(self._enter_section)
        self.leave_section = sections.guarded(self._leave_section)

    def open_sections(self) -> list[str]:
        """Outermost first."""
        return [section.name for section in self._open]

    def _step(self, samples: Any, tokens: Any) -> None:
        if not cuda.is_capturing():
            self._probe.join()
            self._count(samples, tokens)
            self._probe.timeline.end_step_by_hand()

    def _count(self, samples: Any, tokens: Any) -> None:
        self._probe.timeline.state_size(self._amount("samples", samples), self._amount("tokens", tokens))

    def _amount(self, name: str, value: Any) -> float | None:
        if value is None:
            return None
        if isinstance(value, torch.Tensor) and (value.device.type != "cpu" or value.numel() != 1):
            problem = "a tensor that holds many values, or that only a synchronisation could read"
        elif hasattr(value, "__float__") and 0 <= float(value) < math.inf:
            return float(value)
        else:
            problem = repr(value)[:MAX_NAME_LENGTH]
        self._probe.say_once(f"bad-{name}", f"ignoring {name}=, which must be a number of 0 or more, not {problem}.")
        return None

    def _enter_section(self, name: object) -> None:
        timeline = self._probe.timeline
        if get_ident() != timeline.thread:
            return
        text = str(name)
        # A section inside itself, as in recursion, is counted once.
        index = None if any(section.name == text for section in self._open) else self._index(text)
        opened_at = timeline.clock.open_section() if index is not None else 0.0
        resume = timeline.interrupt(_PHASES[text]) if text in _PHASES else None
        self._open.append(_OpenSection(text, index, opened_at, resume))
        if (window := self._probe.profiler.window) is not None:
            window.ranges.enter(RowKind.SECTION, text)

    def _leave_section(self, name: object) -> None:
        timeline = self._probe.timeline
        if get_ident() != timeline.thread or not any(section.name == str(name) for section in self._open):
            return
        while True:  # Sections that a generator left open end with the one around them.
            section = self._open.pop()
            if (window := self._probe.profiler.window) is not None:
                window.ranges.leave(RowKind.SECTION, section.name)
            if section.resume is not None:
                timeline.resume(section.resume)
            if section.index is not None:
                timeline.clock.close_section(section.index, section.opened_at)
            if section.name == str(name):
                return

    def _index(self, name: str) -> int | None:
        name = encodable(name[:MAX_NAME_LENGTH])
        known = self._probe.info.sections
        if name in known:
            return known.index(name)
        if len(known) == MAX_SECTIONS:
            self._probe.say_once("many-sections", f"only {MAX_SECTIONS} section names are timed, and not {name!r}.")
            return None
        self._probe.describe(sections=(*known, name))
        return len(known)
