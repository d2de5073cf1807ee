"""How the agent describes the end of a rank that its framework ends by killing it."""

import signal
import subprocess
from dataclasses import replace

import pytest
from support.jobs import wait_for

from rankwatch.agent.ranks.ranks import Ranks
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.phases import PHASES, Phase
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Launch, Live, SlotInfo


@pytest.mark.parametrize(
    ("ends_by_kill", "phase", "how", "was_stopped"),
    [
        (True, Phase.OTHER, signal.SIGKILL, True),
        (True, Phase.BACKWARD, signal.SIGKILL, False),
        (True, Phase.OTHER, signal.SIGUSR1, False),
        (False, Phase.OTHER, signal.SIGKILL, False),
    ],
)
def test_only_a_kill_between_steps_is_a_stop(tmp_path, ends_by_kill, phase, how, was_stopped):
    folder, slot = NodeFolder(tmp_path), SlotWriter()
    with subprocess.Popen(["sleep", "60"]) as child:
        process = ProcessId.of(child.pid)
        unknown = dict.fromkeys(("launcher", "local_rank", "local_world_size", "store"))
        launch = Launch(settings=Settings(), process=process, script="", **unknown)
        slot.write_info(SlotInfo(replace(launch, ends_by_kill=ends_by_kill), RankInfo(rank=0, world_size=1)))
        slot.live[Live.PHASE], slot.live[Live.STEPS], slot.live[Live.MARK_AT] = PHASES.index(phase), 5, 1
        slot.share(folder.slot(child.pid))
        ranks = Ranks(folder)
        ranks.poll()
        child.send_signal(how)
        wait_for(lambda: (ranks.poll(), ranks.job_ended())[1], "the end")
        [(_, report)] = ranks.reports()
    assert report.ending.asked_to_stop is was_stopped
