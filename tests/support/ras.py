"""Made-up reports of NCCL's RAS, and a stand-in for its server."""

import json
import re
import socketserver
import threading
from contextlib import contextmanager


def as_json(*communicators, pids=None, timestamp="2026-01-05 10:00:00"):
    """A communicator maps each member's rank in the job to its counts, or to the status of a missing rank."""

    def entry(number, rank, state):
        host = f"10.0.0.{rank // 8}"
        place = {"rank": number, "host": host, "pid": pids[rank] if pids else 5000 + rank}
        place |= {"cuda_dev": rank % 8, "nvml_dev": rank % 8}
        if isinstance(state, str):
            return place | {"status": {"unresponsive": state != "absent", "considered_dead": state == "dead"}}
        counts = {"Broadcast": 0, "AllReduce": 0} | (state if isinstance(state, dict) else {"AllReduce": state})
        return place | {"status": {"init_state": 0, "async_error": counts.pop("error", 0)}, "collective_counts": counts}

    listed = []
    for index, members in enumerate(communicators):
        entries = [entry(number, *member) for number, member in enumerate(members.items())]
        listed.append(
            {
                "hash": hex(0xABC0 + index),
                "size": len(members),
                "ranks": [each for each in entries if "collective_counts" in each],
                "missing_ranks": [each for each in entries if "collective_counts" not in each],
            }
        )
    text = json.dumps({"nccl_version": "2.28.9", "timestamp": timestamp, "communicators": listed}, indent=2)
    return re.sub(r',(\s+"status": \{\s+"unresponsive")', r"\1", text) + "\n"  # As that release writes it.


def as_text(errors="", warnings="", size=16, flag="MISMATCH"):
    return f"""\
NCCL version 2.27.3 compiled with CUDA 12.8

Job summary
===========

  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      2          8            1         16       16

Communicators... (0.01s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0  {16 // size:8}         2         8  {size:8}        16   RUNNING  {flag}

Errors
======

{errors}
Warnings
========

{warnings}
"""


def behind(launched=40, pid=5011):
    return f"""\
#0-0 (00000000000000ab) MISMATCH
  Communicator ranks have different AllGather operation counts
  15 ranks have launched up to operation {launched + 1}
  Rank 11 has launched up to operation {launched} -- GPU 0 (NVML 3) managed by process {pid} on node 10.0.0.1
"""


@contextmanager
def stand_in(answer):
    """Serves `answer()` on loopback. Gives the server, whose `address` is for NCCL_RAS_ADDR."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                server.commands.append(line.decode().strip())
                if b"STATUS" in line:
                    self.wfile.write(answer().encode())
                    return
                self.wfile.write(b"OK\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.commands, server.port = [], server.server_address[1]
        server.address = f"127.0.0.1:{server.port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
