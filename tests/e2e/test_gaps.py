"""Faults that begin while the agent of a steady job sends no reports. A request would wake it, so few are made."""

import re

import pytest

LONG_SECONDS = 12  # A gap that a fault must cut short.


def gaps(job):
    """Each gap's allowed length, and how long it lasted, which is None for the present one."""
    text = "".join(path.read_text() for path in job.runs.glob("*/hub.log"))
    found = re.findall(r"a gap of ([\d.]+) s(?:(?s:.*?)the gap ended after ([\d.]+) s)?", text)
    return [(float(allowed), float(lasted) if lasted else None) for allowed, lasted in found]


def in_a_gap(jobs):
    """A job, and the index of the long gap that it is in."""
    job = jobs.torchrun("steady", RANKWATCH_LOG_LEVEL="debug", RANKWATCH_HANG_AFTER=5)

    def present():
        found = gaps(job)
        return found and found[-1][0] >= LONG_SECONDS and found[-1][1] is None and len(found)

    return job, job.until(present, "a long gap") - 1


def was_cut_short(job, index):
    allowed, lasted = gaps(job)[index]
    return lasted < allowed - 1


@pytest.mark.parametrize(
    ("fault", "line"),
    [
        ("slow", "STRAGGLER: rank 1"),
        ("hang", "HANG: "),
        ("stop", "HANG: "),
        ("crash", "RANK_LOST: rank 1"),
        ("drift", "LR_MISMATCH: rank 1"),
        ("nan", "NONFINITE: the loss turned NaN or infinite on rank 1"),
        ("leak", "MEMORY_LEAK: the memory of rank 1"),
    ],
)
def test_a_fault_ends_the_gap_and_is_named(jobs, fault, line):
    job, index = in_a_gap(jobs)
    job.tell(fault)
    job.until(lambda: line in job.console, line)
    assert was_cut_short(job, index)


def test_a_reader_and_the_death_of_the_hub_each_end_a_gap(jobs):
    job, index = in_a_gap(jobs)
    steps = job.status()["steps"]
    job.until(lambda: job.status()["steps"] > steps, "newer figures")
    job.until(lambda: gaps(job)[-1][1] is None, "another gap")
    assert was_cut_short(job, index)
    job.kill("rankwatch.hub")
    job.until(lambda: job.said("the hub had died, and was restarted"), "a new hub")
    job.until(lambda: job.status()["steps"] > steps, "the new hub's figures")
    assert job.findings() == []
