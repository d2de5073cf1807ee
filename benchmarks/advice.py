"""The gain that advice predicts for each wasteful script, against the gain that its cure really gives."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.jobs import Jobs
from support.wasteful import SCRIPTS, try_cure
from verdict import conclude

CASES = {path.stem.removesuffix("_job"): path for path in sorted(SCRIPTS.glob("*_job.py"))}
CASES["hugging_face"] = Path(__file__).resolve().with_name("advice_hugging_face.py")  # It downloads its model.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the consoles and run folders")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    checks = {}
    print("| Script | First advice | Predicted | Measured | Error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.cases or CASES:
            folder = (options.keep or Path(temporary)).resolve() / name
            folder.mkdir(parents=True)
            with Jobs(folder) as jobs:
                trial = try_cure(jobs, CASES[name])
            kind, predicted = next(((f"`{each.kind}`", each.speedup_ratio) for each in trial.advice), ("none", 1.0))
            error = predicted / trial.measured_ratio - 1
            print(f"| {name} | {kind} | {predicted:.2f} | {trial.measured_ratio:.2f} | {error:+.0%} |", flush=True)
            checks[f"{name}: {'; '.join(trial.faults) or 'right, and quiet once cured'}"] = not trial.faults
    print()
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
