"""A real Prometheus and Alertmanager on loopback, with the files in deploy/ and a faster clock."""

import json
import re
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

import yaml

from support.jobs import LOCAL, ROOT, free_port, need, wait_for
from support.receiver import receiving

DEPLOY = ROOT / "deploy"
SPEED_UP = 30  # Two minutes are four seconds. Nothing is made shorter than one.


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def hurried(name):
    def shorter(match):
        return f"{max(int(match[1]) * {'s': 1, 'm': 60}[match[2]] // SPEED_UP, 1)}s"

    return re.sub(r"(?<=[\[ ])(\d+)([sm])\b", shorter, (DEPLOY / name).read_text())


class Server:
    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"

    def ask(self, route, content=None):
        body = None if content is None else json.dumps(content).encode()
        request = urllib.request.Request(f"http://{self.address}{route}", body, {"Content-Type": "application/json"})
        with LOCAL.open(request, timeout=60) as reply:
            return reply.read().decode()

    def is_ready(self):
        try:
            return bool(self.ask("/-/ready"))
        except OSError:
            return False


class Prometheus(Server):
    def api(self, route, **parameters):
        try:
            return json.loads(self.ask(f"/api/v1/{route}?{urllib.parse.urlencode(parameters)}"))["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{error.read().decode()}\n{parameters}") from None

    def query(self, expression):
        return self.api("query", query=expression)["result"]


class Alertmanager(Server):
    def __init__(self, port):
        super().__init__(port)
        self.messages = []

    @property
    def delivered(self):
        return [message.body for message in self.messages]

    def notifications(self, run, **fields):
        return [n for n in self.delivered if n["groupLabels"].get("run") == run and fields.items() <= n.items()]


@contextmanager
def _running(server, command, log):
    with log.open("wb") as output:
        process = subprocess.Popen([*command, f"--web.listen-address={server.address}"], stdout=output, stderr=output)
    try:
        wait_for(lambda: server.is_ready() or process.poll() is not None, command[0], log.read_text)
        assert process.poll() is None, log.read_text()
        yield server
    finally:
        process.kill()
        process.wait()


def prometheus(folder, alerts=None):
    """With an Alertmanager, it scrapes the jobs listed in `folder`/targets. Without, it only reads its data."""
    config = {}
    if alerts is not None:
        config = yaml.safe_load(hurried("prometheus.yml"))
        config["alerting"]["alertmanagers"][0]["static_configs"] = [{"targets": [alerts.address]}]
        del config["scrape_configs"][0]["static_configs"]  # Those ports may be somebody's real jobs.
        (folder / "rules.yml").write_text(hurried("rules.yml"))
        (folder / "targets").mkdir()
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    server = Prometheus(free_port())
    command = [
        need("prometheus", "prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.external-url=http://{server.address}",
        f"--web.user-assets={ROOT / 'docs'}",
    ]
    return _running(server, command, folder / "prometheus.log")


@contextmanager
def alertmanager(folder):
    """Both of its receivers deliver to `delivered`."""
    server = Alertmanager(free_port())

    with receiving() as inbox:
        server.messages = inbox.messages
        config = yaml.safe_load(hurried("alertmanager.yml"))
        for receiver in config["receivers"]:
            receiver["webhook_configs"] = [{"url": inbox.url}]
        (folder / "alertmanager.yml").write_text(yaml.safe_dump(config))
        command = [
            need("prometheus-alertmanager", "prometheus-alertmanager"),
            f"--config.file={folder / 'alertmanager.yml'}",
            f"--storage.path={folder / 'alerts'}",
            "--cluster.listen-address=",
        ]
        with _running(server, command, folder / "alertmanager.log"):
            yield server
