"""What RANKWATCH_AUTO does to a Python process before it trains."""

import os
import subprocess
import sys

import pytest
from support.jobs import ROOT, auto_path

from rankwatch import api, run


def modules_at_start(**env):
    code = f"import site, sys; before = set(sys.modules); site.addsitedir({str(ROOT / 'src')!r}); "
    code += "print(*set(sys.modules) - before)"
    done = subprocess.run([sys.executable, "-Sc", code], env=env, capture_output=True, text=True, check=True)
    assert not done.stderr
    return {name for name in done.stdout.split() if "encodings" not in name}  # Those are for reading any .pth file.


@pytest.mark.parametrize("env", [{}, {"RANKWATCH_AUTO": ""}, {"RANKWATCH_AUTO": "0"}, {"RANKWATCH_AUTO": "False"}])
def test_off_it_imports_nothing(env):
    assert modules_at_start(**env) == set()


def test_on_it_imports_neither_rankwatch_nor_torch():
    assert modules_at_start(RANKWATCH_AUTO="1") == {"_rankwatch_auto", "__future__"}


UNTIL_A_GROUP = """
import importlib.util, sys
importlib.util.find_spec("torch")  # As libraries do, to see whether it is installed.
import torch, torch.distributed as dist
for batch in torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=1):
    torch.nn.Linear(2, 2)(batch).sum().backward()
assert "rankwatch" not in sys.modules
assert not [finder for finder in sys.meta_path if "rankwatch" in type(finder).__module__]
for _ in range(2):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
assert "rankwatch.api" in sys.modules
"""


def test_it_starts_at_the_first_group_and_a_bad_setting_is_one_line():
    env = {"PYTHONPATH": auto_path(), "RANKWATCH_AUTO": "1", "RANKWATCH_LINGER": "long", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([sys.executable, "-c", UNTIL_A_GROUP], env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stderr.splitlines() if "rankwatch" in line] == [
        "[rankwatch] RANKWATCH_LINGER must be a number of seconds, 0 or more, not 'long'. Training goes on unwatched."
    ]


@pytest.mark.parametrize(
    ("env", "keywords", "said"),
    [
        ({"RANKWATCH_AUTO": "maybe"}, None, "RANKWATCH_AUTO must be true or false, not 'maybe'"),
        ({"RANKWATCH_AUTO": "1", "RANKWATCH_DISABLE": "1"}, None, ""),
        ({"RANKWATCH_AUTO": "1"}, {"disable": True}, ""),
    ],
)
def test_what_keeps_it_off(monkeypatch, capfd, env, keywords, said):
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(api, "_probe", None)
    monkeypatch.setattr(api, "_disabled", False)
    if keywords:
        api.init(**keywords)
    api.init_automatically(may_call_init=False)
    assert api._probe is None
    assert capfd.readouterr().err == (said and f"[rankwatch] {said}. Training goes on unwatched.\n")


@pytest.mark.parametrize("target", [["flags.py"], ["-m", "flags"]])
def test_run_hands_the_launchers_local_rank_to_the_script(monkeypatch, tmp_path, capsys, target):
    (tmp_path / "flags.py").write_text("import sys; print(*sys.argv[1:])")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", {"RANKWATCH_DISABLE": "1"})
    monkeypatch.setattr(api, "_disabled", False)
    monkeypatch.setattr(sys, "argv", ["run", "--local_rank=3", *target, "--epochs", "2"])
    assert run.main() == 0
    assert capsys.readouterr().out == "--local_rank=3 --epochs 2\n"
