import os

import pytest
from support.reports import record

from rankwatch.agent.leftovers import sweep
from rankwatch.agent.ranks.ranks import Ranks
from rankwatch.agent.ranks.slot import SlotReader
from rankwatch.base.node_folder import NodeFolder, name_prefix
from rankwatch.base.process import ProcessId
from rankwatch.detectors.speed import input_bound
from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.report import Reply
from rankwatch.schema.rows import RECORDS_PER_SECOND, stride_of, window_rows
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import RING_RECORDS, Launch, SlotInfo


@pytest.fixture
def slot(tmp_path):
    writer = SlotWriter()
    writer.share(tmp_path / "1.slot")
    reader = SlotReader(tmp_path / "1.slot")

    def forwarded(steps, seconds):
        for step in steps:
            writer.write_record(record(step, forward=seconds).totals, (0.5, 0.25), closing=False)
        reader.collect()
        return [int(found.totals[0]) for found in reader.backlog]

    return forwarded, reader


def test_every_step_is_forwarded_with_its_rates(slot):
    forwarded, reader = slot
    assert forwarded(range(1, 4), 0.1) == [1, 2, 3]
    assert reader.newest() == record(3, (0.5, 0.25), forward=0.1)


def test_short_steps_are_thinned_and_the_totals_stay_exact(slot):
    forwarded, reader = slot
    assert forwarded(range(1, 51), 0.001) == [1, 32]
    assert reader.newest().totals[0] == 50


def test_delivered_steps_are_sent_again_from_where_a_restarted_hub_asks(slot):
    forwarded, reader = slot
    forwarded(range(1, 6), 0.1)
    reader.mark_delivered()
    assert forwarded([6], 0.1) == [6]
    for _ in range(2):
        reader.resend_after(3)
    assert forwarded([7], 0.1) == [4, 5, 6, 7]


def test_a_new_slot_under_an_old_pid_is_a_new_rank(tmp_path):
    folder, own = NodeFolder(tmp_path), ProcessId.of(os.getpid())
    ranks = Ranks(folder)

    def start(process):
        launch = Launch(
            settings=Settings(), process=process, launcher=None, local_rank=0, local_world_size=1, store=None, script=""
        )
        writer = SlotWriter()
        writer.write_info(SlotInfo(launch, RankInfo(rank=0, world_size=1)))
        writer.share(folder.slot(process.pid))
        ranks.poll()
        return [(report.started_ticks, report.alive) for _, report in ranks.reports()]

    assert start(ProcessId(own.pid, 1)) == [(1, False)]
    assert start(own) == [(1, False), (own.started_ticks, True)]
    ranks.delivered(Reply())
    ranks.poll()
    assert (list(ranks.views), folder.slots()) == ([own], [folder.slot(own.pid)])


def test_an_overrun_ring_gives_only_whole_records(slot):
    steps = slot[0](range(1, 3 * RING_RECORDS), 0.1)
    assert steps == list(range(steps[0], 3 * RING_RECORDS))
    assert steps[0] > 2 * RING_RECORDS


def test_only_abandoned_folders_are_swept(tmp_path):
    folders = {name: NodeFolder(tmp_path / (name_prefix() + name)) for name in ("own", "dead", "live", "young")}
    for name, folder in folders.items():
        folder.path.mkdir()
        folder.slot(os.getpid() if name == "live" else 2**22 + 1).touch()
        if name != "young":
            os.utime(folder.path, (0, 0))
    sweep(folders["own"])
    assert [name for name, folder in folders.items() if not folder.path.exists()] == ["dead"]


@pytest.mark.parametrize("world_size", [1, 8, 256, 512, 1000, 4096, 16_384, 65_536])
def test_the_window_covers_what_the_detectors_need_however_short_the_steps(world_size):
    for seconds in (0.0013 * 1.1**power for power in range(80)):
        stride = stride_of(seconds, world_size)
        assert window_rows(world_size) * stride * seconds >= input_bound.MIN_SECONDS
        assert stride == 1 or stride * seconds < 2 * max(0.32, world_size / RECORDS_PER_SECOND)


def test_withdrawn_steps_are_dropped_and_the_count_starts_again(tmp_path):
    writer = SlotWriter()
    writer.share(tmp_path / "1.slot")
    reader = SlotReader(tmp_path / "1.slot")
    places = dict.fromkeys(("launcher", "local_rank", "local_world_size", "store"))
    launch = Launch(settings=Settings(), process=ProcessId.of(os.getpid()), script="", **places)
    for withdrawn, steps, seconds in ((0, 9, 0.1), (9, 3, 0.2)):
        writer.write_info(SlotInfo(launch, RankInfo(rank=0, world_size=1, withdrawn_steps=withdrawn)))
        for step in range(1, steps + 1):
            writer.write_record(record(step, forward=seconds).totals, (0.1,), closing=False)
        reader.collect()  # The agent may look at the steps before it looks at the description.
        reader.changed_info()
        reader.collect()
    assert list(reader.backlog) == [record(step, forward=0.2) for step in (1, 2, 3)]
