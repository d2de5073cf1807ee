"""Gathers what advice needs from outside the ranks: occasional stack samples, the free cores and the GPUs' utilization.

Only the agents of the few observed ranks do this. They sample for a few seconds when training starts, for longer if
the job seems to be losing time, and then less and less often.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

from rankwatch.agent.collectors import activities
from rankwatch.agent.collectors.cores import usable_cores
from rankwatch.agent.collectors.gpus import Cards
from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.agent.requests import sample_stacks
from rankwatch.base.frames import Frame
from rankwatch.base.guard import Guard
from rankwatch.base.text import encodable
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import RankReport
from rankwatch.schema.script_facts import Activity, NodeSamples, SampledLine, is_observed
from rankwatch.schema.slot import RECORD_NAMES, Column, Live, record_at

WINDOW_SECONDS, HERTZ = 3, 50  # Three windows give a line's share of the time to within about 2 points.
FIRST_STEP = 2  # The first steps are warm-up, and a trainer's loop is recognised only after them.
EAGER_WINDOWS = 5  # Up to this many windows run back to back, while the job seems to be losing time.
SUSPECT_SHARE = 0.04  # Of the time, in `data` and `other`, or in lines that training doesn't need.
# A pause between windows is this many times as long as the job has trained, within these limits. A window costs as much
# CPU time as minutes of watching a steady job, and a later one adds little to the shares of a whole run.
PAUSE_FACTOR, MIN_PAUSE_SECONDS, MAX_PAUSE_SECONDS = 4, 60.0, 3600.0
MAX_LINES, MAX_COUNTED_LINES = 60, 1000
CLOSE_SECONDS = 1.0

Counts = Counter[tuple[Frame, Activity]]


class LoopSampler:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._guard = Guard("the sampling of stacks for advice", say)
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._began_at: float | None = None
        self._due_at = 0.0
        # The sampling thread writes these, and the main thread reads them only while there is none.
        self._counts: Counts = Counter()
        self._windows = self._samples = self._worker_samples = 0
        self._seconds = self._aside_in_forward_seconds = 0.0
        # Only the main thread uses these.
        self._cpu: tuple[list[int], float, float] | None = None  # The ranks' pids, a time and their CPU seconds.
        self._busy_cores: float | None = None
        self._utilization_sum, self._utilizations = 0.0, 0
        self._built_from: object = None
        self._latest: NodeSamples | None = None
        self._is_delivered = False

    @property
    def is_sampling(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def undelivered(self, views: Sequence[RankView], reports: Sequence[RankReport], cards: Cards) -> NodeSamples | None:
        """Call it for each report. Starts a window of samples if one is due, and returns what the hub lacks."""
        self._guard.run(self._update, views, reports, cards)
        return None if self._is_delivered else self._latest

    def delivered(self, *, hub_is_new: bool) -> None:
        self._is_delivered = not hub_is_new

    def close(self) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join(CLOSE_SECONDS)

    def _update(self, views: Sequence[RankView], reports: Sequence[RankReport], cards: Cards) -> None:
        if not any(is_observed(view.info.rank.rank, view.info.rank.world_size) for view in views):
            return
        now, alive = time.monotonic(), [view for view in views if view.alive]
        is_training = bool(alive) and all(_trains(view) for view in alive)
        if is_training:
            self._began_at = self._began_at or now
            self._read_usage([report for report in reports if report.alive], cards, now)
        if self._began_at is None or self.is_sampling:
            return
        scripts = [view.info.rank.script for view in views]
        if (self._windows, scripts) != self._built_from:
            self._built_from = self._windows, scripts
            self._latest, self._is_delivered = self._build(views), False
        if is_training and (now >= self._due_at or self._is_eager(alive)):
            self._due_at = now + min(max(PAUSE_FACTOR * (now - self._began_at), MIN_PAUSE_SECONDS), MAX_PAUSE_SECONDS)
            arguments = self._sample, max(alive, key=_own_seconds)
            self._thread = threading.Thread(target=self._guard.run, args=arguments, name="sampler", daemon=True)
            self._thread.start()

    def _is_eager(self, views: Sequence[RankView]) -> bool:
        """Whether the job seems to lose time on lines that more samples would show."""
        if not self._samples or self._windows >= EAGER_WINDOWS:
            return False
        suspects = (_seconds(own, Phase.DATA, Phase.OTHER) / own[Column.SECONDS] for own in map(_totals, views))
        return max(suspects) + self._aside_in_forward_seconds / self._seconds > SUSPECT_SHARE

    def _read_usage(self, reports: list[RankReport], cards: Cards, now: float) -> None:
        usages = [usage for report in reports for usage in (report.trainer, report.workers)]
        if None not in usages:
            pids, seconds = [report.pid for report in reports], sum(usage.cpu_seconds for usage in usages if usage)
            if self._cpu is None or self._cpu[0] != pids:
                self._cpu = pids, now, seconds
            elif now - self._cpu[1] >= WINDOW_SECONDS / 2:
                self._busy_cores = (seconds - self._cpu[2]) / (now - self._cpu[1])
        readings = [cards.reading(report.gpu) for report in reports]
        if ratios := [each.utilization_ratio for each in readings if each and each.utilization_ratio is not None]:
            self._utilization_sum += fmean(ratios)
            self._utilizations += 1

    def _sample(self, view: RankView) -> None:
        """Sample one window. It runs on its own thread."""
        before, loop = _totals(view), view.info.rank.loop
        with_worker = _seconds(before, Phase.DATA) > SUSPECT_SHARE * before[Column.SECONDS]
        outputs = [*sample_stacks.record(view, WINDOW_SECONDS, self._stop, HERTZ, with_worker=with_worker), "", ""]
        spent = [now - then for now, then in zip(_totals(view), before, strict=True)]
        threads = sample_stacks.parse(outputs[0])
        main = sample_stacks.training_thread(threads, loop)
        if main and _trains(view):  # Otherwise the samples may be of what follows the loop.
            counts = activities.classify(main, loop)
            self._aside_in_forward_seconds += _aside_in_forward_seconds(counts, main.total(), spent)
            self._samples += main.total()
            self._seconds += WINDOW_SECONDS
            if produced := list(sample_stacks.producer_lines(threads, main, loop)):
                self._worker_samples += main.total()
                for line, share in produced:
                    counts[line.frame, Activity.WORKER] += round(share * main.total())
            for worker in sample_stacks.parse(outputs[1]).values():
                if lines := activities.classify_worker(worker):
                    counts += lines
                    self._worker_samples += worker.total()
            self._counts = Counter(dict((self._counts + counts).most_common(MAX_COUNTED_LINES)))
        self._windows += 1

    def _build(self, views: Sequence[RankView]) -> NodeSamples:
        lines = [
            SampledLine(
                where, activity, count / (self._worker_samples if activity is Activity.WORKER else self._samples)
            )
            for (where, activity), count in self._counts.most_common(MAX_LINES)
        ]
        frames = [line.where for line in lines]
        for script in filter(None, (view.info.rank.script for view in views)):
            facts = (*vars(script).values(), script.loader.where if script.loader else None)
            frames += [fact for fact in facts if isinstance(fact, Frame)]
        texts = {frame: activities.source_of(frame)[: sample_stacks.MAX_SOURCE_CHARACTERS] for frame in frames}
        cores = usable_cores(view.processes.pid for view in views if view.alive)
        return NodeSamples(
            samples=self._samples,
            lines=tuple(lines),
            aside_in_forward_ratio=self._aside_in_forward_seconds / self._seconds if self._seconds else 0.0,
            sources=tuple((frame, encodable(text)) for frame, text in texts.items() if text),
            cores=cores or (self._latest.cores if self._latest else None),
            busy_cores=self._busy_cores,
            gpu_utilization_ratio=self._utilization_sum / self._utilizations if self._utilizations else None,
        )


def _trains(view: RankView) -> bool:
    return view.is_training and view.slot.live[Live.PUBLISHED] >= FIRST_STEP


def _totals(view: RankView) -> list[float]:
    """The rank's totals as of its newest step."""
    at = record_at(int(view.slot.live[Live.PUBLISHED]))
    return list(view.slot.live[at : at + Column.SIZE])


