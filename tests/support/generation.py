"""A generation server on a Unix socket. Its front only passes requests on to an engine, which is its child."""

import multiprocessing
import socket
import subprocess
import sys
import threading
import time


def start(path, manner):
    """Start it as a daemon, so that it is nobody's child. It `works` for 12 seconds on a request, or is `stuck`."""
    subprocess.run(["sh", "-c", '"$@" &', "sh", sys.executable, __file__, path, manner], check=True)


def _engine(requests, manner):
    requests.recv()
    if manner == "stuck":
        threading.Event().wait()
    done_at = time.monotonic() + 12
    while time.monotonic() < done_at:
        sum(range(1000))
    requests.send(b"an answer")


def _serve(path, manner):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=_engine, args=(theirs, manner)).start()
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        server.listen()
        client, _ = server.accept()
        ours.send(client.recv(100))
        client.sendall(ours.recv())


if __name__ == "__main__":
    _serve(*sys.argv[1:])
