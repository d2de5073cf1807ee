"""A job in virtual time whose memory and GPUs are scripted, put through the agent's watches and the hub's detectors."""

from types import SimpleNamespace

from msgspec.structs import replace

from rankwatch.agent.collectors.gpus import CardHistory
from rankwatch.agent.collectors.processes import Held
from rankwatch.agent.collectors.rank_memory import MemoryWatch
from rankwatch.base.plugins import modules_with
from rankwatch.detectors.consistency import setup_mismatch
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.finding import Severity
from rankwatch.schema.report import GpuReading, NodeMemory, Usage
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Live
from rankwatch.state.job import Job
from support.reports import node, rank, record

MIB, GIB = 2**20, 2**30
# The others have no steps to judge here, and would take most of the time.
OWN = [module.DETECTOR for module in (setup_mismatch, *modules_with("DETECTOR", "rankwatch.detectors.hardware"))]


def card(index, **changes):
    """An H100 under load, at its power cap."""
    reading = GpuReading(
        index=index,
        uuid=f"GPU-{index}",
        name="NVIDIA H100 80GB HBM3",
        driver="590.48.01",
        utilization_ratio=1.0,
        memory_used_bytes=19818 * MIB,
        memory_total_bytes=81559 * MIB,
        memory_driver_bytes=479 * MIB,
        sm_clock_hertz=1.755e9,
        max_sm_clock_hertz=1.98e9,
        clock_events=("power_cap",),
        ecc_errors=(("corrected", 0), ("uncorrected", 0)),
    )
    return replace(reading, **changes)


class Scripted:
    """One node, read once a second. A finding's `opened_at` and `resolved_at` are seconds into the job."""

    def __init__(self, ranks=2, limit=64 * GIB, step_seconds=0.5, first_epoch=float("inf"), **settings):
        self.limit, self.step_seconds, self.first_epoch = limit, step_seconds, first_epoch
        self.job, self.detectors, self.now = (
            Job(Settings(**settings)),
            DetectorRunner(detectors=OWN),
            0,
        )
        self.opened, self.warned = {}, {}  # Findings as they first were, by id.
        self._live = [0.0] * Live.SIZE
        self._processes = [SimpleNamespace(held=None) for _ in range(ranks)]
        self._watches = [MemoryWatch(processes, self._live) for processes in self._processes]
        self._histories = {}

    def forget(self, rank):
        """As when that rank's agent is restarted."""
        self._watches[rank] = MemoryWatch(self._processes[rank], self._live)

    def run(self, seconds, trainer=None, workers=None, cards=lambda _t: (), ranks=lambda _rank, _t: {}, **memory):
        """`trainer` and `workers` give a rank's bytes at a time, and `ranks` the other fields of its report."""
        for _ in range(seconds):
            now = self.now = self.now + 1
            self._live[Live.PAST_FIRST_EPOCH] = now > self.first_epoch
            gpus = tuple(self._histories.setdefault(c.index, CardHistory()).extend(c, now) for c in cards(now))
            reports, used = [], 0
            for number, (processes, watch) in enumerate(zip(self._processes, self._watches, strict=True)):
                own, theirs = (int(GIB + (size(number, now) if size else 0)) for size in (trainer, workers))
                used += own + theirs
                processes.held = Held(now, own, theirs)
                fields = {"gpu": number if gpus else None, "trainer": Usage(0, own), "workers": Usage(0, theirs)}
                steps = int(now / self.step_seconds)
                fields |= {"steps": steps, "newest": record(steps, forward=self.step_seconds)} | ranks(number, now)
                report = rank(number, len(self._watches), **fields)
                reading = next((gpu for gpu in gpus if gpu.index == report.gpu), None)
                reports.append(replace(report, memory=watch.observe(report, reading, report.info.setup)))
            host = NodeMemory(max(self.limit - used, 0), self.limit, **memory)
            self.job.apply(node(*reports, gpus=gpus, memory=host), now)
            for change in self.detectors.judge(self.job, now):
                self.opened.setdefault(change.after.id, change.after)
                if change.after.severity is not Severity.INFO:
                    self.warned.setdefault(change.after.id, (now, change.after))
        return self

    def only(self):
        """The one finding that there has been, as it is now."""
        assert len(self.detectors.findings.all) == 1, self.detectors.findings.all
        return self.detectors.findings.all[0]
