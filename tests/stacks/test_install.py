"""RANKWATCH_AUTO and the C extension work however the package was installed. Building it needs the package index."""

import subprocess
import sys
import sysconfig
import venv

import pytest
from support.jobs import ROOT

MAKES_AN_OPTIMIZER = (
    "import sys, torch; torch.optim.SGD([torch.ones(1)]); print(sys.modules['rankwatch'].api._probe.armed)"
)
HAS_EXTENSION = "from rankwatch.probe import native; print(native.IS_BUILT)"


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.mark.parametrize("source", ["wheel", "git", "editable", "no compiler"])
def test_auto_after_installing_from(source, tmp_path, monkeypatch):
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "with-torch.pth").write_text(sysconfig.get_path("purelib"))

    def run(code, **env):
        done = subprocess.run([python, "-X", "importtime", "-c", code], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]
        return done.stdout.strip(), {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}

    before = run("pass")
    if source == "no compiler":
        monkeypatch.setenv("CC", "no-such-compiler")
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    target = {"wheel": [*tmp_path.glob("*.whl")], "git": [f"git+{ROOT.as_uri()}"], "editable": ["--editable", ROOT]}
    pip("--python", python, "install", "--no-deps", "--no-compile", "--ignore-installed", *target.get(source, [ROOT]))
    assert run(HAS_EXTENSION)[0] == str(source != "no compiler")
    assert run("pass") == before
    assert run("pass", RANKWATCH_AUTO="1")[1] - before[1] == {"_rankwatch_auto", "__future__"}
    assert run(MAKES_AN_OPTIMIZER, RANKWATCH_AUTO="1")[0] == "True"
