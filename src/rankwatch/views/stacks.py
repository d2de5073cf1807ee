"""Grouped stacks, as text."""

from itertools import groupby

from rankwatch.base.frames import is_users
from rankwatch.base.text import name_ranks, plural, printable
from rankwatch.schema.stack_request import StackGroup, Stacks


def render(stacks: Stacks, *, every_frame: bool) -> str:
    blocks = ["\n".join(map(printable, _lines(group, every_frame))) for group in stacks.stacks]
    if stacks.missing:
        blocks.append(f"No stack from {name_ranks(stacks.missing)}: ended, out of reach, or not to be read by py-spy.")
    return "\n\n".join(blocks) or "No rank has reported yet."


def _lines(group: StackGroup, every_frame: bool) -> list[str]:
    """Format a stack, innermost frame first. Of consecutive library frames, only the first and last are kept."""
    thread = "" if group.thread == "MainThread" else f", thread {group.thread}"
    lines = [name_ranks(group.ranks) + (", loader worker" if group.process == "worker" else "") + thread]
    for own, frames in groupby(group.frames, key=lambda frame: is_users(frame.file)):
        texts = [f"  {'>' if own else ' '} {frame.function}  {frame.file}:{frame.line}" for frame in frames]
        if not own and not every_frame and len(texts) > 3:
            texts[1:-1] = [f"    … {plural(len(texts) - 2, 'more frame')}"]
        lines += texts
    return lines
