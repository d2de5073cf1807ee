import math
import os
import signal
import subprocess
import sys
from signal import SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2

import pytest
from support.jobs import free_port, python_path, wait_for
from support.nodes import Cluster

from rankwatch.hub import lifetime
from rankwatch.runs import run_folder
from rankwatch.schema.ending import Ending, ReceivedSignal


@pytest.mark.parametrize(
    ("number", "seconds_before_end", "ending", "scraped", "stays"),
    [
        (SIGTERM, 1, Ending(signal=SIGTERM), False, 19),
        (SIGTERM, 1, Ending(signal=SIGTERM), True, 7),
        (SIGTERM, 19, Ending(status=0), False, 7),
        (SIGUSR1, 1, Ending(signal=SIGUSR1), False, 19),
        (SIGUSR1, 1, Ending(status=0), False, 600),
        (SIGTERM, 300, Ending(status=1), False, 600),
        (SIGTERM, -100, Ending(status=0), False, 120),
    ],
)
def test_a_signal_that_ends_the_job_shortens_the_linger(tmp_path, number, seconds_before_end, ending, scraped, stays):
    cluster = Cluster(tmp_path, linger=600.0).run(1)
    hub = cluster.hub
    hub.scrape()
    assert lifetime.exit_at(hub, ReceivedSignal(number, 100), cluster.now, by_hand=False) == math.inf
    cluster.nodes[0].end(ending, ending)
    cluster.run(2)
    if scraped:
        hub.scrape()
    now = hub.ended_at + 200
    received = ReceivedSignal(number, 200 + seconds_before_end)
    assert lifetime.exit_at(hub, received, now, by_hand=False) == hub.ended_at + stays


@pytest.mark.parametrize(("number", "status"), [(SIGTERM, 0), (SIGHUP, 0), (SIGINT, 130)])
def test_a_hub_started_by_hand_stops_cleanly(tmp_path, number, status):
    settings = {"TOKEN": "a-long-enough-token", "DIR": tmp_path / "runs", "DISCOVERY_DIR": tmp_path / "targets"}
    settings |= {name: f"127.0.0.1:{free_port()}" for name in ("LISTEN", "LISTEN_AGENTS")}
    environment = os.environ | {f"RANKWATCH_{name}": str(value) for name, value in settings.items()}
    with subprocess.Popen(
        [sys.executable, "-m", "rankwatch", "hub"],
        env=environment | {"PYTHONPATH": python_path()},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # The tests may be run in the background.
    ) as hub:
        try:
            wait_for(lambda: list(tmp_path.glob("targets/*.json")), "the discovery file")
            for sent in (SIGUSR1, SIGUSR2, number):
                hub.send_signal(sent)
            assert (hub.wait(60), len(hub.stderr.readlines())) == (status, 1)
        finally:
            hub.kill()
    assert not list(tmp_path.glob("targets/*"))
    assert run_folder.open_run(tmp_path / "runs").status.ending is None
