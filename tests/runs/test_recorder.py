from unittest import mock

import pytest

from rankwatch.runs.recorder import Recorder
from rankwatch.runs.step_log import StepLog


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), ValueError("a bug")])
def test_an_error_costs_only_its_own_write_and_is_said_once(tmp_path, error):
    said = []
    recorder = Recorder(tmp_path, said.append)
    with mock.patch.object(StepLog, "append", side_effect=error):
        for content in (b"first", b"second"):
            recorder.extend([mock.Mock(values=b"")])
            recorder.save("status.json", content)
            recorder.flush(10)
            assert (tmp_path / "status.json").read_bytes() == content
    assert len(said) == 1 and error.args[-1] in said[0]
