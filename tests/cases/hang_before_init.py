"""One rank never reaches rankwatch.init(), so it has no slot."""

import os
import threading

from support import training

import rankwatch

CASE = {"ranks": 2, "expect": {"kind": "hang", "ranks": [1], "cause": "blocked"}, "says": "not yet at rankwatch.init()"}

if os.environ["RANK"] == "1":
    threading.Event().wait()  # culprit
rankwatch.init()
training.join()
