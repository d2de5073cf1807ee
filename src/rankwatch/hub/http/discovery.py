"""Tells Prometheus where the hub is, through a file for its file discovery."""

import atexit
import json
import os
import re
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rankwatch.schema.settings import Address

WITHDRAW_SECONDS = 2.0  # How long a hub that has ended waits for a network file system.


class Listing:
    """Keeps a file with the hub's address in the discovery folder, until `withdraw`.

    The file holds only the address, so one that a killed hub leaves behind is correct for the next hub at that address.
    """

    def __init__(self, folder: Path, listening: Address, say: Callable[[str], None]) -> None:
        host = socket.gethostname()
        self._target = listening.reached_at(host)
        # The name includes the uid, since one user can't replace another's file in a sticky folder.
        self.path = folder / re.sub(r"[^\w.-]", "_", f"{host}-{listening}-{os.getuid()}.json")
        self._say = say
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="discovery", daemon=True)  # The folder may hang.
        self._thread.start()
        atexit.register(self.withdraw)  # In case the hub ends with an exception.

    def withdraw(self) -> None:
        self._ended.set()
        self._thread.join(WITHDRAW_SECONDS)

    def _keep(self) -> None:
        try:
            self._write()
        except OSError as error:
            self._say(f"can't write to {self.path.parent} ({error.strerror}), so Prometheus won't discover this job.")
            return
        self._ended.wait()
        with suppress(OSError):
            self.path.unlink()

    def _write(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix=".", suffix=".draft", dir=self.path.parent)
        draft = Path(name)
        try:
            with os.fdopen(descriptor, "w") as file:
                os.fchmod(descriptor, 0o644)  # Prometheus runs as another user.
                json.dump([{"targets": [str(self._target)]}], file)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
