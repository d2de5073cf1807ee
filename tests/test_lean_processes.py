"""The agent, the hub and `init()` load no large library that they don't need."""

import gc
import json
import os
import ssl
import subprocess
import sys
from contextlib import contextmanager

import msgspec
import pytest
from support.jobs import LOCAL, need, python_path, wait_for
from support.receiver import receiving

import rankwatch
from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.hub_files import HUB_ADDRESSES, HUB_PLAN, HubAddresses, HubPlan
from rankwatch.schema.settings import Address, Settings

UNNEEDED = {"_ssl", "_bz2", "_lzma", "difflib", "numpy.ma", "prometheus_client", "rich", "torch", "rankwatch.probe"}
MAX_FROZEN_DATACLASSES = 20  # Those that are made often, or need more than `Record` offers, and room for a few more.
# Runs a module as `-m` does. Meanwhile a thread evaluates each line of the input, and prints its value.
QUESTIONED = """
import sys
at_start = set(sys.modules)  # A .pth file of another package may have imported anything.
import json, runpy, threading

def answer():
    for line in sys.stdin:
        print(json.dumps(eval(line), default=repr), flush=True)

threading.Thread(target=answer, daemon=True).start()
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
LOADED = "list(sys.modules.keys() - at_start)"


@contextmanager
def running(module, folder, ready_file):
    """Gives a function that evaluates an expression in the process, once that has written `ready_file`."""
    command = [sys.executable, "-c", QUESTIONED, module, folder.path]
    env = os.environ | {"PYTHONPATH": python_path(), "no_proxy": "127.0.0.1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        try:
            wait_for(lambda: folder.read(ready_file) or process.poll() is not None, f"{module} to start")
            yield ask
        finally:
            process.kill()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "node").mkdir()
    return NodeFolder(tmp_path / "node")


def hub(folder, **settings):
    settings = Settings(dir=str(folder.path.parent / "runs"), listen=Address("127.0.0.1", 0), **settings)
    folder.write(HUB_PLAN, msgspec.json.encode(HubPlan(settings=settings, run="lean", token="t", many_nodes=False)))
    return running("rankwatch.hub", folder, HUB_ADDRESSES)


def test_the_agent_loads_none_of_them(folder):
    with running("rankwatch.agent", folder, "agent-pid") as ask:
        modules = set(ask(LOADED))
    assert "rankwatch.agent.requests.dump_stacks" in modules
    assert not modules & {*UNNEEDED, "aiohttp", "asyncio", "numpy"}


def test_the_hub_loads_none_of_them_until_it_is_scraped(folder):
    with hub(folder) as ask:
        address = msgspec.json.decode(folder.read(HUB_ADDRESSES), type=HubAddresses).http
        for route in ("/", "/api/v1/status"):
            LOCAL.open(f"http://{address}{route}").close()
        modules = set(ask(LOADED))
        assert {"rankwatch.hub.sinks.webhook", "rankwatch.detectors.speed.straggler"} <= modules
        assert not modules & {*UNNEEDED, "rankwatch.detectors.postmortem.console"}
        with LOCAL.open(f"http://{address}/metrics") as reply:
            assert b"# TYPE rankwatch_" in reply.read()


def test_judging_a_healthy_job_does_not_load_masked_arrays():
    code = """
import sys
from support.scenarios import ScriptedJob
ScriptedJob().run(90)
assert "numpy.ma" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": python_path()}, check=True)


def test_a_hub_posts_over_https_and_checks_the_certificate(folder, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=receiver -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([need("openssl", "openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with receiving(tls=tls) as inbox, hub(folder, webhook=inbox.url) as ask:
        post = f"sys.modules['rankwatch.hub.sinks.webhook']._post({inbox.url!r}, b'[1]')"
        assert "SSLCertVerificationError" in ask(post)
        ask(f"sys.modules['os'].environ.update(SSL_CERT_FILE={str(certificate)!r})")
        assert ask(post) is None
    assert [message.body for message in inbox.messages] == [[1]]


def test_a_hub_that_writes_to_tensorboard_keeps_tls_for_buckets(folder, tmp_path):
    with hub(folder, tensorboard=str(tmp_path / "board")) as ask:
        for module in ("asyncio.sslproto", "aiohttp.connector"):
            assert ask(f"sys.modules[{module!r}].ssl is not None")


@pytest.mark.parametrize(("missing", "uses_openssl"), [("", False), ("_md5", True)])
def test_hashes_come_from_openssl_only_if_python_lacks_its_own(missing, uses_openssl):
    code = f"""
import sys
sys.modules[{missing!r}] = None
from rankwatch.base.lean_imports import lean_imports
with lean_imports():
    import hashlib
print(hashlib.md5(b"").hexdigest()[:8], "_hashlib" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": python_path()})
    assert output.decode().split() == ["d41d8cd9", str(uses_openssl)]


@pytest.fixture(scope="module")
def after_init():
    """The modules that `init()` adds to torch's, and the frozen dataclasses that rankwatch's define."""
    code = """
import json, sys, torch
before = set(sys.modules)
import rankwatch
rankwatch.init()
added = set(sys.modules) - before
members = [member for name in added for member in vars(sys.modules[name]).values()]
classes = {member for member in members if isinstance(member, type) and member.__module__.startswith("rankwatch.")}
frozen = [kind.__name__ for kind in classes if getattr(vars(kind).get("__dataclass_params__"), "frozen", False)]
print(json.dumps([list(added), frozen]))
"""
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": python_path()})
    modules, frozen = json.loads(output)
    return set(modules), frozen


def test_init_imports_only_what_a_rank_needs(after_init):
    """Each import delays the first step. The compiler's would take seconds."""
    modules, _ = after_init
    assert "rankwatch.probe.hooks.command" in modules
    packages = {name.partition(".")[0] for name in modules if not name.startswith("_sysconfigdata")}
    assert packages - sys.stdlib_module_names == {"rankwatch"}
    parts = {tuple(name.split(".")[1:3]) for name in modules if name.startswith("rankwatch.")}
    assert {part[0] for part in parts} == {"api", "base", "planning", "probe", "profiling", "schema"}
    assert {part[-1] for part in parts if part[0] == "planning"} == {"planning", "api", "errors"}
    assert {part[-1] for part in parts if part[0] == "profiling"} == {"profiling", "capture_files"}
    assert not parts & {("schema", name) for name in ("history", "logs", "overview", "report", "requests", "status")}


def test_init_defines_few_frozen_dataclasses(after_init):
    """Each takes half a millisecond to define. A subclass of `Record` takes a fraction of that."""
    _, frozen = after_init
    assert len(frozen) <= MAX_FROZEN_DATACLASSES, frozen


def test_the_profilers_code_is_hidden_from_dynamo_once_it_is_imported():
    code = """
import rankwatch
from rankwatch.probe import dynamo
rankwatch.init()
hidden = set()
dynamo.run_uncompiled = lambda code, **_: hidden.add(code)
from rankwatch.profiling.window import Ranges, Window
assert {Ranges.enter.__code__, Window.end_step.__code__} <= hidden
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": python_path()}, check=True)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_starting_the_probe_pauses_the_garbage_collector_and_restores_it(is_enabled, monkeypatch, capfd):
    def failing_probe():
        raise RuntimeError(f"enabled: {gc.isenabled()}")

    monkeypatch.setattr("rankwatch.probe.probe.Probe", failing_probe)
    monkeypatch.setattr("rankwatch.api._probe", None)
    try:
        (gc.enable if is_enabled else gc.disable)()
        rankwatch.init()
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
    assert "enabled: False" in capfd.readouterr().err
