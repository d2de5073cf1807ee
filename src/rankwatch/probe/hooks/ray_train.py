"""Adapts to Ray, whose workers show torch neither the user's script nor the end of training.

Ray Train calls the training function on a thread of a worker process, catches its exception, and later kills the
worker. So the rank ends when that function does. The run's name and folder come from the driver.
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankwatch.base.text import printable
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook

_THREAD_RUNNER = "ray.train.v2._internal.execution.worker_group.thread_runner"
_TRAIN_CONTEXT = "ray.train.v2._internal.execution.context"


def install(context: HookContext, hook: Hook) -> None:
    workers = sys.modules.get("ray._private.worker")  # A worker imports it before any code of the user's.
    if workers is None or workers.global_worker.mode != workers.WORKER_MODE:
        return
    worker = workers.global_worker
    context.ends_by_kill = True

    def follow(runner: Any) -> None:
        """Follow a training function that has just been started."""
        context.timeline.thread = runner._thread.ident
        context.see_training_thread(runner._thread.name)
        # The training thread's last act is to join this one.
        hook.bracket(runner._monitor_thread, "join", lambda *_: context.close())

    def wrap(module: Any) -> None:
        hook.bracket(module.ThreadRunner, "run", lambda args, _: args[0], lambda runner, _: follow(runner))
        # This is called while the function's exception is being handled, so `close` finds it.
        hook.bracket(module, "construct_user_exception_with_traceback", lambda *_: context.close())
        with suppress(KeyError, RuntimeError):  # This worker has no training function, or not yet.
            runner = sys.modules[_TRAIN_CONTEXT].get_train_context().execution_context.training_thread_runner
            if runner.is_running():  # It is what called `init()`.
                follow(runner)

    context.when_imported(_THREAD_RUNNER, hook, wrap)
    context.script_name = hook.guarded(lambda: _driver_script(worker))
    # The driver sends its script's folder and then its working directory, unless the job has a `working_dir`.
    folders = [Path(path) for path in worker.core_worker.get_job_config().py_driver_sys_path]
    context.launch_folder = next((folder for folder in folders[-1:] if folder.is_dir()), None)


def _driver_script(worker: Any) -> str | None:
    """The name of the driver's script or module, from the command line in Ray's table of jobs."""
    jobs = sys.modules["ray._private.state"].jobs()
    words = next((job["Entrypoint"] for job in jobs if job["JobID"] == worker.current_job_id.hex()), "").split()
    for before, word in zip(["", *words], words, strict=False):
        if word.strip('"').endswith(".py"):
            return printable(Path(word.strip('"')).stem)
        if before == "-m" and word != "rankwatch.run":
            return printable(word.rpartition(".")[2])
    return None
