"""Writes to the script's Weights & Biases run.

A run has one step counter, which belongs to the script. So the figures are added to the row that the script commits
next, and are charted against a step of their own.
"""

from typing import Any

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.trackers.feed import PREFIX, Feed, Update

STEP = f"{PREFIX}step"


def start(wandb: Any, context: HookContext, hook: Hook) -> Feed:
    tracker = _Wandb(wandb)
    feed, run_class = Feed("wandb", tracker, context, hook), wandb.sdk.wandb_run.Run
    hook.bracket(run_class, "log", lambda args, _: tracker.see_logging(args[0]))
    # Leaving a `with` block calls only the inner one.
    hook.bracket(run_class, "_finish" if hasattr(run_class, "_finish") else "finish", lambda *_: feed.flush())
    return feed


class _Wandb:
    def __init__(self, wandb: Any) -> None:
        self._wandb = wandb
        self._logged_to: Any = None
        self._defined_in: Any = None

    def see_logging(self, run: Any) -> None:
        """A run that was opened with `reinit="create_new"` is not `wandb.run`."""
        self._logged_to = run

    def find_run(self) -> Any:
        runs = (run for run in (self._wandb.run, self._logged_to) if run is not None)
        return next((run for run in runs if not getattr(run, "_is_finished", False)), None)

    def send(self, run: Any, update: Update) -> None:
        if run is not self._defined_in:
            run.define_metric(STEP, hidden=True)
            run.define_metric(f"{PREFIX}*", step_metric=STEP)
            self._defined_in = run
        run.log({PREFIX + name: value for name, value in update.numbers.items()} | {STEP: update.step}, commit=False)
        if update.findings:  # The summary needs no row, so a hang shows though the script logs nothing more.
            run.summary.update({f"{PREFIX}findings/{key}": text for key, text in update.findings.items()})
