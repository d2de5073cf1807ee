"""Reads the parts of a run folder that can be large, and shows how far it is."""

import sys
import time
from collections.abc import Iterator

from rankwatch.hub import step_log
from rankwatch.hub.run_folder import GAUGES, STEPS, Run, read_json
from rankwatch.schema.errors import InputError
from rankwatch.schema.overview import Gauges

PROGRESS_SECONDS = 0.5  # Whatever is done sooner shows no progress.


def gauges_of(run: Run) -> Gauges:
    """Empty for a run of a release that kept none."""
    return read_json(run.path / GAUGES, Gauges) or Gauges()


def entries_of(run: Run) -> Iterator[step_log.Entry]:
    show_at, shown = time.monotonic() + PROGRESS_SECONDS, ""
    try:
        for entry in step_log.read(run.path / STEPS):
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
