"""`python -m rankwatch.agent FOLDER`, as the ranks start it."""

import os
import sys
from contextlib import suppress
from pathlib import Path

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
            from rankwatch.agent.agent import Agent  # In here, so that a missing library is one line too.

            Agent(folder, signals).run()
    except Exception as error:
        if folder.is_first("agent-crashed"):
            say(f"the agent failed ({type(error).__name__}: {error}). Training goes on.")
        with suppress(OSError):
            folder.write("crashes", (folder.read("crashes") or b"") + b"x")
    os._exit(0)  # A thread may be stuck in NVML.


main()
