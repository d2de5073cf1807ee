"""Trains while its MLflow server never answers, or drops each connection. It stops soon after the first call."""

import random
import socket
import sys
import time
from pathlib import Path

import mlflow
import torch

import rankwatch

rankwatch.init()
mlflow.start_run()
store = mlflow.get_tracking_uri()
server = socket.create_server(("127.0.0.1", 0))
server.setblocking(False)
mlflow.set_tracking_uri(f"http://127.0.0.1:{server.getsockname()[1]}")

weight = torch.nn.Parameter(torch.ones(1))
optimizer, calls, steps_since = torch.optim.SGD([weight], lr=0.1), [], 0
state = random.getstate()
while steps_since < 100:
    time.sleep(0.02)
    weight.square().sum().backward()
    optimizer.step()
    try:
        calls.append(server.accept()[0])
        if sys.argv[1] == "drops":
            calls[-1].close()
    except BlockingIOError:
        steps_since += bool(calls)
assert random.getstate() == state
mlflow.set_tracking_uri(store)  # So that the script's own last call is answered.
mlflow.end_run()
Path("trained").touch()
