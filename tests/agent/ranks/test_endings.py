import os
import signal
import subprocess

import pytest
from support.jobs import wait_for

from rankwatch.agent.collectors.oom import OomWatch
from rankwatch.agent.ranks.exit_watch import ExitWatch
from rankwatch.base.process import ProcessId


def test_the_signal_is_read_from_a_zombie():
    with subprocess.Popen(["sleep", "60"]) as child:
        process = ProcessId.of(child.pid)
        watch = ExitWatch(process, lambda: None)
        assert process.wait_status() is None
        child.send_signal(signal.SIGUSR1)
        wait_for(lambda: process.state() is None, "the end")
        watch.settle()
        assert os.WTERMSIG(process.wait_status()) == os.WTERMSIG(watch.wait_status) == signal.SIGUSR1


@pytest.mark.parametrize(
    ("cgroup", "counter"),
    [
        ("0::/job", "sys/fs/cgroup/job/memory.events"),
        ("0::/outside/the/container", "sys/fs/cgroup/memory.events"),
        ("4:memory:/job", "sys/fs/cgroup/memory/job/memory.oom_control"),
        ("", "proc/vmstat"),
    ],
)
def test_only_a_new_out_of_memory_kill_counts(tmp_path, cgroup, counter):
    for name, text in (("proc/self/cgroup", cgroup), (counter, "oom_kill_disable 0\noom_kill 3\n")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    watch = OomWatch(tmp_path)
    assert not watch.has_just_killed()
    (tmp_path / counter).write_text("oom_kill_disable 0\noom_kill 4\n")
    assert watch.has_just_killed() and watch.has_just_killed()
