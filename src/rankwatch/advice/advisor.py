"""Asks every kind for its proposal, predicts each one's gain, and ranks them."""

from collections.abc import Callable, Collection, Iterator

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.proposal import Proposal, speedup_ratio
from rankwatch.advice.saved import evidence_of
from rankwatch.base.guard import Guard
from rankwatch.base.plugins import modules_with
from rankwatch.runs.run_folder import Run
from rankwatch.schema.advice import MIN_SPEEDUP_RATIO, Advice, AdviceReport, Verdict
from rankwatch.state.job import Job

# In a shorter run, warm-up and one slow step would pass for a lasting loss.
MIN_STEPS, MIN_SECONDS = 10, 2.0


class Advisor:
    """A kind that raises is turned off, and the others go on. `say` prints that on the console, once."""

    def __init__(self, say: Callable[[str], None] | None = None) -> None:
        modules = {each.__name__.rpartition(".")[2]: each for each in modules_with("advise", "rankwatch.advice.kinds")}
        self._kinds = {kind: (module, Guard(f"the {kind} advice", say)) for kind, module in modules.items()}

    @property
    def kinds(self) -> list[str]:
        return list(self._kinds)

    def for_job(self, job: Job) -> AdviceReport:
        """The advice for a live job. It does no I/O."""
        return self.advise(Evidence.of(job))

    def for_run(self, run: Run, kinds: Collection[str] | None = None) -> AdviceReport:
        """The advice for a saved run, or only that of these kinds. Raises `InputError` if the folder is damaged."""
        return self.advise(evidence_of(run), kinds)

    def advise(self, evidence: Evidence, kinds: Collection[str] | None = None) -> AdviceReport:
        path = evidence.path
        if path.steps < MIN_STEPS or path.seconds < MIN_SECONDS:
            return AdviceReport(steps=path.steps, seconds=path.seconds)
        found = []
        for kind, (module, guard) in self._kinds.items():
            if (kinds is None or kind in kinds) and (entry := guard.run(_judge, kind, module.advise, evidence)):
                found.append(entry)
        found.sort(key=lambda entry: -entry[0].speedup_ratio)
        broken = [f"{guard.problem.replace('the', 'The', 1)}." for _, guard in self._kinds.values() if guard.problem]
        return AdviceReport(
            advice=tuple(advice for advice, _ in found),
            verdict=Verdict.ADVICE if found else Verdict.NOTHING_TO_GAIN,
            combined_speedup_ratio=round(speedup_ratio(path, [proposal for _, proposal in found]), 3),
            steps=path.steps,
            seconds=path.seconds,
            missing=(*_missing(evidence), *broken),
        )


def _judge(
    kind: str, advise: Callable[[Evidence], Proposal | None], evidence: Evidence
) -> tuple[Advice, Proposal] | None:
    proposal = advise(evidence)
    if proposal is None or not (ratio := speedup_ratio(evidence.path, [proposal])) >= MIN_SPEEDUP_RATIO:
        return None
    advice = Advice(
        kind=kind,
        speedup_ratio=round(ratio, 3),
        ranks=proposal.ranks,
        where=proposal.where,
        source=evidence.source(proposal.where),
        summary=proposal.summary,
        change=proposal.change,
    )
    return advice, proposal


def _missing(evidence: Evidence) -> Iterator[str]:
    """What the evidence can't show."""
    path = evidence.path
    if evidence.is_from_steps:
        yield (
            "This run has only its step times, without the script's settings and lines. So epoch_start, padding, "
            "redundant_sync and host_sync are not judged, nor python on a GPU, nor gc and recompile in format 1. "
            "Run the job again with this release to get them."
        )
    elif evidence.nodes and not any(node.samples for node in evidence.nodes):
        yield "No stacks were sampled, so some lines are unknown. `rankwatch doctor` checks that py-spy works."
    if not evidence.sees_waiting:
        yield "Some time can't be assigned to its phase, so python, communication and uneven_work are not judged."
    elif not evidence.sees_all_ranks:
        yield "Only some ranks are watched, so communication and uneven_work are not judged."
    elif evidence.has_stages:
        yield "The ranks do different work, as in a pipeline, so communication and uneven_work are not judged."
    elif 2 * path.merged_seconds > path.seconds and path.transfer_seconds > (MIN_SPEEDUP_RATIO - 1) * path.seconds:
        yield (
            f"Ranks wait for {path.wait_seconds / path.seconds:.0%} of the time. Steps this short are recorded in "
            "groups, which hides whether that is communication or uneven_work."
        )
