"""Implements `rankwatch.section`: times a named range, and sets the phase if the name is a phase's."""

import sys
from dataclasses import dataclass
from threading import get_ident
from traceback import walk_stack

from rankwatch.base.text import encodable
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.call_path import section_lines
from rankwatch.probe.timing.timeline import Resume
from rankwatch.schema.phases import PHASES, SECTION_PHASES, Phase
from rankwatch.schema.profile import RowKind
from rankwatch.schema.settings import MAX_NAME_LENGTH
from rankwatch.schema.slot import MAX_SECTIONS

# The bucket of each phase that a section can set, by name.
_PHASE_BUCKETS = {phase.value: PHASES.index(phase) for phase in SECTION_PHASES}
_DATA_LOOKS = 8  # How many of the first `data` sections have their lines looked up. A loop has only a few.


@dataclass(frozen=True)
class _OpenSection:
    name: str
    index: int | None
    opened_at: float
    resume: Resume | None


def install(context: HookContext, hook: Hook) -> None:
    sections = _Sections(context)
    context.open_sections = sections.open_names
    context.script_calls.enter_section = hook.guarded(sections.enter)
    context.script_calls.leave_section = hook.guarded(sections.leave)


class _Sections:
    def __init__(self, context: HookContext) -> None:
        self._context = context
        self._open: list[_OpenSection] = []
        self._data_looks = 0

    def open_names(self) -> list[str]:
        return [section.name for section in self._open]

    def enter(self, name: object) -> None:
        for on_section in self._context.on_section:
            on_section(name)
        timeline = self._context.timeline
        if get_ident() != timeline.thread:
            return
        text = str(name)
        if self._data_looks < _DATA_LOOKS and text == Phase.DATA.value:
            self._report_lines()
        # A section inside itself, as in recursion, is counted once.
        index = None if any(section.name == text for section in self._open) else self._index(text)
        opened_at = timeline.clock.open_section() if index is not None else 0.0
        resume = self._context.inputs.enter_section(_PHASE_BUCKETS[text]) if text in _PHASE_BUCKETS else None
        self._open.append(_OpenSection(text, index, opened_at, resume))
        if (ranges := self._context.profile_ranges) is not None:
            ranges.enter(RowKind.SECTION, text)

    def leave(self, name: object) -> None:
        timeline = self._context.timeline
        if get_ident() != timeline.thread or not any(section.name == str(name) for section in self._open):
            return
        while True:  # Sections that a generator left open end with the one around them.
            section = self._open.pop()
            if (ranges := self._context.profile_ranges) is not None:
                ranges.leave(RowKind.SECTION, section.name)
            if section.resume is not None:
                timeline.resume_script(section.resume)
            if section.index is not None:
                timeline.clock.close_section(section.index, section.opened_at)
            if section.name == str(name):
                return

    def _report_lines(self) -> None:
        self._data_looks += 1
        for frame, _ in walk_stack(sys._getframe(1)):
            if frame.f_code.co_name == "__enter__" and frame.f_back is not None:
                if lines := section_lines(frame.f_back):
                    self._context.report_data_lines([lines])
                return

    def _index(self, name: str) -> int | None:
        """The section's position in the slot, which a new name is given here. None if the slot is full."""
        name = encodable(name[:MAX_NAME_LENGTH])
        known = self._context.info.sections
        if name in known:
            return known.index(name)
        if len(known) == MAX_SECTIONS:
            self._context.say_once("many-sections", f"only {MAX_SECTIONS} section names are timed, and not {name!r}.")
            return None
        self._context.update_info(sections=(*known, name))
        return len(known)
