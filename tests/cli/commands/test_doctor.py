import math
import re
import socket
import subprocess
import sys

import pytest
from support import nvml
from support.jobs import python_path, rankwatch

from rankwatch.agent.collectors import stacks
from rankwatch.cli import checkup
from rankwatch.cli.checkup import Grade
from rankwatch.cli.trial import judge_hooks, judge_phases


def test_the_whole_checkup_with_its_trial(jobs, nvml_library, tmp_path):
    cards = nvml.play(nvml_library, tmp_path / "cards", [nvml.h100(0)])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = {"RANKWATCH_LISTEN": str(taken.getsockname()[1]), "RANKWATCH_DISABLE": "1", "COLUMNS": "200"}
        done = rankwatch("doctor", cwd=tmp_path, env=cards | listen | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stdout + done.stderr
    for row in ("note port .* is taken", "ok +NVML +1 GPU: NVIDIA H100", "ok +py-spy", "ok +hooks .*collectives"):
        assert re.search(f"^{row}", done.stdout, re.M), done.stdout
    data, forward = re.search(r"^ok +rank 1 +data ([\d.]+)/\S+ forward ([\d.]+)/", done.stdout, re.M).groups()
    assert float(data) >= 35 and float(forward) >= 20
    assert [path.name for path in tmp_path.iterdir()] == ["cards"]


def test_a_broken_torch_fails_with_its_mend(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: no such file')")
    environment = {"PYTHONPATH": f"{tmp_path}:{python_path()}", "RANKWATCH_LINGER": "soon"}
    done = subprocess.run(
        [sys.executable, "-m", "rankwatch", "doctor"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(r"FAIL torch +OSError: libcudnn.*\n +pip install torch", done.stdout)
    assert "FAIL settings  RANKWATCH_LINGER must be" in done.stdout


@pytest.mark.parametrize(("program", "words"), [(None, "pip install"), ("false", "SYS_PTRACE")])
def test_py_spy_missing_or_denied(monkeypatch, program, words):
    monkeypatch.setattr(stacks, "py_spy", lambda: program)
    result = checkup.check_py_spy()
    assert result.grade is Grade.FAIL and words in result.advice


def test_no_shared_memory(tmp_path):
    assert "--shm-size" in checkup.check_shared_memory(tmp_path / "missing").advice


@pytest.mark.parametrize(("forward", "grade"), [(0.021, Grade.OK), (0.001, Grade.FAIL), (math.nan, Grade.FAIL)])
def test_a_phase_that_is_wrong_or_unknown_fails(forward, grade):
    assert judge_phases(0, {"forward": forward}, {"forward": 0.02}).grade is grade


def test_a_hook_that_broke_on_any_rank_fails():
    said = ["[rankwatch] turned off the loader hook on rank 1 (AttributeError: x). Training goes on."]
    working, broken = judge_hooks([{"loader": True, "backward": True}, {"loader": False, "backward": True}], said)
    assert (working.found, broken.grade) == ("backward", Grade.FAIL) and "AttributeError" in broken.found


@pytest.mark.parametrize(("is_built", "grade"), [(True, checkup.Grade.OK), (False, checkup.Grade.NOTE)])
def test_a_missing_extension_is_a_note(monkeypatch, is_built, grade):
    monkeypatch.setattr(checkup.native, "IS_BUILT", is_built)
    assert checkup.check_extension().grade is grade
