"""Builds reports as agents send them."""

from dataclasses import replace

from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import Group, RankInfo
from rankwatch.schema.report import NodeReport, RankReport, StepRecord
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.window import column


def record(step, rates=(0.1,), samples=8, **seconds):
    """The totals after so many equal steps."""
    seconds = seconds or {"forward": 0.1}
    totals = [0.0] * Column.SIZE
    totals[Column.STEP] = totals[Column.TIMED_STEPS] = float(step)
    totals[Column.SAMPLES], totals[Column.SECONDS] = float(step * samples), step * sum(seconds.values())
    for phase, value in seconds.items():
        totals[column(Phase(phase))] = step * value
    return StepRecord(tuple(totals), rates)


def rank(number, world_size, records=(), groups=("all",), info=None, **fields):
    described = RankInfo(
        rank=number,
        world_size=world_size,
        device="cpu",
        rate_labels=(("SGD", 0),),
        groups=tuple(Group(key, world_size, 600.0) for key in groups),
    )
    records = tuple(records)
    newest = records[-1] if records else None
    defaults = {"pid": 100 + number, "steps": int(newest.totals[0]) if newest else 0, "newest": newest}
    return RankReport(rank=number, info=replace(described, **info or {}), records=records, **defaults | fields)


def node(*ranks, name="node-0", **fields):
    return NodeReport(node=name, agent=name, ranks=ranks, **fields)


def job_of(*ranks, now=1000.0, **settings):
    job = Job(Settings(**settings))
    job.apply(node(*ranks), now)
    job.advance(now)
    return job
