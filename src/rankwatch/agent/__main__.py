"""The agent's entry point. A rank starts it as `python -m rankwatch.agent NODE_FOLDER`."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from rankwatch.base.lean_imports import lean_imports

with lean_imports():
    from rankwatch.base.log import redact
    from rankwatch.base.node_folder import NodeFolder
    from rankwatch.base.text import say
    from rankwatch.schema.signals import SignalWatch


def main() -> None:
    signals = SignalWatch()
    folder = NodeFolder(Path(sys.argv[1]))
    try:
        elected = folder.lock("agent") is not None
        (folder.path / "starting").unlink(missing_ok=True)
        if elected:
            _run(folder, signals)
    except Exception as error:
        if folder.is_first("agent-crashed"):
            say(f"the agent failed ({type(error).__name__}: {redact(str(error))}). Training goes on.")
        with suppress(OSError):  # One byte for each crash. The ranks stop restarting an agent that keeps crashing.
            folder.write("crashes", (folder.read("crashes") or b"") + b"x")
    os._exit(0)  # A normal exit could wait for a thread that is stuck in NVML.


def _run(folder: NodeFolder, signals: SignalWatch) -> None:
    """The imports are in here so that a missing library gives one console line, like any other failure."""
    with lean_imports():
        from rankwatch.agent.log import AgentLog

    log = AgentLog(folder)
    with log.capturing():
        with lean_imports():
            from rankwatch.agent.agent import Agent

        Agent(folder, signals, log).run()


main()
