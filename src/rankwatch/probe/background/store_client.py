"""A short-lived process that writes or reads the hub's address in the job's store.

A store call can block past its timeout, and needs torch. So neither a rank nor the agent makes one: the agent
starts this, and kills it if it takes too long. The request is JSON on standard input, which `ps` doesn't show.
"""

import json
import os
import signal
import sys
from datetime import timedelta

import torch.distributed as dist

from rankwatch.schema.slot import Store

TIMEOUT = timedelta(seconds=60)  # For connecting, which is slow while every rank of a large job does the same.
LIFETIME_SECONDS = 180  # Longer than the agent waits. It ends a client whose agent was killed.


def main() -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(LIFETIME_SECONDS)
    request = json.load(sys.stdin)
    where = Store(**request["store"])
    store: dist.Store
    if where.host and where.port:
        store = dist.TCPStore(where.host, where.port, is_master=False, timeout=TIMEOUT, wait_for_workers=False)
    else:
        store = dist.FileStore(str(where.path), -1)
    if request["value"] is not None:
        store.set(where.key, request["value"])
    store.set_timeout(timedelta(seconds=request["wait_seconds"]))
    sys.stdout.buffer.write(store.get(where.key))
    sys.stdout.flush()
    os._exit(0)  # A FileStore's destructor would count this process as one of the job's, and remove the file early.


if __name__ == "__main__":
    main()
