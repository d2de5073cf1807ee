import shutil
import subprocess
import sys

import pytest
from support.jobs import ROOT


@pytest.mark.parametrize(
    ("module", "outputs"),
    [
        ("grafana.generator", ["grafana/dashboards/*.json"]),
        ("deploy.kubernetes.generate", ["deploy/*/prometheusrule.yaml", "deploy/*/alertmanagerconfig.yaml"]),
    ],
)
def test_files_are_current(tmp_path, module, outputs):
    def read(root):
        return {path.name: path.read_text() for pattern in outputs for path in root.glob(pattern)}

    top = module.partition(".")[0]
    shutil.copytree(ROOT / top, tmp_path / top)
    for path in [path for pattern in outputs for path in tmp_path.glob(pattern)]:
        path.unlink()
    subprocess.run([sys.executable, "-m", module], cwd=tmp_path, check=True)
    assert read(tmp_path) == read(ROOT) != {}, "run `make generated`"
