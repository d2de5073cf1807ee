"""Reads the large parts of a run folder, shows progress, and warns of damage."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rankwatch.base.errors import InputError
from rankwatch.base.text import line, plural
from rankwatch.runs import step_log
from rankwatch.runs.run_folder import FIGURES, GAUGES, STEPS, Run, read_json
from rankwatch.runs.step_file import Damage
from rankwatch.schema.curves import SavedFigures
from rankwatch.schema.overview import Gauges

PROGRESS_SECONDS = 0.5  # A read that ends sooner shows no progress line.
LISTED_DAMAGE = 5  # More damaged ranges than this don't fit in a line or two.

# The runs whose damage has been reported. A command may read a run's steps twice, also through a copy of its `Run`.
# Copies share one path object and each `open_run` makes a new one, so the key is that object's id.
_checked: dict[int, Path] = {}


def gauges_of(run: Run) -> Gauges:
    """Read the run's gauges. They are empty if its release saved none."""
    return read_json(run.path / GAUGES, Gauges) or Gauges()


def figures_of(run: Run) -> SavedFigures:
    """Read the run's loss and other figures. They are empty if its release saved none, or with a warning if damaged."""
    try:
        return read_json(run.path / FIGURES, SavedFigures) or SavedFigures()
    except InputError as error:
        print(line(str(error)), file=sys.stderr)
        return SavedFigures()


def entries_of(run: Run) -> Iterator[step_log.Entry]:
    """Yield the run's intact entries. After the last, report any damage on stderr, once for each run."""
    damage: list[Damage] = []
    show_at, shown = time.monotonic() + PROGRESS_SECONDS, ""
    try:
        for entry in step_log.read(run.path / STEPS, damage):
            if time.monotonic() > show_at and sys.stderr.isatty():
                show_at = time.monotonic() + PROGRESS_SECONDS
                shown = f"reading step {entry.step:,} of {max(run.status.steps, entry.step):,}"
                print(f"\r{shown}", end="", file=sys.stderr, flush=True)
            if entry.steps > 0 and entry.ranks:
                yield entry
    except OSError as error:
        raise InputError(f"can't read {run.path / STEPS}: {error.strerror}") from None
    finally:
        if shown:
            print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
    if damage and id(run.path) not in _checked:
        print(line(_describe(run, damage)), file=sys.stderr)
    _checked[id(run.path)] = run.path


def warn_of_damage(run: Run) -> None:
    """Report damage in the step log, for a command that may not have read it. Does nothing if it was read."""
    if id(run.path) not in _checked:
        try:
            for _ in entries_of(run):
                pass
        except InputError as error:
            print(line(str(error)), file=sys.stderr)


def _describe(run: Run, damage: list[Damage]) -> str:
    lost = []
    for each in damage:
        first = each.after_step + 1
        if each.before_step is None:
            lost.append(f"any after step {each.after_step:,}" if each.after_step else "all")
        elif first < each.before_step:
            last = each.before_step - 1
            lost.append(f"{first:,}" if first == last else f"{first:,} to {last:,}")
    if len(lost) > LISTED_DAMAGE:
        lost[LISTED_DAMAGE:] = [f"and more in {plural(len(lost) - LISTED_DAMAGE, 'other place')}"]
    size = plural(sum(each.size_bytes for each in damage), "byte")
    return f"{run.path / STEPS} is damaged: skipped {size}. Steps lost: {'; '.join(lost) or 'none'}."
