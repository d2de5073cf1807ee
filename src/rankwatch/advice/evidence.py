"""Everything that advice is based on. The hub saves it in the run folder, so a live job and a saved run agree."""

from dataclasses import dataclass, field

from rankwatch.base.frames import Frame
from rankwatch.schema.script_facts import Activity, NodeSamples, SampledLine, ScriptFacts, observed_ranks
from rankwatch.state.critical_path import NOTABLE_SHARE, CriticalPath, Part
from rankwatch.state.job import Job

RECURRING_SHARE = 0.4  # A loss recurs if this share of it is left without its longest instance. Two equal ones do.
NAMED_SHARE = 0.15  # A sampled line must explain this share of a loss to be named as its cause.
# Ranks are named if they have this share of a loss's excess over the mean rank, and that excess is notable.
BLAMED_SHARE, NOTABLE_EXCESS = 0.8, 0.25
_TIMING_HOOKS = {"backward", "collectives", "loader", "optimizer"}


@dataclass(frozen=True, kw_only=True)
class Evidence:
    path: CriticalPath = field(default_factory=CriticalPath)
    world_size: int = 0
    on_gpus: bool = False
    has_stages: bool = False  # Ranks do different work, as in a pipeline.
    sees_all_ranks: bool = True
    sees_waiting: bool = True  # If not, waiting for other ranks may be in any phase.
    scripts: tuple[ScriptFacts, ...] = ()  # Of the observed ranks, in order.
    nodes: tuple[NodeSamples, ...] = ()
    is_from_steps: bool = False  # An earlier release saved the run, so only its step log is known.

    @classmethod
    def of(cls, job: Job) -> "Evidence":
        """The evidence of a live job. It reads only the observed ranks, so it costs the same at any size."""
        peers = job.peer_groups
        infos = [job.ranks[rank].info for rank in observed_ranks(job.world_size) if rank in job.ranks]
        return cls(
            path=job.totals.critical_path,
            world_size=job.world_size,
            on_gpus=any(info.device not in (None, "cpu") for info in infos),
            has_stages=len(peers.peers) > 1,
            sees_all_ranks=len(job.ranks) == job.world_size,
            sees_waiting=peers.sees_waiting and _TIMING_HOOKS.isdisjoint(peers.broken_hooks),
            scripts=tuple(info.script for info in infos if info.script is not None),
            nodes=tuple(job.totals.node_samples.values()),
        )

    @property
    def script(self) -> ScriptFacts:
        """Each fact from the first rank that knows it."""
        facts = [vars(script) for script in reversed(self.scripts)]
        return ScriptFacts(**{name: value for own in facts for name, value in own.items() if value})

    @property
    def compares_waits(self) -> bool:
        """Whether the least wait of any rank is the transfer. In a pipeline it also holds the bubble."""
        return self.world_size > 1 and self.sees_all_ranks and self.sees_waiting and not self.has_stages

    def seconds(self, part: Part) -> float:
        """A part's time in the whole run, on whichever rank had most of it in each step."""
        return self.path.part(part).most_seconds

    def recurs(self, part: Part) -> bool:
        """Whether a part's time is more than one incident, such as a stall. That says nothing about the future."""
        totals = self.path.part(part)
        return 0 < RECURRING_SHARE * totals.most_seconds <= totals.most_seconds - totals.longest_seconds

    def interval_steps(self, part: Part) -> int | None:
        """The mean number of steps from one occurrence of a part to the next. None if the rows don't show it."""
        totals, path = self.path.part(part), self.path
        if totals.occurrences < 2:
            return None
        interval = (totals.last_step - totals.first_step) / (totals.occurrences - 1)
        if path.rows < path.steps:
            # A row of several steps counts once however often the part ran in it, and only if its mean is notable.
            merged_steps = path.steps * path.merged_seconds / path.seconds
            steps_in_a_row = merged_steps / max(path.rows - (path.steps - merged_steps), 1)
            if 2 * totals.occurrences > path.rows or round(interval) < round(2 * steps_in_a_row):
                return None
            # The script's code is in every row. Near the threshold, noise decides in which of them it is notable.
            if part is Part.SCRIPT and totals.most_seconds < 2 * NOTABLE_SHARE * path.seconds:
                return None
        return round(interval)

    def ranks_with(self, part: Part) -> tuple[int, ...]:
        """The few ranks that have much more of a part than the others. Empty if all are alike, or take turns."""
        totals = self.path.part(part)
        excess = totals.most_seconds - totals.mean_seconds
        ranks, found = [], 0.0
        if excess > NOTABLE_EXCESS * totals.mean_seconds:
            for rank, seconds in sorted(totals.excess_by_rank.items(), key=lambda pair: -pair[1]):
                ranks.append(rank)
                found += seconds
                if found >= BLAMED_SHARE * excess:
                    return tuple(sorted(ranks)) if 2 * len(ranks) <= self.world_size else ()
        return ()

    def lines(self, *activities: Activity) -> list[SampledLine]:
        """The sampled lines with these activities, costliest first, from the node on which they take most time."""
        by_node = ([line for line in node.lines if line.activity in activities] for node in self.nodes)
        lines = max(by_node, key=lambda lines: sum(line.time_ratio for line in lines), default=[])
        return sorted(lines, key=lambda line: -line.time_ratio)

    def sampled_seconds(self, *activities: Activity) -> float:
        """The time of these activities in the whole run, estimated from their share of the samples."""
        return self.path.seconds * sum(line.time_ratio for line in self.lines(*activities))

    def line_for(self, seconds: float, *activities: Activity) -> Frame | None:
        """The costliest line with these activities, if it takes enough time to explain a loss of `seconds`."""
        lines = self.lines(*activities)
        return lines[0].where if lines and lines[0].time_ratio * self.path.seconds >= NAMED_SHARE * seconds else None

    def source(self, where: Frame | None) -> str:
        """The text of a line, or "" if no agent could read it."""
        return next((text for node in self.nodes for frame, text in node.sources if frame == where), "")
