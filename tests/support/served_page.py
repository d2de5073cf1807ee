"""Runs `rankwatch page` as a server."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

from support.jobs import DEADLINE_SECONDS, python_path


@contextmanager
def served(*arguments, on_terminal):
    """Yields the link. Ctrl-C must then end the command with nothing but its hint on stderr."""
    reading, writing = pty.openpty() if on_terminal else os.pipe()
    command = [sys.executable, "-m", "rankwatch", "page", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": python_path()}
    with subprocess.Popen(command, env=environment, stdout=writing, stderr=subprocess.PIPE, text=True) as process:
        os.close(writing)
        try:
            with os.fdopen(reading) as output:
                link, hint = output.readline().strip(), process.stderr.readline()
                assert f"ssh -L {link.split(':')[2].split('/')[0]}:127.0.0.1:" in hint
                yield link
                process.send_signal(signal.SIGINT)
                assert (process.wait(DEADLINE_SECONDS), process.stderr.read()) == (0, "")
        finally:
            process.kill()
