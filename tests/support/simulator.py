"""A seeded job that exists only as numbers, and a judge that feeds it to the real detectors.

Its noise follows traces of production jobs: a rank's own work varies by 0.3 to 1% from step to step, all ranks
share a wobble of 1 to 2% and a slow drift of up to 15%, cards differ by up to 3%, and one step in a hundred or
so is a lone spike of up to twice the time.
"""

import numpy as np

from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.finding import Severity
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.window import Row, column

SHARES = dict(zip(OWN_PHASES, (0.03, 0.30, 0.58, 0.07, 0.02, 0.0), strict=True))
TICK_SECONDS = 0.5
# The ways in which `change_on_purpose` can change a job, each with the cause that its `work_changed` should have.
PURPOSES = {
    "unfreezing": "parameters",
    "gradual unfreezing": "parameters",
    "freezing": "parameters",
    "discriminator": "optimizers",
    "accumulation": "micro_batches",
    "longer sequences": "batch_size",
    "batch ramp": "batch_size",
    "cropping": "input_size",
    "extra loss": "operations",
}


class Simulation:
    def __init__(self, seed, ranks, steps, seconds=None, stages=1):
        self.random = random = np.random.default_rng(seed)
        self.ranks, self.steps = ranks, steps
        self.seconds = seconds or float(np.exp(random.uniform(np.log(0.05), np.log(10))))
        self.stage = np.arange(ranks) * stages // ranks
        shared = 1 + random.uniform(0.01, 0.02) * random.standard_normal(steps)
        shared *= 1 + random.uniform(-0.05, 0.15) * np.arange(steps) / max(steps, 1000)
        cards = 1 + random.uniform(-0.015, 0.015, (ranks, 1))
        own = self.seconds * shared * cards * (1 + random.uniform(0.003, 0.01) * random.standard_normal((ranks, steps)))
        self.phases = {phase: own * share for phase, share in SHARES.items()}
        self.phases |= {phase: np.zeros_like(own) for phase in (Phase.EVAL, Phase.CHECKPOINT)}
        self.network = self.seconds * random.uniform(0.02, 0.15) * (1 + 0.05 * random.standard_normal(steps))
        self.tokens = np.full((ranks, steps), 4096.0)
        self.gc = np.zeros((ranks, steps))
        self.optimizers = np.ones(steps, int)
        levels = {Column.TRAINABLE_PARAMETERS: 1e8, Column.BACKWARD_PASSES: 1.0, Column.GRAPH_OPERATIONS: 2000.0}
        self.levels = {
            index: np.full(steps, level) for index, level in (levels | {Column.INPUT_ELEMENTS: 4096.0}).items()
        }
        self.phases[Phase.FORWARD][:, 0] += self.seconds * random.uniform(2, 50, ranks)  # Warm-up.
        for step in np.flatnonzero(random.random(steps) < 0.01):
            who = slice(None) if random.random() < 0.5 else random.integers(ranks)
            self.phases[OWN_PHASES[random.integers(5)]][who, step] += self.seconds * random.uniform(0.2, 1.2)
        if random.random() < 0.5:  # Rank 0 evaluates and saves now and then.
            every = slice(100, None, random.integers(50, 400))
            self.phases[Phase.EVAL][0, every] = 20 * self.seconds
            self.phases[Phase.CHECKPOINT][0, every] = 3 * self.seconds

    def slow(self, ranks, share, phase=Phase.FORWARD, start=0, stop=None, every=1):
        """Add a share of a step's own work, on average."""
        self.phases[phase][ranks, start:stop:every] += share * every * self.seconds
        return self

    def scale_work(self, factor, tokens=True):
        """Multiply the passes' time, by rank and step, and the batches' size with it."""
        for phase in (Phase.FORWARD, Phase.BACKWARD):
            self.phases[phase] *= factor
        self.tokens *= factor if tokens else 1
        return self

    def creep(self, ranks, share, phase=Phase.OTHER, start=0, power=1):
        """Add time that grows from nothing at `start` to this share of a step's own work at the end."""
        self.phases[phase][ranks, start:] += share * self.seconds * np.linspace(0, 1, self.steps - start) ** power
        return self

    def change_on_purpose(self, purpose, start, stop=None):
        """Change the work at `start`. What changes gradually does so until `stop`."""
        levels, growth = self.levels, self.random.uniform(1.5, 3)
        ramp = np.clip((np.arange(self.steps) - start + 1) / ((stop or self.steps) - start), 0, 1)
        done = {"batch ramp": ramp, "gradual unfreezing": np.ceil(4 * ramp) / 4}.get(purpose, np.ceil(ramp))
        factor = (1 + (growth - 1) * done) ** (-1 if purpose == "freezing" else 1)
        if "freezing" in purpose:
            self.phases[Phase.BACKWARD] *= factor
            self.phases[Phase.OPTIMIZER] *= factor
            self.network *= factor
            levels[Column.TRAINABLE_PARAMETERS] *= factor**3
        elif purpose in ("longer sequences", "batch ramp", "cropping"):
            self.scale_work(factor ** (1.5 if purpose == "longer sequences" else 1), tokens=False)
            self.tokens *= 1 if purpose == "cropping" else factor
            levels[Column.INPUT_ELEMENTS] *= factor
        else:
            self.scale_work(factor, tokens=purpose == "accumulation")
            levels[Column.GRAPH_OPERATIONS] *= factor
            levels[Column.BACKWARD_PASSES] *= 1 if purpose == "extra loss" else np.ceil(factor)
            self.optimizers += done.astype(int) * (purpose == "discriminator")
        return self

    def step_seconds(self):
        return sum(self.phases.values()).max(axis=0) + self.network

    def rows(self):
        busy, seconds = sum(self.phases.values()), self.step_seconds()
        values = np.zeros((self.steps, self.ranks, Column.SIZE), np.float32)
        for phase, spent in (self.phases | {Phase.WAIT: seconds - busy}).items():
            values[:, :, column(phase)] = spent.T
        values[:, :, Column.SECONDS] = seconds[:, None]
        values[:, :, Column.TOKENS], values[:, :, Column.GC_SECONDS] = self.tokens.T, self.gc.T
        values[:, :, Column.SAMPLES] = 8
        for index, level in self.levels.items():
            values[:, :, index] = level[:, None]
        rates = {count: ((1e-3,) * count,) * self.ranks for count in set(self.optimizers.tolist())}
        return [Row(step, 1, row, rates[self.optimizers[step - 1]]) for step, row in enumerate(values, 1)]

    def judge(self, nodes=()):
        """Every change to a finding, with its step, as the hub would make them."""
        job = Job.of_recording({rank: f"stage {stage}" for rank, stage in enumerate(self.stage)})
        for report in nodes:
            job.apply(report, 0.0)
        detectors, changes, unjudged = DetectorRunner(), [], 0.0
        for row in self.rows():
            job.take(row)
            unjudged += row.values[0, Column.SECONDS]
            if unjudged >= TICK_SECONDS or row.step == self.steps:
                unjudged = 0.0
                changes += [(row.step, change.after) for change in detectors.judge(job, row.step)]
        return Verdicts(detectors.findings.all, changes)


class Verdicts:
    """A finding's `opened_at` and `resolved_at` are steps here."""

    def __init__(self, findings, changes):
        self.findings = findings
        warned = {finding.id for _, finding in changes if finding.severity is not Severity.INFO}
        self.warnings = [finding for finding in findings if finding.id in warned]
        self.ever_named = {rank for _, finding in changes for rank in finding.ranks}

    def only(self):
        assert len(self.warnings) == 1, self.warnings
        return self.warnings[0]
