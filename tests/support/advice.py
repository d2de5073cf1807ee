"""Jobs that get advice, and a hand-made answer whose text a terminal or a browser would act on."""

from rankwatch.base.frames import Frame
from rankwatch.schema.advice import Advice, AdviceReport, Verdict
from support.fleet import Fleet

MARKUP = "[red]</script><img src=x>\x1b[2J"
KINDS = ("input", "python", "gc", "checkpoint", "eval")
LONG_CODE = "loader = DataLoader(" + "a_long_argument, " * 14 + "num_workers=4)"
ODD_REPORT = AdviceReport(
    advice=tuple(
        Advice(
            kind=kind,
            speedup_ratio=1.5 - 0.1 * index,
            ranks=(1, 2) if index == 1 else (),
            where=Frame(f"/src/{MARKUP}.py", 41, "load"),
            source=f"read({MARKUP})",
            summary=f"Time goes to {MARKUP}.",
            change=f"if {MARKUP}:\n    {LONG_CODE}",
        )
        for index, kind in enumerate(KINDS)
    ),
    verdict=Verdict.ADVICE,
    combined_speedup_ratio=3.0,
    steps=100,
    seconds=90.0,
    missing=(f"Not judged: {MARKUP}.",),
)


def wasteful(folder=None, ranks=1, *, data=0.0, checkpoint=0.0, rounds=6, **options):
    """A job of 1 s steps after a slow first one. `data` is added to each step, and `checkpoint` to each tenth.

    With more than one rank, it also gets advice about communication.
    """
    fleet = Fleet(ranks, folder, **options).train(1, forward=20)
    for _ in range(rounds):
        fleet.train(9, data=data).train(1, data=data, checkpoint=checkpoint)
    return fleet
