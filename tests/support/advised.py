"""Builds the evidence for advice from seeded steps, and works out their true time for comparison."""

import numpy as np

from rankwatch.advice.advisor import Advisor
from rankwatch.advice.evidence import Evidence
from rankwatch.base.frames import Frame
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.schema.script_facts import NodeSamples, SampledLine, ScriptFacts
from rankwatch.schema.slot import RECORD_NAMES, Column
from rankwatch.state.critical_path import CriticalPath
from rankwatch.state.window import Row, batches

PHASE_NAMES = {phase.value for phase in STEP_PHASES}
STEPS = 200


def at(line):
    return Frame("/src/train.py", line, "train")


def every(steps, seconds, ranks=4, only=slice(None)):
    """A table of step by rank, with this time in every so many steps."""
    table = np.zeros((STEPS, ranks))
    table[steps - 1 :: steps, only] = seconds
    return table


class Steps:
    """A job of 100 ms of compute a step, with 1% of noise. Each keyword is a column: a number, or step by rank."""

    def __init__(self, seed=0, ranks=4, transfer=0.001, **columns):
        noise = 1 + 0.01 * np.random.default_rng(seed).standard_normal((STEPS, ranks))
        columns = {"forward": 0.03, "backward": 0.06, "optimizer": 0.01, "other": 0.0005} | columns
        self.values = values = np.zeros((STEPS, ranks, Column.SIZE), np.float32)
        for name, value in columns.items():
            values[:, :, RECORD_NAMES.index(name.replace("_host_bound", ".host_bound"))] = value * noise
        busy = values[:, :, [RECORD_NAMES.index(name) for name in PHASE_NAMES]].sum(axis=2)
        values[:, :, Column.SECONDS] = busy.max(axis=1, keepdims=True) + transfer
        values[:, :, RECORD_NAMES.index("wait")] = values[:, :, Column.SECONDS] - busy

    @property
    def seconds(self):
        return float(self.values[1:, 0, Column.SECONDS].sum())

    def rows(self):
        return [Row(step, 1, row) for step, row in enumerate(self.values, 1)]

    def evidence(self, script=None, node=None, **fields):
        path = CriticalPath()
        for batch in batches(self.rows()):
            path.add_batch(batch)
        scripts, nodes = (script or ScriptFacts(),), (node,) if node else ()
        return Evidence(path=path, world_size=self.values.shape[1], scripts=scripts, nodes=nodes, **fields)

    def report(self, script=None, node=None, **fields):
        return Advisor().advise(self.evidence(script, node, **fields))

    def only(self, script=None, node=None, **fields):
        [advice] = self.report(script, node, **fields).advice
        return advice


def sampled(*lines, **fields):
    """A node's samples, from tuples of a line's number, its text, its activity and its share of the time."""
    return NodeSamples(
        samples=450,
        lines=tuple(SampledLine(at(number), activity, share) for number, _, activity, share in lines),
        sources=tuple((at(number), text) for number, text, _, _ in lines),
        **fields,
    )
