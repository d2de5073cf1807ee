"""Each framework's own launcher starts ranks that are all watched, as one run."""

import pytest
from support.jobs import auto_path, script_path
from support.stacks import alarms, only_report, script, start

UPLOADER = """import time, lightning
class Upload(lightning.Callback):
    def on_before_backward(self, trainer, *_):
        time.sleep(0.04 * trainer.global_rank)
"""


@pytest.mark.parametrize(
    ("command", "auto"),
    [
        ("deepspeed --num_gpus=2", 1),
        ("deepspeed --num_gpus=2 --module rankwatch.run", 0),
        ("accelerate launch --multi_gpu --num_processes=2", 1),
    ],
)
def test_a_script_with_no_edit(jobs, command, auto):
    report = only_report(start(jobs, *command.split(), script_path("unedited"), RANKWATCH_AUTO=auto, LOCAL_SIZE=2))
    assert (report["state"], [rank["steps"] for rank in report["ranks"]], alarms(report)) == ("finished", [30, 30], [])
    assert report["run"].startswith("unedited-")


def test_run_under_lightnings_launcher_finds_a_line_in_an_installed_package(jobs, tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "uploader.py").write_text(UPLOADER)
    command = "python", "-m", "rankwatch.run", script("lightning_job")
    report = only_report(start(jobs, *command, RANKWATCH_AUTO="", PYTHONPATH=f"{auto_path()}:{installed}"))
    assert ([rank["steps"] for rank in report["ranks"]], alarms(report)) == ([200, 200], [("straggler", [1])])
    [where] = [finding["where"] for finding in report["findings"] if finding["kind"] == "straggler"]
    assert (where["file"], where["line"]) == (str(installed / "uploader.py"), 4)
