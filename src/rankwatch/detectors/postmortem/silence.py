"""`rank_lost` when ranks lost their connections and no rank says why. The suspect is the one that printed no error."""

from dataclasses import replace

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.liveness.endings import explain_ending
from rankwatch.detectors.postmortem.signs import Signs
from rankwatch.detectors.postmortem.words import ALL_LOGS_ADVICE, describe, placed, root_cause_row
from rankwatch.detectors.words import first_line
from rankwatch.schema.ending import Ending
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.state.rank_exit import ExitKind

_KILLED_ADVICE = "It printed no error. The launcher's own output names the signal, and dmesg shows a kill for memory."
_CLOSED_ADVICE = (
    "It probably raised an exception, and was ended in a `finally` before the traceback was printed. "
    "Print the exception before destroy_process_group(), or run the job with RANKWATCH_AUTO=1."
)


def vanished(signs: Signs) -> Finding:
    attempt, cut_off = signs.attempt, signs.errors[ExitKind.CUT_OFF]
    launched = (rank for launch in attempt.launches for rank in launch.ranks)
    ended = {rank for rank in launched if attempt.processes[rank].pid}  # They lived until the launcher ended them.
    silent = [rank for rank in range(attempt.world_size) if rank not in signs.first_signs]
    unheard = [rank for rank in silent if rank not in attempt.heard]
    suspects = [rank for rank in silent if rank in attempt.heard and rank not in ended] or unheard or silent
    error = cut_off[0]
    details = [("error", f"{describe(error.writer) or 'a rank'}: {first_line(error.failure.error)}")]
    details += [("suspects", f"{name_ranks(suspects)} printed no error")] if suspects and suspects != unheard else []
    details += [("missing", f"the output of {name_ranks(unheard)}")] if unheard else []
    finding = Finding(
        kind=Kind.RANK_LOST,
        severity=Severity.CRITICAL,
        cause="exception",
        summary="ranks lost their connections, and none is seen to have failed first",
        advice=f"Suspect a node whose log is not here, or the network. {ALL_LOGS_ADVICE}",
        details=tuple(details),
        evidence={"missing_ranks": unheard},
    )
    if len(suspects) != 1 or not signs.silence_is_evidence(cut_off):
        return placed(finding, attempt, error)
    cause: str | None
    if suspects[0] in ended:
        # It may only have been the slowest victim, unless the logs are known to hold every rank.
        if "127.0.0.1" not in error.failure.error and not any(log.world_size for log in attempt.logs.values()):
            return placed(finding, attempt, error)
        cause, what, advice = None, "closed its connections with no word of why", _CLOSED_ADVICE
    else:
        # A launcher reports every rank that it ends or that fails, so one that it doesn't mention had exited with 0.
        left_early = len(attempt.launches) == 1 and attempt.launches[0].first_rank == 0
        cause, what, advice = explain_ending(Ending(), left_early=left_early, vanished=True)
        advice = advice if left_early else _KILLED_ADVICE
    ranks = tuple(suspects)
    victims = ("victims", f"{plural(len(signs.first_signs), 'other rank')} lost the connection to it")
    rows = ("culprit", attempt.locate(ranks)), victims, *root_cause_row(signs, ranks)
    summary = f"{name_ranks(ranks)} {what.rstrip(',')}"
    return placed(
        replace(finding, ranks=ranks, cause=cause, summary=summary, advice=advice, details=rows), attempt, error
    )
