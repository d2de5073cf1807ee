import subprocess
import sys

import pytest

from rankwatch.agent.collectors import pages

COPIES = """\
import mmap, os, sys
inherited = bytearray(b"x") * 100_000_000
if os.fork():
    os.wait()
else:
    print(os.getpid(), flush=True)
    input()
    for at in range(0, 60_000_000, mmap.PAGESIZE):
        inherited[at] = 1
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("runs", [pages.MAX_RUNS, 64], ids=["whole", "sampled"])
def test_pages_that_are_copied_on_write_count(monkeypatch, runs):
    monkeypatch.setattr(pages, "MAX_RUNS", runs)
    with subprocess.Popen(
        [sys.executable, "-c", COPIES], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as parent:
        pid = int(parent.stdout.readline())
        before = pages.own_anonymous_bytes(pid)
        parent.stdin.write(b"\n")
        parent.stdout.readline()
        after = pages.own_anonymous_bytes(pid)
    assert before < 10e6
    assert after - before == pytest.approx(60e6, rel=0.1)
