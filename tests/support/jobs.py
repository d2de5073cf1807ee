"""Runs real jobs, one test at a time, and ends only what it started."""

import fcntl
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from support.metrics import Metrics

TESTS = Path(__file__).resolve().parents[1]
ROOT = TESTS.parent
DEADLINE_SECONDS = 90
PORTS, PORTS_PER_PROCESS = 20_000, 397
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def need(program, package):
    return shutil.which(program) or pytest.skip(f"needs {program}: install {package}")


def _own_ports():
    """Below those that the kernel hands out, any of which a job's sockets may take before its server has started."""
    first_ephemeral = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    ports = range(1024, first_ephemeral)[-PORTS:]
    start = os.getpid() * PORTS_PER_PROCESS  # So that two test runs keep apart.
    return (ports[number % len(ports)] for number in itertools.count(start))


_ports = _own_ports()


def free_port():
    for port in itertools.islice(_ports, PORTS):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("there is no free port")


def wait_for(condition, what, explain=str):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}\n{explain()}"
        time.sleep(0.1)
    return result


def rankwatch(*arguments, **options):
    environment = os.environ | {"PYTHONPATH": python_path()} | options.pop("env", {})
    command = [sys.executable, "-m", "rankwatch", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, **options)


def python_path():
    return os.pathsep.join(filter(None, [str(ROOT / "src"), str(TESTS), os.environ.get("PYTHONPATH")]))


def auto_path():
    """A PYTHONPATH on which RANKWATCH_AUTO works, whether or not this checkout is installed."""
    return os.pathsep.join([str(TESTS / "support" / "auto_site"), python_path()])


class Job:
    def __init__(self, command, folder, env):
        self.folder = folder
        self.port = free_port()
        self.runs = folder / "runs"
        self._mark = f"TEST_JOB={folder}".encode()
        folder.mkdir()
        environment = os.environ | {
            "TEST_JOB": str(folder),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": python_path(),
            "RANKWATCH_DIR": str(self.runs),
            "RANKWATCH_LINGER": "0",
            "RANKWATCH_LISTEN": f"127.0.0.1:{self.port}",
        }
        environment |= {name: str(value) for name, value in env.items()}
        with (folder / "console.txt").open("wb") as console:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=folder, env=environment, stdout=console, stderr=console
            )

    @property
    def console(self):
        return (self.folder / "console.txt").read_text(errors="replace")

    def said(self, text):
        return [line for line in self.console.splitlines() if line.startswith("[rankwatch]") and text in line]

    def tell(self, name):
        """Scripts watch for files of these names."""
        (self.folder / name).touch()

    def get(self, route):
        try:
            with LOCAL.open(f"http://127.0.0.1:{self.port}{route}", timeout=5) as reply:
                return reply.read().decode()
        except OSError:
            return ""

    def metrics(self):
        return Metrics(self.get("/metrics"))

    def status(self):
        return json.loads(self.get("/api/v1/status") or '{"ranks": [], "steps": 0}')

    def findings(self, **fields):
        findings = json.loads(self.get("/api/v1/findings") or '{"findings": []}')["findings"]
        return [finding for finding in findings if fields.items() <= finding.items()]

    def until(self, condition, what):
        return wait_for(condition, what, lambda: self.console)

    def until_finding(self, **fields):
        return self.until(lambda: self.findings(**fields), f"a finding with {fields}")[0]

    def until_steps(self, steps):
        def reached():
            status = self.status()
            return sum(rank["steps"] >= steps for rank in status["ranks"]) == status.get("world_size") != 0

        self.until(reached, f"step {steps}")

    def finish(self, status=0):
        """Wait until the job and its monitor are gone."""
        self.until(lambda: self.process.poll() is not None, "the job to end")
        self.until(lambda: not self.pids(), "the monitor to end")
        assert status is None or self.process.returncode == status, self.console
        return self

    def report(self):
        done = rankwatch("report", self.runs, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def saved(self, name):
        """What a script wrote with `save`."""
        return json.loads((self.folder / f"{name}.json").read_text())

    def pids(self, module=None):
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                ours = self._mark in (process / "environ").read_bytes().split(b"\0")
                if ours and (module is None or module.encode() in (process / "cmdline").read_bytes().split(b"\0")):
                    found.append(int(process.name))
        return found

    def node_folder(self):
        pid = self.until(lambda: self.pids("rankwatch.agent"), "the agent")[0]
        return _folder_of(pid)

    def kill(self, module=None, how=signal.SIGKILL):
        pids = self.pids(module)
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, how)
        return pids

    def stop(self):
        folders = []
        for pid in self.pids("rankwatch.agent"):
            with suppress(OSError, IndexError):
                folders.append(_folder_of(pid))
        wait_for(lambda: not self.kill(), "the job to die")
        self.process.wait()
        for folder in folders:
            if folder.name.startswith("rankwatch-"):
                shutil.rmtree(folder, ignore_errors=True)


def _folder_of(agent_pid):
    return Path(Path(f"/proc/{agent_pid}/cmdline").read_text().split("\0")[-2])


class Jobs:
    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def __enter__(self):
        self._lock = (Path(tempfile.gettempdir()) / f"rankwatch-tests-{os.getuid()}.lock").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        return self

    def __exit__(self, *exception):
        for job in self._started:
            job.stop()
        self._lock.close()

    def start(self, command, **env):
        self._started.append(Job(command, self._folder / f"job-{len(self._started)}", env))
        return self._started[-1]

    def python(self, script, *arguments, **env):
        return self.start([sys.executable, script_path(script), *arguments], **env)

    def torchrun(self, script, *arguments, ranks=2, options=(), **env):
        return self.start([*torchrun(ranks), *options, script_path(script), *arguments], **env)


def torchrun(ranks):
    standalone = ["--standalone", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", *standalone, f"--nproc-per-node={ranks}"]


def script_path(script):
    return script if isinstance(script, Path) else TESTS / "scripts" / f"{script}.py"


def line_of(script, marker):
    lines = script_path(script).read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if text.endswith(marker))
