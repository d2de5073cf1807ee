"""Writes to the script's MLflow run.

MLflow's active run belongs to one thread, and `mlflow.log_metric` on any other would start a second run. So the
figures go through a client, by the run's id.
"""

import re
import time
from dataclasses import dataclass, field
from typing import Any

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import RAISED, Hook
from rankwatch.probe.trackers.feed import PREFIX, Feed, Update
from rankwatch.schema.figures import VALUE_PREFIX


def start(mlflow: Any, context: HookContext, hook: Hook) -> Feed:
    tracker = _Mlflow(mlflow)
    feed, client_class = Feed("mlflow", tracker, context, hook), mlflow.tracking.MlflowClient

    def after_create(client: Any, run: Any) -> None:
        if run is not RAISED:
            tracker.see_run(client, run.info.run_id)

    def before_log(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not feed.is_own_thread:
            tracker.see_run(args[0], _run_id(args, kwargs))

    def limit_retries(urllib3: Any) -> None:
        """Let a call of this thread's be retried only once.

        MLflow would go on for minutes, and draw each later pause from Python's global random state.
        """

        def after(_token: object, retry: Any) -> None:
            if retry is not RAISED:
                retry.total = 0  # It is a new object, for this request alone.

        hook.bracket(urllib3.Retry, "increment", lambda *_: feed.is_own_thread or None, after)

    context.when_imported("urllib3", hook, limit_retries)
    # Lightning's logger opens its run through a client, so that run is never the active one.
    hook.bracket(client_class, "create_run", lambda args, _: args[0], after_create)
    for method in ("log_batch", "log_metric"):
        hook.bracket(client_class, method, before_log)
    hook.bracket(client_class, "set_terminated", lambda args, kwargs: tracker.see_end(_run_id(args, kwargs), feed))
    return feed


def _run_id(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("run_id")


@dataclass(frozen=True)
class _Run:
    id: str
    client: Any = field(default=None, compare=False)  # The script's own, which knows the run's server.


class _Mlflow:
    def __init__(self, mlflow: Any) -> None:
        self._mlflow = mlflow
        self._used: _Run | None = None  # The run that the script last created or logged to.
        self._ending: _Run | None = None
        self._ended_id: str | None = None

    def see_run(self, client: Any, run_id: str) -> None:
        if run_id != self._ended_id:
            self._used = _Run(run_id, client)

    def see_end(self, run_id: str, feed: Feed) -> None:
        """Send the last update to a run that is ending, unless the job's figures go to another, such as its parent."""
        if self._active_id() is None and (self._used is None or self._used.id == run_id):
            self._ending = self._used or _Run(run_id)
            try:
                feed.flush()
            finally:
                self._ending = None
        self._ended_id = run_id
        if self._used is not None and self._used.id == run_id:
            self._used = None

    def find_run(self) -> _Run | None:
        active, used = self._active_id(), self._ending or self._used
        return used if active is None or (used is not None and used.id == active) else _Run(active)

    def send(self, run: _Run, update: Update) -> None:
        entities, at = self._mlflow.entities, int(1000 * time.time())
        (run.client or self._mlflow.tracking.MlflowClient()).log_batch(
            run.id,
            metrics=[entities.Metric(_key(name), value, at, update.step) for name, value in update.numbers.items()],
            tags=[entities.RunTag(f"{PREFIX}findings/{key}", text) for key, text in update.findings.items()],
            synchronous=True,  # In the library's own queue, they would hold up the script's points and its exit.
        )

    def _active_id(self) -> str | None:
        """The innermost active run of the first thread that has one. Before MLflow 2.18, threads shared one list."""
        stack = self._mlflow.tracking.fluent._active_run_stack
        stacks = [stack] if isinstance(stack, list) else stack.get_all_thread_values().values()
        return next((run.info.run_id for runs in stacks for run in runs[-1:]), None)


def _key(name: str) -> str:
    """A name that MLflow takes. A store on files makes it a path, so a logged value's name must be one plain part."""
    if name.startswith(VALUE_PREFIX):
        name = VALUE_PREFIX + re.sub(r"/|^\.", "_", name.removeprefix(VALUE_PREFIX))
    return PREFIX + re.sub(r"[^\w ./-]", "_", name)
