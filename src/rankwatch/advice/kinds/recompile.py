"""`recompile`: `torch.compile` keeps compiling after warm-up."""

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import per_step
from rankwatch.state.critical_path import Part

# A healthy function is compiled for training, again with dynamic shapes, and for evaluation.
WARM_UP_COMPILES = 3
DYNAMIC = "torch.compile(..., dynamic=True)  # Or pad the batches to a few fixed shapes."
AS_TENSOR = "# Pass the Python value that changes as a tensor, or use it outside the compiled function.\n"


def advise(evidence: Evidence) -> Proposal | None:
    script, late = evidence.script, evidence.path.part(Part.COMPILE).late_occurrences
    worst = script.recompiles
    if not evidence.recurs(Part.COMPILE) or not (
        late > WARM_UP_COMPILES or (worst and worst.compiles > WARM_UP_COMPILES)
    ):
        return None
    summary = f"Compiling after the first step takes {per_step(evidence, evidence.seconds(Part.COMPILE))}."
    change = f"{DYNAMIC}\n# TORCH_LOGS=recompiles shows what changes."
    if worst is not None:
        summary += f" `{worst.function}` was compiled {worst.compiles:,} times"
        summary += f", last because of: {worst.reason}" if worst.reason else "."
        if worst.reason:
            is_shape = "size" in worst.reason or "stride" in worst.reason
            change = DYNAMIC if is_shape else f"{AS_TENSOR}value = torch.tensor(value)"
    return Proposal(
        removes={Part.COMPILE: 1.0},
        ranks=evidence.ranks_with(Part.COMPILE),
        where=script.compile_line,
        summary=summary,
        change=change,
    )
