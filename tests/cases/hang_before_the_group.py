"""One rank never reaches init_process_group."""

import os
import threading

from support import training

import rankwatch

CASE = {
    "ranks": 2,
    "expect": {"kind": "hang", "ranks": [0], "cause": "blocked", "phase": "startup"},
    "says": "1 rank in init_process_group",
}

rankwatch.init()
if os.environ["RANK"] == "0":
    threading.Event().wait()  # culprit
training.join()
