"""Leaves the job's command line in the node folder, without its secrets, for the hub to keep with the run."""

import json
import multiprocessing
import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.base.redaction import safe_command, secrets_of
from rankwatch.base.text import encodable
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.schema.hub_files import COMMAND_FILE, Command
from rankwatch.schema.slot import Launch

_LAUNCHERS = r"torchrun|torch\.distributed\.(run|launch)|accelerate"
_LAUNCHER_WORDS = 4  # Its name is among the first words, as in `python -u -m torch.distributed.run`.


def install(context: HookContext, hook: Hook) -> None:
    def write(folder: NodeFolder) -> None:
        with suppress(OSError):  # The folder is full, or the working directory has been removed.
            if context.launch is not None and folder.read(COMMAND_FILE) is None:
                folder.write(COMMAND_FILE, json.dumps(asdict(_command(context, context.launch))).encode())

    context.on_join.append(hook.guarded(write))


def _command(context: HookContext, launch: Launch) -> Command:
    known = [*secrets_of(os.environ), *context.settings.secrets()]
    words = _launcher_words(launch.launcher)
    launched_at = time.time() - launch.launcher.age_seconds() if words and launch.launcher else None
    script = Path(sys.argv[0] if sys.argv else "").absolute()
    # A module that was installed says nothing of the user's code.
    folders = [script.parent] if script.is_file() and "site-packages" not in script.parts else []
    words = words or _own_words(context)
    return Command(
        line=encodable(safe_command([Path(words[0]).name, *words[1:]] if words else [], known)),
        script=launch.script,
        arguments=encodable(safe_command([str(word) for word in sys.argv[1:]], known)),
        folders=tuple(encodable(str(path)) for path in (*folders, context.launch_folder or Path.cwd())),
        launched_at=launched_at,
    )


def _own_words(context: HookContext) -> list[str]:
    """The script's command line. A worker of Ray or `mp.spawn` has another one, which says nothing of the job."""
    if script := context.script_name():
        return [script]
    return [sys.executable, *map(str, sys.argv)] if multiprocessing.parent_process() else list(sys.orig_argv)


def _launcher_words(launcher: ProcessId | None) -> list[str]:
    """The launcher's command line as it was typed. It is empty if the ranks were started by some other program."""
    try:
        words = os.fsdecode(Path(f"/proc/{launcher.pid}/cmdline").read_bytes()).split("\0")[:-1] if launcher else []
    except OSError:
        return []
    for index, word in enumerate(words[:_LAUNCHER_WORDS]):
        if re.fullmatch(_LAUNCHERS, Path(word).name):
            return words if "-m" in words[:index] else words[index:]
    return []
