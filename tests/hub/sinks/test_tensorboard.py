import sys

import pytest
from support.fleet import Fleet
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_figures_and_findings_are_written_by_the_time_of_the_summary(tmp_path):
    fleet = Fleet(4, tensorboard=str(tmp_path)).train(15).train(30, who=[2], data=0.4)
    fleet.hub.sinks.flush(60)  # The library's import may outlast the summary's wait.
    fleet.finish().hub.sinks.flush(60)
    board = EventAccumulator(str(tmp_path)).Reload()
    assert board.Scalars("throughput/samples_per_second")[-1].step == 45
    assert board.Scalars("memory/trainer_bytes")[-1].value == 6 * 2**30
    assert b"STRAGGLER: rank 2" in board.Tensors("findings/straggler-1")[0].tensor_proto.string_val[0]


@pytest.mark.parametrize("missing", [True, False], ids=["no library", "no folder"])
def test_it_says_once_why_it_cannot_write(tmp_path, monkeypatch, missing):
    if missing:
        monkeypatch.setitem(sys.modules, "tensorboard.summary.writer.event_file_writer", None)
    (tmp_path / "file").touch()
    fleet = Fleet(2, tensorboard=str(tmp_path / "file" / "events"))
    for _ in range(2):
        fleet.train(3).hub.sinks.flush(60)
    (said,) = (line for line in fleet.hub.lines.waiting().values() if "Training goes on" in line)
    assert ("rankwatch[tensorboard]" if missing else "file/events") in said
