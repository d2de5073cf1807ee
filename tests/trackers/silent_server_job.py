"""Trains while its MLflow server takes connections and never answers. It stops once a call to it is under way."""

import os
import socket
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
while steps_since < 100:
    time.sleep(0.02)
    weight.square().sum().backward()
    optimizer.step()
    try:
        calls.append(server.accept())
    except BlockingIOError:
        steps_since += bool(calls)
mlflow.set_tracking_uri(store)  # So that the script's own last call is answered.
mlflow.end_run()
Path("trained").write_text(str(os.getpid()))