def _seconds(totals: Sequence[float], *phases: Phase) -> float:
    return sum(totals[RECORD_NAMES.index(phase.value)] for phase in phases)


def _own_seconds(view: RankView) -> float:
    """The rank's time without waiting and pauses. The others wait for the rank that has the most."""
    totals = _totals(view)
    return totals[Column.SECONDS] - _seconds(totals, Phase.WAIT, Phase.EVAL, Phase.CHECKPOINT)


def _aside_in_forward_seconds(counts: Counts, samples: int, spent: Sequence[float]) -> float:
    """Estimate the time that a window spent in the forward phase on lines that training doesn't need.

    Samples show the line but not the phase. So this is the sampled time on such lines, less as much of it as could have
    been in other phases. `spent` has the totals of the steps that ended in the window.
    """
    seconds = spent[Column.SECONDS]
    share = {each: sum(n for (_, own), n in counts.items() if own is each) / samples for each in Activity}
    loading = sum(share[each] for each in (Activity.LOADING, Activity.RECEIVING, Activity.SAMPLER, Activity.MAKING))
    data = max(_seconds(spent, Phase.DATA) - seconds * loading, 0.0)
    named = _seconds(spent, Phase.OTHER, Phase.EVAL, Phase.CHECKPOINT, Phase.GENERATE) + data
    unfinished = max(WINDOW_SECONDS - seconds, 0.0)  # The phases of a step that is still running are unknown.
    aside = share[Activity.ASIDE] * WINDOW_SECONDS
    unexplained = aside - named - unfinished - spent[Column.GC_SECONDS]
    # Samples of the time in `other` scatter around it, so only a clear excess counts.
    return unexplained if unexplained > aside / 2 else 0.0
